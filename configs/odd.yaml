# Dense layers that libraries tend to run far from the roofline.
name: odd
defaults: {dtype: fp16, layout: channels_last, pad: same}
problems:
  - {name: patches, n: 64, c: 3, size: 224, k: 768, filter: 16, stride: 16, pad: 0}
  - {name: to-rgb, n: 1, c: 128, size: 512, k: 3, filter: 3}
  - {name: prime-channels, n: 32, c: 67, size: 56, k: 131, filter: 3}
  - {name: atrous, n: 8, c: 2048, size: 33, k: 256, filter: 3, dilation: 12}
  - {name: thin-3d, n: 2, c: 32, size: 64x64x64, k: 32, filter: 3}
