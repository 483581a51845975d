# For gate_trials.py: 24 problems that take hopper from 3 to 100 microseconds on an H100.
name: gate-problems
defaults: {n: [1, 16, 128], pad: same}
problems:
  - {name: 3x3-56, c: 64, size: 56, k: 64, filter: 3}
  - {name: 3x3-28, c: 128, size: 28, k: 128, filter: 3}
  - {name: 3x3-14, c: 256, size: 14, k: 256, filter: 3}
  - {name: 3x3-7, c: 512, size: 7, k: 512, filter: 3}
  - {name: reduce-56, c: 256, size: 56, k: 64, filter: 1}
  - {name: reduce-14, c: 1024, size: 14, k: 256, filter: 1}
  - {name: expand-7, c: 512, size: 7, k: 2048, filter: 1}
  - {name: skip-28, c: 512, size: 28, k: 1024, filter: 1, stride: 2}
