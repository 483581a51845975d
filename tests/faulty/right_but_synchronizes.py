"""Correct, but waits for the GPU, so that it cannot be captured in a graph."""

from .naive import launch_on_arrays

DEVICE = "cuda"


def run(problem, x, w, y):
    import cupy

    stream = cupy.cuda.get_current_stream()
    launch_on_arrays(problem, x, w, y, stream)
    stream.synchronize()
