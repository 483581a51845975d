# The unstrided 3x3 layers of ResNeXt-50 (32x4d), named by the channels in each of their 32 groups.
name: grouped
defaults: {n: 64, dtype: fp16, layout: nhwc, groups: 32, filter: 3, pad: 1}
problems:
  - {name: width4, c: 128, size: 56, k: 128}
  - {name: width8, c: 256, size: 28, k: 256}
  - {name: width16, c: 512, size: 14, k: 512}
  - {name: width32, c: 1024, size: 7, k: 1024}
