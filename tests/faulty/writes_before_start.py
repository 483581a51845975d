"""Writes one element before its output."""

import ctypes

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    y[...] = convolve(problem, x, w)
    ctypes.memset(y.ctypes.data - y.itemsize, 0, y.itemsize)


configs, build, bind = steps("WRITES_BEFORE_START", on_cpu)
