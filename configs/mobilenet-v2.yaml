# The 52 convolutions of MobileNetV2 (width 1.0) on 224x224 images, as 30 shapes.
# A shape that two stages share is named after the earlier one.
#
#   in, expand     the 1x1 that opens a stage's first block, and its others     3x3   the depthwise layer
#   join, project  the 1x1 that closes a stage's first block, and its others    down  the same, strided
name: mobilenet-v2
defaults: {n: 64, dtype: fp16, layout: nhwc}
problems:
  - {name: stem, c: 3, size: 224, k: 32, filter: 3, stride: 2, pad: 1}

  - {name: stage1.3x3, c: 32, size: 112, groups: depthwise, filter: 3, pad: 1}
  - {name: stage1.project, c: 32, size: 112, k: 16, filter: 1}

  - {name: stage2.in, c: 16, size: 112, k: 96, filter: 1}
  - {name: stage2.down, c: 96, size: 112, groups: depthwise, filter: 3, stride: 2, pad: 1}
  - {name: stage2.join, c: 96, size: 56, k: 24, filter: 1}
  - {name: stage2.expand, c: 24, size: 56, k: 144, filter: 1, count: 2}
  - {name: stage2.3x3, c: 144, size: 56, groups: depthwise, filter: 3, pad: 1}
  - {name: stage2.project, c: 144, size: 56, k: 24, filter: 1}

  - {name: stage3.down, c: 144, size: 56, groups: depthwise, filter: 3, stride: 2, pad: 1}
  - {name: stage3.join, c: 144, size: 28, k: 32, filter: 1}
  - {name: stage3.expand, c: 32, size: 28, k: 192, filter: 1, count: 3}
  - {name: stage3.3x3, c: 192, size: 28, groups: depthwise, filter: 3, pad: 1, count: 2}
  - {name: stage3.project, c: 192, size: 28, k: 32, filter: 1, count: 2}

  - {name: stage4.down, c: 192, size: 28, groups: depthwise, filter: 3, stride: 2, pad: 1}
  - {name: stage4.join, c: 192, size: 14, k: 64, filter: 1}
  - {name: stage4.expand, c: 64, size: 14, k: 384, filter: 1, count: 4}
  - {name: stage4.3x3, c: 384, size: 14, groups: depthwise, filter: 3, pad: 1, count: 4}
  - {name: stage4.project, c: 384, size: 14, k: 64, filter: 1, count: 3}

  - {name: stage5.join, c: 384, size: 14, k: 96, filter: 1}
  - {name: stage5.expand, c: 96, size: 14, k: 576, filter: 1, count: 3}
  - {name: stage5.3x3, c: 576, size: 14, groups: depthwise, filter: 3, pad: 1, count: 2}
  - {name: stage5.project, c: 576, size: 14, k: 96, filter: 1, count: 2}

  - {name: stage6.down, c: 576, size: 14, groups: depthwise, filter: 3, stride: 2, pad: 1}
  - {name: stage6.join, c: 576, size: 7, k: 160, filter: 1}
  - {name: stage6.expand, c: 160, size: 7, k: 960, filter: 1, count: 3}
  - {name: stage6.3x3, c: 960, size: 7, groups: depthwise, filter: 3, pad: 1, count: 3}
  - {name: stage6.project, c: 960, size: 7, k: 160, filter: 1, count: 2}

  - {name: stage7.project, c: 960, size: 7, k: 320, filter: 1}

  - {name: head, c: 320, size: 7, k: 1280, filter: 1}
