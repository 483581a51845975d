# Dense 3D layers, of the kinds found in volume segmentation and in video models.
name: conv3d
defaults: {dtype: fp16, layout: ndhwc}
problems:
  - {name: volume.64, n: 2, c: 64, size: 64x64x64, k: 64, filter: 3, pad: 1}
  - {name: volume.down, n: 2, c: 64, size: 64x64x64, k: 128, filter: 3, stride: 2, pad: 1}
  - {name: volume.32, n: 2, c: 128, size: 32x32x32, k: 128, filter: 3, pad: 1}
  - {name: volume.16, n: 2, c: 256, size: 16x16x16, k: 256, filter: 3, pad: 1}
  - {name: volume.up, n: 2, c: 128, size: 32x32x32, k: 64, filter: 2, stride: 2, transposed: true}

  - {name: video.stem, n: 8, c: 3, size: 16x112x112, k: 64, filter: 3x7x7, stride: 1x2x2, pad: [1, 3, 3]}
  - {name: video.space, n: 8, c: 64, size: 16x56x56, k: 144, filter: 1x3x3, pad: same}
  - {name: video.time, n: 8, c: 144, size: 16x56x56, k: 64, filter: 3x1x1, pad: same}
  - {name: video.late, n: 8, c: 512, size: 2x7x7, k: 512, filter: 3, pad: 1}
  - {name: video.causal, n: 1, c: 256, size: 9x64x64, k: 256, filter: 3, pad: [[2, 0], 1, 1]}
