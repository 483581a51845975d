# The 58 convolutions of ConvNeXt-T on 224x224 images, as 16 shapes, without their biases.
# A block's two pointwise layers are listed as 1x1 convolutions; some implementations run them as linear layers.
name: convnext-t
defaults: {n: 64, dtype: fp16, layout: nhwc}
problems:
  - {name: stem, c: 3, size: 224, k: 96, filter: 4, stride: 4}

  - {name: stage1.7x7, c: 96, size: 56, groups: depthwise, filter: 7, pad: 3, count: 3}
  - {name: stage1.expand, c: 96, size: 56, k: 384, filter: 1, count: 3}
  - {name: stage1.project, c: 384, size: 56, k: 96, filter: 1, count: 3}

  - {name: stage2.down, c: 96, size: 56, k: 192, filter: 2, stride: 2}
  - {name: stage2.7x7, c: 192, size: 28, groups: depthwise, filter: 7, pad: 3, count: 3}
  - {name: stage2.expand, c: 192, size: 28, k: 768, filter: 1, count: 3}
  - {name: stage2.project, c: 768, size: 28, k: 192, filter: 1, count: 3}

  - {name: stage3.down, c: 192, size: 28, k: 384, filter: 2, stride: 2}
  - {name: stage3.7x7, c: 384, size: 14, groups: depthwise, filter: 7, pad: 3, count: 9}
  - {name: stage3.expand, c: 384, size: 14, k: 1536, filter: 1, count: 9}
  - {name: stage3.project, c: 1536, size: 14, k: 384, filter: 1, count: 9}

  - {name: stage4.down, c: 384, size: 14, k: 768, filter: 2, stride: 2}
  - {name: stage4.7x7, c: 768, size: 7, groups: depthwise, filter: 7, pad: 3, count: 3}
  - {name: stage4.expand, c: 768, size: 7, k: 3072, filter: 1, count: 3}
  - {name: stage4.project, c: 3072, size: 7, k: 768, filter: 1, count: 3}
