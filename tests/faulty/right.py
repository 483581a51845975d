"""The shared convolution with no fault: the control."""

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    y[...] = convolve(problem, x, w)


configs, build, bind = steps("NONE", on_cpu)
