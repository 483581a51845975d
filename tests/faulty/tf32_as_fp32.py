"""Drops the last 13 bits of fp32 inputs, as TF32 tensor cores do."""

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    x, w = ((each.view("uint32") & 0xFFFFE000).view("float32") for each in (x, w))
    y[...] = convolve(problem, x, w)


configs, build, bind = steps("TF32_AS_FP32", on_cpu)
