# Depthwise 1D layers, of the kinds found in state-space language models and in speech models.
name: depthwise-1d
defaults: {dtype: fp16, layout: nwc, groups: depthwise}
problems:
  # Padded at both ends, as a framework with no causal padding runs it.
  - {name: state-space, n: 8, c: 4096, size: [2048], filter: 4, pad: 3}
  - {name: state-space.causal, n: 8, c: 4096, size: [2048], filter: 4, pad: causal}
  - {name: state-space.long, n: 1, c: 1536, size: [32768], filter: 4, pad: causal}

  - {name: speech.31, n: 32, c: 512, size: [500], filter: 31, pad: same}
  - {name: speech.75, n: 32, c: 512, size: [800], filter: 75, pad: same}
  - {name: speech.down, n: 32, c: 64, size: [1600], filter: 33, stride: 2, pad: 16}
  - {name: speech.dilated, n: 8, c: 512, size: [4000], filter: 3, dilation: 64, pad: same}
