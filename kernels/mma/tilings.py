"""Ranks the tilings for a problem by a model of their time: a pure function of shape and target."""

from dataclasses import replace
from math import ceil

from convprof.kernel import ELEMENTS, Problem, Target
from convprof.kernel.gemm import overlapped

from .plan import Plan, Tiling, product_of

_TILINGS = [
    Tiling(128, 128, 2, 2, 128, 3),
    Tiling(256, 128, 4, 2, 128, 3),
    Tiling(128, 256, 2, 4, 128, 3),
    Tiling(256, 64, 4, 1, 64, 4),
    Tiling(64, 256, 1, 4, 64, 4),
    Tiling(128, 64, 2, 2, 128, 3),
    Tiling(128, 64, 4, 1, 64, 4),
    Tiling(64, 128, 2, 2, 128, 3),
    Tiling(64, 64, 2, 2, 128, 3),
    Tiling(128, 32, 4, 1, 128, 3),
    Tiling(32, 128, 1, 4, 128, 3),
    Tiling(128, 16, 4, 1, 128, 3),
    Tiling(32, 32, 2, 2, 128, 6),
]

# Clocks of an H100.
_MMA_CLOCKS = 1.5
_FETCH_RATE = 52  # bytes a clock and SM
_MEMORY_RATE = 1550
_STORE_RATE = 20
_LATENCY_CLOCKS = 1200
_BLOCK_CLOCKS = 1300


def ranked(problem: Problem, target: Target) -> list[Tiling]:
    """Each with its shapes compiled in, and then each with shapes at run time."""
    plain = product_of(problem, 0)
    is_narrow = plain.source.channels * ELEMENTS[plain.dtype].bytes < 16 and plain.window[2].taps > 1
    products = (product_of(problem, fold) for fold in range(1 + is_narrow))
    folds = [each.fold for each in products if not (each.unmet_limit() or each.has_oversized_copy)]
    plans = [Plan(problem, replace(tiling, fold=fold), target) for fold in folds for tiling in _TILINGS]
    best_first = [plan.tiling for plan in sorted(filter(_is_sensible, plans), key=estimate_clocks)]
    return best_first + [replace(tiling, shapes="runtime") for tiling in best_first]


def _is_sensible(plan: Plan) -> bool:
    tiling, product = plan.tiling, plan.product
    sides = (product.columns, product.taps * product.source.width) if plan.is_wgrad else (product.rows, product.columns)
    is_filled = tiling.tile_m < 2 * max(sides[0], 32) and tiling.tile_n < 2 * max(sides[1], 32)
    return is_filled and plan.shared_bytes <= plan.target.shared_bytes and plan.grid < 2**31


def estimate_clocks(plan: Plan) -> float:
    tiling, sms = plan.tiling, plan.target.sm_count
    warp_m, warp_n, slices = tiling.tile_m // tiling.warps_m, tiling.tile_n // tiling.warps_n, tiling.step_bytes // 32
    multiply = tiling.tile_m * tiling.tile_n / 128 * slices * _MMA_CLOCKS
    shared = (tiling.warps_m * tiling.warps_n * (warp_m + warp_n) * tiling.step_bytes + plan.stage_bytes) / 128
    step = overlapped(multiply, shared, plan.stage_bytes / _FETCH_RATE)
    store = (
        tiling.tile_m * tiling.tile_n * (4 if plan.is_wgrad else ELEMENTS[plan.problem.out_dtype].bytes) / _STORE_RATE
    )
    # A last wave that is not full keeps its SMs almost as long as a full one.
    blocks = ceil(plan.grid / sms / plan.blocks_per_sm) * plan.blocks_per_sm / 2 + ceil(plan.grid / sms) / 2
    alone = _BLOCK_CLOCKS + plan.steps * max(step, _LATENCY_CLOCKS / (tiling.stages - 1)) + store
    busy = overlapped(blocks * (plan.steps * step + store), ceil(blocks / plan.blocks_per_sm) * alone)
    copies = 2 * plan.product.source.copy_bytes + plan.is_wgrad * 4 * plan.grid * tiling.tile_m * tiling.tile_n
    return overlapped(busy, plan.problem.bytes / _MEMORY_RATE) + copies / _MEMORY_RATE
