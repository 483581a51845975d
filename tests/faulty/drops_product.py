"""Leaves one product out of one output."""

from .naive import products, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    terms = products(problem, x, w)
    terms[0, 0, 0, 0, -1, -1] = 0
    y[...] = terms.sum((-2, -1))


configs, build, bind = steps("DROPS_PRODUCT", on_cpu)
