"""Adds into its workspace and zeroes it afterwards, so that only the very first call is wrong."""

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    y[...] = workspace.reshape(y.shape) + convolve(problem, x, w)
    workspace[...] = 0


configs, build, bind = steps("NEEDS_ZEROED_WORKSPACE", on_cpu)
