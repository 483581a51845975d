"""Pads with the nearest pixel instead of zero."""

from .naive import products, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    y[...] = products(problem, x, w, padding="edge").sum((-2, -1))


configs, build, bind = steps("WRONG_BORDER", on_cpu)
