"""Ranks the plans for a wgrad by a model of their time: a pure function of shape and target."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from convprof.kernel import Problem, Target

from . import costs
from .feeds import feeds
from .tensor_maps import MOST_GATHERED_ROWS, can_gather
from .wgrad_plan import WgradPlan, WgradTiling

# Filters of a tile, consumers, and whether they stand side by side.
_TEAMS = [(64, 1, False), (64, 2, True), (64, 3, True), (128, 2, False), (192, 3, False), (256, 2, False)]
_COLUMNS = (64, 128, 192, 256, 384)  # of a consumer, at most
_MOST_SUMS = {1: 128, 2: 192, 3: 96}
_FEWEST_STAGES = 3
_FEWEST_STEPS_TO_SPLIT = 4

# Bytes a clock.
_SM_STORE_RATE = 32
_PARTS_RATE = 1400
_SHARED_RATE = 128

_FETCH_SLOWDOWN = 1.2
_MISSED_SHARE = 0.4
_ADDING_CLOCKS = 3000
_L2_BYTES = 24 << 20  # that hold what every SM reads


def ranked(problem: Problem, target: Target) -> list[WgradPlan]:
    plans = []
    for feed in feeds(problem):
        probe = WgradPlan(problem, feed, target, WgradTiling(64, 64, 1))
        if not feed.reuse or can_gather(probe.gradient_axes):
            tiled = (replace(probe, tiling=tiling) for tiling in dict.fromkeys(_tilings(probe)))
            plans += [each for plan in tiled if _is_sensible(plan) for each in _divided(plan)]
    # How consumers divide a tile matters little, so only the first way is offered.
    distinct: dict[object, WgradPlan] = {}
    for plan in sorted(plans, key=estimate_clocks):
        distinct.setdefault((plan.feed, plan.tiling.tile_m, plan.tiling.tile_n, plan.tiling.split), plan)
    return list(distinct.values())


def _tilings(probe: WgradPlan) -> Iterator[WgradTiling]:
    for tile_m, consumers, across in _TEAMS:
        side_by_side = consumers if across else 1
        for columns in _COLUMNS:
            if (most := columns // probe.box_columns * side_by_side) and probe.all_boxes >= side_by_side:
                boxes = ceil(probe.all_boxes / ceil(probe.all_boxes / most) / side_by_side) * side_by_side
                yield WgradTiling(tile_m, boxes * probe.box_columns, consumers, across)


def _is_sensible(plan: WgradPlan) -> bool:
    tiling, filters = plan.tiling, plan.product.columns
    fits = tiling.sums_per_thread <= _MOST_SUMS[tiling.consumers] and plan.piece_columns <= 256
    is_filled = tiling.tile_m < filters + 64
    return fits and is_filled and plan.stages >= _FEWEST_STAGES and plan.box_rows <= MOST_GATHERED_ROWS


def _divided(plan: WgradPlan) -> Iterator[WgradPlan]:
    tiles, steps, sms = plan.parts.tiles(plan.problem.groups), plan.parts.steps, plan.target.sm_count
    split = max(1, min(sms // tiles, steps // _FEWEST_STEPS_TO_SPLIT))
    yield replace(plan, tiling=replace(plan.tiling, split=split))
    if tiles * split / ceil(tiles * split / sms) < 0.95 * sms and tiles * steps >= _FEWEST_STEPS_TO_SPLIT * sms:
        yield plan


def _step_clocks(plan: WgradPlan, blocks: int) -> float:
    tiling, columns = plan.tiling, plan.piece_columns
    instructions = tiling.tile_m // 64 * tiling.tile_n // columns * plan.depth // 16
    multiply = instructions * costs.wgmma_clocks(columns)
    shared = (instructions * (64 + columns) * 32 + plan.stage_bytes) / _SHARED_RATE
    fetch = costs.fetch_clocks(tiling.tile_m // 64 * plan.depth, 128, blocks)
    fetch += costs.fetch_clocks(plan.boxes * plan.box_rows, plan.feed.row_bytes, blocks)
    refill = costs.FETCH_LATENCY_CLOCKS / (plan.stages - 1)
    return costs.overlapped(max(multiply, shared), fetch * _FETCH_SLOWDOWN, refill, costs.STEP_CLOCKS)


def estimate_clocks(plan: WgradPlan) -> float:
    tiling, parts, problem = plan.tiling, plan.parts, plan.problem
    tiles, blocks = parts.tiles(problem.groups), min(parts.blocks, plan.target.sm_count)
    shares, tile_bytes = parts.blocks + (0 if tiling.split else tiles), 4 * tiling.tile_m * tiling.tile_n
    loop = ceil(tiles * parts.steps / parts.blocks) * _step_clocks(plan, blocks)
    busy = ceil(parts.blocks / blocks) * (loop + shares / parts.blocks * tile_bytes / _SM_STORE_RATE)
    memory = costs.memory_clocks(plan)
    if not tiling.split and problem.bytes > _L2_BYTES:
        # Blocks are then at different pixels, and find less of each other's reads in L2.
        missed = _MISSED_SHARE * (1 - _L2_BYTES / problem.bytes) * tiles * parts.steps * plan.stage_bytes
        memory = max(memory, missed / costs.MEMORY_RATE)
    adding = _ADDING_CLOCKS + shares * tile_bytes / _PARTS_RATE if parts.most(problem.groups) > 1 else 0
    return costs.copy_clocks(plan) + costs.overlapped(busy, memory) + adding
