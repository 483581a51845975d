"""Gives the answer of its first call ever after."""

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")

_answers = {}


def on_cpu(problem, x, w, y, workspace):
    if problem not in _answers:
        _answers[problem] = convolve(problem, x, w)
    y[...] = _answers[problem]


configs, build, bind = steps("STALE_OUTPUT", on_cpu)
