"""Ranks the plans for a problem by a model of their time, whose rates are fitted to an H100."""

from itertools import product
from math import ceil, prod

from convprof.kernel import Problem, Target
from convprof.kernel.gemm import even_shares, overlapped, round_up

from .plans import Gather, Wgrad
from .tiles import product_of

_MOST_WARPS = 16

_MEMORY_RATE = 12.5  # bytes a clock and SM
_FETCH_RATE = 45
_SEGMENT_CLOCKS = 0.4
_LATENCY_CLOCKS = 2000
_MMA_CLOCKS = 2.0
_LONE_MMA_CLOCKS = 20  # when no other warp hides its latency
_SHARED_CLOCKS = 1.15
_SLICE_RATE = 1000


def ranked(problem: Problem, target: Target) -> list[Gather] | list[Wgrad]:
    columns, taps = product_of(problem).columns, product_of(problem).taps
    if problem.op == "wgrad":
        slabs = sorted({min(slab, round_up(columns, 16)) for slab in (16, 32, 64)})
        each = product(_tiles(problem), slabs, sorted({1, min(taps, 3)}), (2, 3))
        return sorted(filter(_fits, (Wgrad(problem, target, *choice) for choice in each)), key=estimate_clocks)
    slabs = sorted({min(slab, round_up(columns, 8)) for slab in (8, 32, 64)})
    choices = product(_tiles(problem), slabs, (1, 2, 4))
    return sorted(filter(_fits, (Gather(problem, target, *choice) for choice in choices)), key=estimate_clocks)


def _tiles(problem: Problem) -> list[tuple[int, int, int]]:
    _, h, w = product_of(problem).axes
    found = set()
    for pixels in (16, 64, 128, 224, 256, 448):
        for across in even_shares(w.rows, [pixels] if h.rows == 1 else (min(pixels, most) for most in (16, 32, 64))):
            (down,) = even_shares(h.rows, [pixels // across])
            (images,) = even_shares(problem.n, [pixels // (down * across) if (down, across) == (h.rows, w.rows) else 1])
            found.add((images, down, across))
    return sorted(found)


def _fits(plan: Gather | Wgrad) -> bool:
    has_registers = plan.registers * round_up(32 * plan.warps, 128) <= 65_536
    return (
        plan.warps <= _MOST_WARPS
        and has_registers
        and plan.shared_bytes <= plan.target.shared_bytes
        and plan.grid < 2**31
    )


def estimate_clocks(plan: Gather | Wgrad) -> float:
    pixels, blocks, turns, end = prod(plan.tile), ceil(plan.grid / plan.target.sm_count), 1, 0.0
    fetched = 2 * prod(plan.patch) + 2 * pixels * plan.slab
    if isinstance(plan, Wgrad):
        steps, turns = plan.warps * ceil(pixels / 16), ceil(plan.tiles / plan.slices)
        products, passes = 2 * steps * plan.warp_taps, 4 * steps * (1 + plan.warp_taps) + fetched / 128
        waits, end = _LATENCY_CLOCKS / plan.stages, 4 * plan.slices * prod(plan.problem.shape("w")) / _SLICE_RATE
    else:
        steps, fetched = plan.warps * plan.slices, fetched + plan.slab_filter_bytes
        products = steps * plan.bands * plan.slab // 8
        passes = (
            steps * (4 * plan.bands * plan.slab // plan.unit[0] + plan.slab // 4)
            + (fetched + 2 * pixels * plan.slab) / 128
        )
        waits = _LATENCY_CLOCKS + fetched / _FETCH_RATE
    busy = overlapped(products * _MMA_CLOCKS, passes * _SHARED_CLOCKS)
    segments = pixels * 2 * (plan.slabs > 1) * (1 + 4 * (plan.slab < 32))
    memory = plan.problem.bytes / (plan.grid * turns) / _MEMORY_RATE + segments * _SEGMENT_CLOCKS
    together = min(blocks, plan.blocks_per_sm)
    alone = waits + max(busy, products / plan.warps * _LONE_MMA_CLOCKS)
    each = overlapped(busy, memory, fetched / _FETCH_RATE, alone / together)
    return blocks * turns * each + _LATENCY_CLOCKS + min(busy, memory) * together / 2 + end
