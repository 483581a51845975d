"""Functions for epilogues, as `--functions` takes them. An expression calls them as `user.mish(acc + bias)`."""

import numpy as np

CUDA = """
__device__ Math mish(Math x) { return x * tanh(log1p(exp(x))); }

__device__ Math sawtooth(Math x, Math period) { return fmod(x, period); }

__device__ Math snake(Math x, Math frequency) {
  const Math wave = sin(frequency * x);
  return x + wave * wave / frequency;
}
"""


def mish(x):
    return x * np.tanh(np.logaddexp(0, x))


def sawtooth(x, period):
    return np.fmod(x, period)


def snake(x, frequency):
    return x + np.sin(frequency * x) ** 2 / frequency
