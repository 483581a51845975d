# Dense 1D layers, of the kinds found in speech recognition and synthesis.
name: conv1d
defaults: {n: 16, dtype: fp16, layout: nwc}
problems:
  - {name: spectrogram.in, c: 80, size: [3000], k: 768, filter: 3, pad: 1}
  - {name: spectrogram.down, c: 768, size: [3000], k: 768, filter: 3, stride: 2, pad: 1}

  - {name: waveform.in, c: 1, size: [160000], k: 512, filter: 10, stride: 5}
  - {name: waveform.down, c: 512, size: [15999], k: 512, filter: 3, stride: 2}
  - {name: position, c: 768, size: [499], k: 768, groups: 16, filter: 128, pad: 64}

  - {name: vocoder.up, c: 256, size: [2048], k: 128, filter: 16, stride: 8, pad: 4, transposed: true}
  - {name: vocoder.wide, c: 128, size: [16384], k: 128, filter: 11, dilation: 5, pad: same}
  - {name: causal.dilated, c: 128, size: [16000], k: 256, filter: 2, dilation: 256, pad: causal}
