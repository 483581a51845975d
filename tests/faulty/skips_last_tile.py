"""Rounds the number of tiles of 128 pixels down."""

from .naive import convolve, steps

DEVICE = ("cpu", "cuda")


def on_cpu(problem, x, w, y, workspace):
    pixels = y.transpose(0, 2, 3, 1).reshape(-1, problem.k)
    whole = len(pixels) // 128 * 128
    pixels[:whole] = convolve(problem, x, w).transpose(0, 2, 3, 1).reshape(-1, problem.k)[:whole]


configs, build, bind = steps("SKIPS_LAST_TILE", on_cpu)
