"""Reads address zero on the host."""

import ctypes

DEVICE = ("cpu", "cuda")


def run(problem, a, b, out):
    ctypes.string_at(0)
