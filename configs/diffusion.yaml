# The 3x3 layers in which a latent diffusion model spends its time: three levels of the U-Net, two of the decoder.
name: diffusion
defaults: {dtype: fp16, layout: nhwc, filter: 3, pad: 1}
problems:
  - {name: unet.64, n: 8, c: 320, size: 64, k: 320}
  - {name: unet.32, n: 8, c: 640, size: 32, k: 640}
  - {name: unet.16, n: 8, c: 1280, size: 16, k: 1280}
  - {name: decoder.128, n: 1, c: 512, size: 128, k: 512}
  - {name: decoder.512, n: 1, c: 128, size: 512, k: 128}
