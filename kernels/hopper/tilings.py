"""Ranks the plans for an fprop or dgrad by a model of their time: a pure function of shape and target."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, inf

from convprof.kernel import ELEMENTS, Problem, Target
from convprof.kernel.gemm import can_claim, round_up

from . import costs
from .feeds import feeds
from .plan import Plan, Store, Tiling
from .tensor_maps import MOST_GATHERED_ROWS

_COOPERATIVE = [(192, 256, 3), (128, 256, 2), (256, 192, 2), (256, 128, 2), (192, 128, 3), (128, 128, 2)]
_COOPERATIVE += [(128, 192, 2), (128, 160, 2), (192, 192, 3), (192, 64, 3), (128, 64, 2)]
_PINGPONG = [(192, 128), (128, 128), (64, 256), (256, 64), (128, 64), (64, 128), (64, 64)]
_SINGLE = [(64, 128), (64, 64), (64, 32), (64, 16)]
_SPLITS = (2, 4, 8)
_FEWEST_STAGES = 3
_MOST_SUMS = {1: 192, 2: 192, 3: 128}  # by consumers

# Bytes a clock.
_STORE_RATE = {Store.DIRECTLY: 10, Store.BY_ENGINE: 40, Store.BY_ROWS: 36, Store.BY_COLUMNS: 36}
_SPLIT_CLOCKS = 900
_DRAIN_CLOCKS = 120
_MOST_BUSY_TO_CLAIM = 1.25  # times the time of the memory
_CLAIMING_LOSS = 0.7  # of a round
_BALANCED = 0.97  # of the time of the memory, when blocks claim their tiles
_USABLE_BY_LARGE_CLUSTERS = 0.91  # of the SMs: a cluster cannot span two GPCs, so the rest wait for a second wave


def ranked(problem: Problem, target: Target, most: int) -> list[Plan]:
    """The `most` best, and those of them that may claim their tiles once more as `dynamic`."""
    plans = []
    for feed in feeds(problem):
        columns = Plan(problem, feed, target, Tiling(64, 64, 1)).columns
        tilings = dict.fromkeys(_fitted(tiling, columns, problem) for tiling in _every_tiling())
        tilings |= dict.fromkeys(tiling for tiling in _every_tiling() if tiling.tile_n <= columns)
        plans += [Plan(problem, feed, target, tiling) for tiling in tilings]
    best = sorted(filter(_is_sensible, plans), key=estimate_clocks)[:most]
    best += [replace(plan, tiling=replace(plan.tiling, dynamic=True)) for plan in best if _may_claim(plan)]
    return sorted(best, key=estimate_clocks)


def plain(problem: Problem, target: Target) -> list[Plan]:
    """Every round tiling on the simplest feed, however it ranks, so that `--config` can always pin one."""
    plans = (Plan(problem, feed, target, tiling) for feed in feeds(problem)[:1] for tiling in _every_tiling())
    filled = (plan for plan in plans if plan.tiling.tile_n < 2 * max(plan.columns, 16))
    return [plan for plan in filled if _is_sensible(plan, lone_consumer_rounds=inf if plan.columns <= 32 else 2)]


def _every_tiling() -> Iterator[Tiling]:
    yield from (Tiling(*each) for each in _COOPERATIVE)
    for tiling in (Tiling(*each, 2, pingpong=True) for each in _PINGPONG):
        yield from (tiling, replace(tiling, resident=True))
    for tile in _SINGLE:
        yield from (Tiling(*tile, 1, split=split) for split in (1, *_SPLITS))
    for tile in ((128, 128), (128, 64)):
        yield from (Tiling(*tile, 2, split=split) for split in _SPLITS)


def _fitted(tiling: Tiling, columns: int, problem: Problem) -> Tiling:
    """As many tiles across, but no wider than they need be."""
    across = ceil(columns / tiling.tile_n)
    multiple = 16 if problem.dtype == "int8" or across > 1 else 8
    return replace(tiling, tile_n=round_up(ceil(columns / across), multiple))


def _is_sensible(plan: Plan, lone_consumer_rounds: float = 2) -> bool:
    tiling, sms = plan.tiling, plan.target.sm_count
    if tiling.tile_m >= 2 * max(plan.product.rows, 64) or plan.box_rows > MOST_GATHERED_ROWS:
        return False
    if plan.registers_for_sums > _MOST_SUMS[tiling.consumers] or (tiling.consumers == 3 and 192 < tiling.tile_n < 256):
        return False
    if tiling.sums_per_thread > 96 * (1 + (tiling.consumers < 3) / 3) and plan.problem.uses("residual"):
        return False  # no registers are left for the work on its outputs
    if tiling.sums_per_thread > 128 and plan.store is Store.DIRECTLY:
        return False
    if plan.stages < min(_FEWEST_STAGES, ceil(plan.steps / tiling.split) * plan.rounds):
        return False
    if tiling.split > 1:
        return plan.phases == 1 and plan.steps >= 2 * tiling.split and plan.grid <= sms
    if tiling.consumers == 1:
        return plan.rounds <= lone_consumer_rounds
    if tiling.resident:
        return plan.tiles_across <= sms and plan.rounds > 2
    if tiling.pingpong:
        return plan.turns > 1
    return plan.grid >= sms // 8


def _may_claim(plan: Plan) -> bool:
    if not plan.tiling.pingpong or plan.phases > 1 or plan.feed.reuse or not can_claim(plan.tiles, plan.grid):
        return False
    return _clocks(plan)[1] < _MOST_BUSY_TO_CLAIM * costs.memory_clocks(plan)


def estimate_clocks(plan: Plan) -> float:
    ends, busy = _clocks(plan)
    if plan.tiling.dynamic:
        return ends + costs.overlapped(busy * (1 + _CLAIMING_LOSS / plan.rounds), _BALANCED * costs.memory_clocks(plan))
    return ends + costs.overlapped(busy, costs.memory_clocks(plan))


def _clocks(plan: Plan) -> tuple[float, float]:
    """Of an SM: before and after its loop, and in it."""
    tiling, row_bytes = plan.tiling, plan.feed.row_bytes
    multiply = tiling.tile_m / 64 * plan.inner_taps * plan.slices * costs.wgmma_clocks(tiling.tile_n)
    if tiling.team == 1 and (plan.promotes or tiling.tile_n < 64):  # nothing fills its waits
        multiply += _DRAIN_CLOCKS * (tiling.tile_m / 64 if plan.promotes else 1)
    rows = plan.box_rows + plan.inner_taps * tiling.tile_n / (plan.rounds if tiling.resident else 1)
    fetch = costs.fetch_clocks(rows, row_bytes, plan.grid)
    steps = ceil(plan.steps / tiling.split)
    refill = costs.FETCH_LATENCY_CLOCKS / max(1, plan.stages - 1) if plan.stages < steps * plan.rounds else 0
    loop = steps * costs.overlapped(multiply, fetch, refill, costs.STEP_CLOCKS)
    store = tiling.tile_m * tiling.tile_n * ELEMENTS[plan.problem.out_dtype].bytes / _STORE_RATE[plan.store]
    stores = plan.phases * store
    busy = plan.rounds * max(loop, stores) if tiling.pingpong else plan.rounds * (loop + stores) - store
    if tiling.split > 2 and plan.grid > _USABLE_BY_LARGE_CLUSTERS * plan.target.sm_count:
        busy *= 3
    ends = costs.copy_clocks(plan) + fetch + store + _SPLIT_CLOCKS * (tiling.split > 1)
    return ends, busy
