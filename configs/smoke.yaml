# A few small problems that touch every op, rank and layout. Seconds on a CPU.
name: smoke
defaults: {n: 2}
problems:
  - {name: 3x3, c: 64, size: 14, k: 64, filter: 3, pad: 1, op: all}
  - {name: 1x1, c: 64, size: 14, k: 128, filter: 1, dtype: bf16}
  - {name: stem, c: 3, size: 32, k: 16, filter: 7, stride: 2, pad: 3, dtype: fp32, layout: nchw}
  - {name: depthwise, c: 32, size: 14, groups: depthwise, filter: 3, pad: same}
  - {name: 1d, c: 16, size: [100], k: 32, filter: 5, pad: causal, dtype: fp32, layout: ncw}
  - {name: 3d, c: 8, size: 6x8x8, k: 16, filter: 3, pad: 1}
