"""Rates of an H100, from which the time of a plan is estimated. They are fitted to measured times."""

from convprof.kernel import ELEMENTS, gemm

from .ring import Ring

# Bytes a clock.
SM_FETCH_RATE = 92
GPU_FETCH_RATE = 11_200
MEMORY_RATE = 1550
COPY_RATE = 700

ROW_CLOCKS = 1.7  # the copy engine's least for a row, however short
WGMMA_SLOWDOWN = 1.18
SHARED_READ_SLOWDOWN = 1.3
STEP_CLOCKS = 210
FETCH_LATENCY_CLOCKS = 1330
LAUNCH_CLOCKS = 4000


def wgmma_clocks(columns: int) -> float:
    """For 64 rows and 32 bytes of the sum. Narrow tiles are held back by reading shared memory."""
    return max(WGMMA_SLOWDOWN * 2 * columns, SHARED_READ_SLOWDOWN * (64 + columns)) / 4


def fetch_clocks(rows: float, row_bytes: int, blocks: int) -> float:
    return rows * max(ROW_CLOCKS, row_bytes / min(SM_FETCH_RATE, GPU_FETCH_RATE / blocks))


def memory_clocks(plan: Ring) -> float:
    problem, source = plan.problem, plan.product.source
    read = problem.n * problem.shape(source.tensor)[1] * ELEMENTS[problem.dtype].bytes
    for axis in plan.product.window:
        read *= axis.size
    return (problem.bytes + max(0, source.copy_bytes - read)) / MEMORY_RATE


def copy_clocks(plan: Ring) -> float:
    """Of making the source's copy."""
    size = plan.product.source.copy_bytes
    return size and size / COPY_RATE + LAUNCH_CLOCKS


def overlapped(*clocks: float) -> float:
    return gemm.overlapped(*clocks, power=4)
