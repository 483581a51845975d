"""Adds to its output, trusting it to start at zero."""

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    y += convolve(problem, x, w)


configs, build, bind = steps("ACCUMULATES", on_cpu)
