# Depthwise layers of MobileNetV2 (3x3), EfficientNet (5x5) and ConvNeXt (7x7), named by filter and image size.
name: depthwise
defaults: {n: 64, dtype: fp16, layout: nhwc, groups: depthwise}
problems:
  - {name: 3x3.112, c: 32, size: 112, filter: 3, pad: 1}
  - {name: 3x3.112.down, c: 96, size: 112, filter: 3, stride: 2, pad: 1}
  - {name: 3x3.56, c: 144, size: 56, filter: 3, pad: 1}
  - {name: 3x3.28, c: 192, size: 28, filter: 3, pad: 1}
  - {name: 3x3.14, c: 384, size: 14, filter: 3, pad: 1}
  - {name: 3x3.7, c: 960, size: 7, filter: 3, pad: 1}

  - {name: 5x5.28, c: 240, size: 28, filter: 5, pad: 2}
  - {name: 5x5.14, c: 672, size: 14, filter: 5, pad: 2}

  - {name: 7x7.56, c: 96, size: 56, filter: 7, pad: 3}
  - {name: 7x7.28, c: 192, size: 28, filter: 7, pad: 3}
  - {name: 7x7.14, c: 384, size: 14, filter: 7, pad: 3}
  - {name: 7x7.7, c: 768, size: 7, filter: 7, pad: 3}
