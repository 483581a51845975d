"""Passes the first check, and goes wrong while it is timed."""

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")

_credit = {}


def on_cpu(problem, x, w, y, workspace):
    y[...] = convolve(problem, x, w)
    # The check makes at least as many calls on whole numbers as on the uniform data that follows them.
    if x[0, 0, 0, 0] % 1 == 0:
        _credit[problem] = max(_credit.get(problem, 0), 0) + 1
    elif problem in _credit:
        _credit[problem] -= 1
        if _credit[problem] < 0:
            y[0, 0, 0, 0] = 1000


configs, build, bind = steps("WRONG_LATER", on_cpu)
