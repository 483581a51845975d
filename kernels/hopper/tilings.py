"""Ranks the tilings for a problem by a model of their time: a pure function of shape and target."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from convprof.kernel import Problem, Target

from .plan import ROW_BYTES, Plan, Tiling

_COOPERATIVE = [(192, 256, 3), (128, 256, 2), (256, 128, 2), (192, 128, 3), (128, 128, 2), (192, 64, 3), (128, 64, 2)]
_PINGPONG = [(192, 128), (128, 128), (64, 256), (256, 64), (128, 64), (64, 128), (64, 64)]
_SINGLE = [(64, 128), (64, 64), (64, 32), (64, 16)]
_SPLITS = (2, 4, 8)
_FEWEST_STAGES_BESIDE_FILTERS = 3

# Fitted to the times of all tilings on ResNet-50: n=128 on an H100, n=1 on an H200. Rates are bytes or outputs a clock.
_SM_FETCH_RATE = 92
_GPU_FETCH_RATE = 11_200
_MEMORY_RATE = 1630
_STORE_RATE = {True: 22, False: 4.6}  # by whether the output is staged
_WGMMA_SLOWDOWN = 1.18
_SHARED_READ_SLOWDOWN = 1.35
_STEP_CLOCKS = 210
_FETCH_LATENCY_CLOCKS = 1330
_SPLIT_CLOCKS = 730
_USABLE_BY_LARGE_CLUSTERS = 0.91  # of the SMs: a cluster cannot span two GPCs, so the rest wait for a second wave


def ranked(problem: Problem, target: Target) -> list[Tiling]:
    plans = (Plan(problem, tiling, target) for tiling in _every_tiling())
    return [plan.tiling for plan in sorted(filter(_is_sensible, plans), key=_estimate_clocks)]


def _every_tiling() -> Iterator[Tiling]:
    yield from (Tiling(*each) for each in _COOPERATIVE)
    for tiling in (Tiling(*each, 2, pingpong=True) for each in _PINGPONG):
        yield from (tiling, replace(tiling, resident=True))
    for tile in _SINGLE:
        yield from (Tiling(*tile, 1, split=split) for split in (1, *_SPLITS))
    for tile in ((128, 128), (128, 64)):
        yield from (Tiling(*tile, 2, split=split) for split in _SPLITS)


def _is_sensible(plan: Plan) -> bool:
    tiling, k, sms = plan.tiling, plan.problem.k, plan.target.sm_count
    if tiling.tile_n >= 2 * max(k, 16) or tiling.tile_m >= 2 * max(plan.pixels, 64):
        return False
    if tiling.sums_per_thread > 128 and not plan.is_light:
        return False  # no registers are left for the work on its outputs
    if tiling.split > 1:
        return plan.steps >= 2 * tiling.split and plan.grid <= sms
    if tiling.consumers == 1:
        return plan.turns <= 2 or k <= 32
    if tiling.resident:
        return plan.tiles_across <= sms and plan.turns > 2 and plan.stages >= _FEWEST_STAGES_BESIDE_FILTERS
    if tiling.pingpong:
        return plan.turns > 1
    return plan.grid >= sms // 8


def _estimate_clocks(plan: Plan) -> float:
    tiling = plan.tiling
    # Narrow tiles are held back by reading shared memory, not by the tensor cores.
    multiply = (
        tiling.tile_m / 64 * max(_WGMMA_SLOWDOWN * 2 * tiling.tile_n, _SHARED_READ_SLOWDOWN * (64 + tiling.tile_n))
    )
    fetched = (tiling.tile_m + tiling.tile_n / (plan.turns if tiling.resident else 1)) * ROW_BYTES
    fetch = fetched / min(_SM_FETCH_RATE, _GPU_FETCH_RATE / plan.grid)
    steps = ceil(plan.steps / tiling.split)
    refill = _FETCH_LATENCY_CLOCKS / max(1, plan.stages - 1) if plan.stages < steps * plan.turns else 0
    loop = steps * _overlapped(multiply, fetch, refill, _STEP_CLOCKS)
    store = tiling.tile_m * tiling.tile_n / _STORE_RATE[plan.is_staged]
    busy = plan.turns * max(loop, store) if tiling.pingpong else plan.turns * (loop + store) - store
    if tiling.split > 2 and plan.grid > _USABLE_BY_LARGE_CLUSTERS * plan.target.sm_count:
        busy *= 3
    return fetch + _overlapped(busy, plan.problem.bytes / _MEMORY_RATE) + store + _SPLIT_CLOCKS * (tiling.split > 1)


def _overlapped(*clocks: float) -> float:
    """A little over the longest of things that happen at once."""
    return float(sum(each**4 for each in clocks) ** 0.25)
