"""Writes one element after its output."""

import ctypes

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    y[...] = convolve(problem, x, w)
    ctypes.memset(y.ctypes.data + y.nbytes, 0, y.itemsize)


configs, build, bind = steps("WRITES_PAST_END", on_cpu)
