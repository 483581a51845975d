"""Rounds its running sum to fp16 after every product."""

from .naive import products, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    terms = products(problem, x, w).reshape(*y.shape, -1)
    y[...] = terms.astype("float16").cumsum(-1, dtype="float16")[..., -1]


configs, build, bind = steps("SUMS_IN_FP16", on_cpu)
