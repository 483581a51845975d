"""Uses four bytes more workspace than it asked for."""

import ctypes

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    y[...] = convolve(problem, x, w)
    ctypes.memset(workspace.ctypes.data + workspace.nbytes, 0, 4)


configs, build, bind = steps("OVERRUNS_WORKSPACE", on_cpu)
