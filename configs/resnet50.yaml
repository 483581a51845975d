# The 53 convolutions of ResNet-50 v1.5 on 224x224 images, as 23 shapes.
# In v1.5 a stage halves the image in its first 3x3 layer, not in the 1x1 before it.
#
#   in      the 1x1 that opens a stage's first block    3x3     the 3x3 of a block
#   reduce  the 1x1 that opens its other blocks         down    the strided 3x3 of a first block
#   expand  the 1x1 that closes a block                 skip    the projection on a first block's shortcut
name: resnet50
defaults: {n: 128, dtype: fp16, layout: nhwc}
problems:
  - {name: conv1, c: 3, size: 224, k: 64, filter: 7, stride: 2, pad: 3}

  - {name: res2.in, c: 64, size: 56, k: 64, filter: 1}
  - {name: res2.3x3, c: 64, size: 56, k: 64, filter: 3, pad: 1, count: 3}
  # This stage's projection has the same shape, and is the fourth use.
  - {name: res2.expand, c: 64, size: 56, k: 256, filter: 1, count: 4}
  - {name: res2.reduce, c: 256, size: 56, k: 64, filter: 1, count: 2}

  - {name: res3.in, c: 256, size: 56, k: 128, filter: 1}
  - {name: res3.down, c: 128, size: 56, k: 128, filter: 3, stride: 2, pad: 1}
  - {name: res3.expand, c: 128, size: 28, k: 512, filter: 1, count: 4}
  - {name: res3.skip, c: 256, size: 56, k: 512, filter: 1, stride: 2}
  - {name: res3.reduce, c: 512, size: 28, k: 128, filter: 1, count: 3}
  - {name: res3.3x3, c: 128, size: 28, k: 128, filter: 3, pad: 1, count: 3}

  - {name: res4.in, c: 512, size: 28, k: 256, filter: 1}
  - {name: res4.down, c: 256, size: 28, k: 256, filter: 3, stride: 2, pad: 1}
  - {name: res4.expand, c: 256, size: 14, k: 1024, filter: 1, count: 6}
  - {name: res4.skip, c: 512, size: 28, k: 1024, filter: 1, stride: 2}
  - {name: res4.reduce, c: 1024, size: 14, k: 256, filter: 1, count: 5}
  - {name: res4.3x3, c: 256, size: 14, k: 256, filter: 3, pad: 1, count: 5}

  - {name: res5.in, c: 1024, size: 14, k: 512, filter: 1}
  - {name: res5.down, c: 512, size: 14, k: 512, filter: 3, stride: 2, pad: 1}
  - {name: res5.expand, c: 512, size: 7, k: 2048, filter: 1, count: 3}
  - {name: res5.skip, c: 1024, size: 14, k: 2048, filter: 1, stride: 2}
  - {name: res5.reduce, c: 2048, size: 7, k: 512, filter: 1, count: 2}
  - {name: res5.3x3, c: 512, size: 7, k: 512, filter: 3, pad: 1, count: 2}
