# Depthwise layers with large square and strip filters, and filters on single-channel images.
name: large-filter
defaults: {n: 64, dtype: fp16, layout: nhwc, groups: depthwise, pad: same}
problems:
  - {name: 31x31, c: 128, size: 56, filter: 31}
  - {name: 29x29, c: 256, size: 28, filter: 29}
  - {name: 27x27, c: 512, size: 14, filter: 27}
  - {name: 13x13, c: 1024, size: 7, filter: 13}
  - {name: 9x9, c: 256, size: 32, filter: 9}

  - {name: 51x5, c: 96, size: 56, filter: 51x5}
  - {name: 5x51, c: 96, size: 56, filter: 5x51}
  - {name: 7x7.dilated, c: 64, size: 56, filter: 7, dilation: 3}

  - {name: image.11x11, n: 8, c: 1, size: 1080x1920, filter: 11}
  - {name: image.63x63, n: 1, c: 1, size: 2048, filter: 63}
