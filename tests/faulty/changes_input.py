"""Uses its input as scratch space."""

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    y[...] = convolve(problem, x, w)
    x[0, 0, 0, 0] = 7


configs, build, bind = steps("CHANGES_INPUT", on_cpu)
