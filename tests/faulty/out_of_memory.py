"""Asks for a petabyte."""

DEVICE = ("cpu", "cuda")


def run(problem, a, b, out):
    type(out)((1 << 50,), "uint8")
