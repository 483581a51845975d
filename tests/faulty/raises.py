"""Raises an exception."""

DEVICE = ("cpu", "cuda")


def run(problem, a, b, out):
    raise ValueError("no such tile")
