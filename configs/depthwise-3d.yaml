# Depthwise 3D layers, of the kinds found in volume segmentation and in video models.
name: depthwise-3d
defaults: {dtype: fp16, layout: ndhwc, groups: depthwise, pad: same}
problems:
  - {name: slab, n: 1, c: 64, size: 15x75x315, filter: 3}
  - {name: volume.5, n: 2, c: 32, size: 128x128x128, filter: 5}
  - {name: volume.7, n: 2, c: 48, size: 48x48x48, filter: 7}

  - {name: video.time, n: 8, c: 24, size: 16x112x112, filter: 5x1x1}
  - {name: video.down, n: 8, c: 54, size: 16x112x112, filter: 3, stride: 1x2x2, pad: 1}
  - {name: video.56, n: 8, c: 54, size: 16x56x56, filter: 3}
  - {name: video.14, n: 8, c: 216, size: 16x14x14, filter: 3}
