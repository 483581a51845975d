# The 13 convolutions of VGG-16 on 224x224 images, as 9 shapes.
name: vgg16
defaults: {n: 64, dtype: fp16, layout: nhwc, filter: 3, pad: 1}
problems:
  - {name: conv1.in, c: 3, size: 224, k: 64}
  - {name: conv1, c: 64, size: 224, k: 64}
  - {name: conv2.in, c: 64, size: 112, k: 128}
  - {name: conv2, c: 128, size: 112, k: 128}
  - {name: conv3.in, c: 128, size: 56, k: 256}
  - {name: conv3, c: 256, size: 56, k: 256, count: 2}
  - {name: conv4.in, c: 256, size: 28, k: 512}
  - {name: conv4, c: 512, size: 28, k: 512, count: 2}
  - {name: conv5, c: 512, size: 14, k: 512, count: 3}
