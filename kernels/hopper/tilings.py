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
_SMALLEST_SHARED_TILE = 128 * 128


def ranked(problem: Problem, target: Target) -> list[Tiling]:
    plans = (Plan(problem, tiling, target) for tiling in _every_tiling())
    return [plan.tiling for plan in sorted(filter(_is_sensible, plans), key=_estimate_clocks)]


def _every_tiling() -> Iterator[Tiling]:
    for tiling in [*(Tiling(*each) for each in _COOPERATIVE), *(Tiling(*each, 2, pingpong=True) for each in _PINGPONG)]:
        yield tiling
        if tiling.tile_m * tiling.tile_n >= _SMALLEST_SHARED_TILE:
            yield from (replace(tiling, cluster_m=2), replace(tiling, cluster_n=2))
    for tile in _SINGLE:
        yield from (Tiling(*tile, 1, split=split) for split in (1, *_SPLITS))
    for tile in ((128, 128), (128, 64)):
        yield from (Tiling(*tile, 2, split=split) for split in _SPLITS)


def _is_sensible(plan: Plan) -> bool:
    tiling, k, sms = plan.tiling, plan.problem.k, plan.target.sm_count
    if tiling.tile_n * tiling.cluster_n >= 2 * max(k, 16) or tiling.tile_m * tiling.cluster_m >= 2 * max(
        plan.pixels, 64
    ):
        return False
    if tiling.split > 1:
        return plan.steps >= 2 * tiling.split and plan.grid <= sms
    if tiling.consumers == 1:
        return plan.turns <= 2 or k <= 32
    if tiling.pingpong:
        return plan.turns > 1
    return plan.grid >= sms // (2 if tiling.cluster > 1 else 8)


def _estimate_clocks(plan: Plan) -> float:
    tiling = plan.tiling
    multiply = tiling.tile_m / 64 * max(2 * tiling.tile_n, 64 + tiling.tile_n)
    fetched = (tiling.tile_m / tiling.cluster_n + tiling.tile_n / tiling.cluster_m) * ROW_BYTES
    fetch = fetched / min(56, 4700 / plan.grid)
    loop = ceil(plan.steps / tiling.split) * max(multiply, fetch)
    store = 300 + tiling.tile_m * tiling.tile_n / 20
    busy = plan.turns * max(loop, store) + store if tiling.pingpong else plan.turns * (loop + store)
    return busy + 800 * (tiling.split > 1) + 300 * (tiling.cluster > 1)
