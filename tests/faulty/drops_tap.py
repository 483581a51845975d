"""Leaves out the last filter tap."""

from .naive import products, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    y[...] = products(problem, x, w)[..., :-1, :].sum((-2, -1))


configs, build, bind = steps("DROPS_TAP", on_cpu)
