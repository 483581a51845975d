"""Ranks the plans for a problem by a model of their time, whose rates are fitted to an H100."""

from collections.abc import Iterable
from itertools import product
from math import ceil, prod
from typing import TypeVar

from convprof.kernel import Problem, Target
from convprof.kernel.gemm import even_shares, fits_an_sm, overlapped, round_up, varied

from .plans import Gather, Wgrad
from .tiles import product_of

_Plan = TypeVar("_Plan", Gather, Wgrad)

_MOST_WARPS = 16
_MOST_REGISTERS = 232
_TALLEST_STRIP = 128  # in rows of the patch
_LONGEST_CODE = 1200  # in mma instructions

_MEMORY_RATE = 12  # bytes a clock and SM
_FETCH_RATE = 120
_SEGMENT_CLOCKS = 0.17
_LATENCY_CLOCKS = 1400
_MMA_CLOCKS = 0.99
_LONE_MMA_CLOCKS = 12  # when no other warp hides its latency
_SHARED_CLOCKS = 1.1
_SLICE_RATE = 930


def ranked(problem: Problem, target: Target) -> list[Gather] | list[Wgrad]:
    columns, (d, _, w) = product_of(problem).columns, product_of(problem).axes
    if problem.op == "wgrad":
        slabs = sorted({min(slab, round_up(columns, 16)) for slab in (16, 32, 64)})
        each = product(_tiles(problem), slabs, sorted({1, min(d.taps * w.taps, 3)}), (2, 3, 4), (1, 2))
        plans = (Wgrad(problem, target, *tile, *rest) for tile, *rest in each)
        return _varied(plan for plan in plans if plan.together <= plan.blocks_per_sm)
    slabs = sorted({min(slab, round_up(columns, 8)) for slab in (8, 32, 64)})
    return _varied(Gather(problem, target, *tile, slab) for tile, slab in product(_tiles(problem), slabs))


def _varied(plans: Iterable[_Plan]) -> list[_Plan]:
    return varied(filter(_fits, plans), estimate_clocks, lambda plan: (plan.strip, plan.slab))


def _tiles(problem: Problem) -> list[tuple[tuple[int, int, int], int]]:
    """Each with its strip."""
    _, h, w = product_of(problem).axes
    found = set()
    for strip, posts in product(even_shares(h.rows, (1, 2, 4, 7)), (16, 32, 64, 112, 128, 256)):
        strips = ceil(h.rows / strip)
        for across in even_shares(w.rows, [posts] if strips == 1 else (min(posts, most) for most in (8, 16, 32, 64))):
            (down,) = even_shares(strips, [posts // across])
            (images,) = even_shares(problem.n, [posts // (down * across) if (down, across) == (strips, w.rows) else 1])
            found.add(((images, down * strip, across), strip))
    return sorted(found)


def _fits(plan: Gather | Wgrad) -> bool:
    d, h, _ = plan.product.axes
    if plan.registers > _MOST_REGISTERS or plan.strip * h.stride + h.reach > _TALLEST_STRIP:
        return False
    if isinstance(plan, Gather) and plan.slices // d.taps * plan.strip * plan.slab // 8 > _LONGEST_CODE:
        return False
    has_room = fits_an_sm(plan.target, 32 * plan.warps, plan.registers, plan.shared_bytes)
    return has_room and plan.warps <= _MOST_WARPS and plan.grid < 2**31


def estimate_clocks(plan: Gather | Wgrad) -> float:
    pixels, blocks, turns, end = prod(plan.tile), ceil(plan.grid / plan.target.sm_count), 1, 0.0
    fetched = 2 * prod(plan.patch) + 2 * pixels * plan.slab
    rows = plan.product.axes[1].taps
    if isinstance(plan, Wgrad):
        steps, turns = plan.warps * ceil(plan.posts / 16), ceil(plan.tiles / plan.slices)
        products = 2 * steps * plan.warp_taps * rows * plan.strip
        passes = 4 * steps * (plan.strip + plan.warp_taps * plan.strip_reads) + fetched / 64
        waits, end = _LATENCY_CLOCKS / plan.stages, 4 * plan.slices * prod(plan.problem.shape("w")) / _SLICE_RATE
    else:
        steps, fetched = plan.warps * plan.slices, fetched + plan.slab_filter_bytes
        products = steps * plan.strip * plan.slab // 8
        passes = steps * (4 * plan.strip_reads / rows * plan.slab / plan.unit[0] + plan.slab / 4)
        passes += (fetched + 2 * pixels * plan.slab) / 64
        waits = _LATENCY_CLOCKS + fetched / _FETCH_RATE
    busy = overlapped(products * _MMA_CLOCKS, passes * _SHARED_CLOCKS)
    segments = pixels * 2 * (plan.slabs > 1) * (1 + 4 * (plan.slab < 32))
    memory = plan.problem.bytes / (plan.grid * turns) / _MEMORY_RATE + segments * _SEGMENT_CLOCKS
    together = min(blocks, plan.blocks_per_sm)
    alone = waits + max(busy, products / plan.warps * _LONE_MMA_CLOCKS)
    each = overlapped(busy, memory, fetched / _FETCH_RATE, alone / together)
    return blocks * turns * each + _LATENCY_CLOCKS + min(busy, memory) * together / 2 + end
