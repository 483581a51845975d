"""Correct, through a temporary array that its graph goes on using after the array is freed."""

from .naive import launch_on_arrays

DEVICE = "cuda"


def run(problem, x, w, y):
    import cupy

    temporary = cupy.empty_like(y)
    launch_on_arrays(problem, x, w, temporary, cupy.cuda.get_current_stream())
    y[...] = temporary
