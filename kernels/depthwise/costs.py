"""A model of a plan's time, in clocks. Its rates are fitted to an H100."""

from math import ceil, gcd, prod
from typing import NamedTuple

from convprof.kernel.gemm import Box, overlapped

from .bands import BandsPlan
from .banks import passes
from .blocks import Blocks
from .cores import CoresPlan
from .strips import StripsPlan

Plan = CoresPlan | BandsPlan | StripsPlan

_MEMORY_RATE = 15  # bytes a clock and SM
_FETCH_RATE = 47
_HALO_SHARE = 0.037  # of the bytes read twice, which cost as much as any
_SEGMENT_CLOCKS = 0.28  # for each run of neighbouring bytes
_LATENCY_CLOCKS = 1300
_IN_PLACE_LATENCY_CLOCKS = 280  # for each row read
_ISSUE_CLOCKS = 0.25  # for an instruction of a warp
_LONE_ISSUE_CLOCKS = 1.5  # when nothing hides its latency
_SHARED_CLOCKS = 0.75
_ACCESS_CLOCKS = 5.3  # for copying one run of a box, by a warp
_SCATTER_CLOCKS = 2.9
_IN_PLACE_SLOWDOWN = 2.1
_CODE_CLOCKS = 2.2  # for each instruction, the first time that it is fetched
_BAND_SLOWDOWN = 1.2
_STRIP_SLOWDOWN = 1.1
_MMA_CLOCKS = 2.7
_STRIP_MMA_CLOCKS = 1.9
_LEAVING_CLOCKS = 5.9  # for each sum of a wgrad's warp
_SLICE_RATE = 280


class _Turn(NamedTuple):
    """What a block does at one place."""

    instructions: float  # of all its warps
    shared: float  # passes through shared memory or L1
    tensor: float
    source_bytes: float
    waits: float


def estimate_clocks(plan: Plan) -> float:
    shape, sms, warps = plan.shape, plan.target.sm_count, ceil(plan.threads / 32)
    turn = _turn(plan)
    copies = sum(_copy_clocks(box) for box in plan.boxes.values())
    chunks = plan.chunks if shape.is_wgrad else 1
    needed, out = shape.problem.bytes / (plan.places * plan.slabs), prod(plan.tile) * shape.out_bytes
    moved = turn.source_bytes + out
    memory = (needed / chunks + _HALO_SHARE * max(0, moved - needed)) / _MEMORY_RATE + _segments(
        plan, moved
    ) * _SEGMENT_CLOCKS
    busy = overlapped(turn.instructions * _ISSUE_CLOCKS + copies, turn.shared * _SHARED_CLOCKS, turn.tensor)
    alone = turn.waits + moved / _FETCH_RATE + max(busy, (turn.instructions + 4 * copies) / warps * _LONE_ISSUE_CLOCKS)
    turns, blocks = ceil(plan.places / plan.slices) if shape.is_wgrad else 1, ceil(plan.grid / sms)
    each = overlapped(busy, memory, moved / _FETCH_RATE, alone / min(blocks, plan.blocks_per_sm))
    total = blocks * turns * each + _LATENCY_CLOCKS + min(busy, memory) * min(blocks, plan.blocks_per_sm) / 2
    if isinstance(plan, BandsPlan):
        total *= _BAND_SLOWDOWN
    elif isinstance(plan, StripsPlan):
        total = total * _STRIP_SLOWDOWN + turn.instructions / warps * _CODE_CLOCKS
    else:
        total += plan.work.products * plan.config.thread[0] * _CODE_CLOCKS
    if not shape.is_wgrad:
        return total
    sums = plan.work.chunk_h * plan.work.chunk_w * plan.config.thread[0] if isinstance(plan, CoresPlan) else 0
    slices = 4 * plan.slices * shape.channels * shape.problem.taps
    return total + blocks * warps * sums * _LEAVING_CLOCKS / 4 + slices / _SLICE_RATE


def _turn(plan: Plan) -> _Turn:
    if isinstance(plan, CoresPlan):
        return _on_cores(plan)
    return _on_bands(plan) if isinstance(plan, BandsPlan) else _on_strips(plan)


def _segments(plan: Blocks, moved: float) -> float:
    shape = plan.shape
    if not shape.channels_last:
        return moved / (plan.tile[4] * shape.source_bytes) * (plan.walks[2].tiles > 1)
    length = plan.tile[1] * shape.source_bytes
    return moved / length * (plan.slabs > 1) * (1 + 2 * (length % 64 > 0) + 2 * (length % 32 > 0))


def _copy_clocks(box: Box) -> float:
    scatters = box.run * _SCATTER_CLOCKS * (box.sides[-1].pitch != 1)
    return box.accesses / 32 * (_ACCESS_CLOCKS + scatters)


def _on_cores(plan: CoresPlan) -> _Turn:
    shape, work, stages, (vector, rows, columns) = plan.shape, plan.work, plan.config.stages, plan.config.thread
    chunks, warps = 1 if shape.is_wgrad else plan.chunks, ceil(plan.threads / 32)
    loads = work.rows * min(
        work.columns, ceil((work.width - 1) / plan.source_run) + (plan.source_run == 1 or columns < plan.walks[2].out)
    )
    weights = 0 if shape.is_wgrad else work.chunk_h * work.chunk_w * (1 if stages else 4 * vector)
    widening = work.rows * work.columns * vector * (shape.source_bytes < 4)
    stores = rows * columns / plan.out_run
    instructions = chunks * (work.products * vector + loads * (1.5 if stages else 3) + weights + widening + 20)
    instructions += 2 * stores + rows * columns * vector * (1 if shape.is_wgrad else 0.5) + 80
    staged_weights = (stages and not shape.is_wgrad) * plan.tile[1] * shape.problem.taps / 2
    access = plan.source_run * vector * shape.source_bytes
    lanes = (plan.tile[1] // vector, plan.tile[4] // columns, plan.tile[3] // rows)
    (_, h, w), (_, channel, _, row, column) = plan.walks, plan.source_strides
    steps = (vector * channel, columns * w.stride // w.divisor * column, rows * h.stride // h.divisor * row)
    order = (0, 1, 2) if shape.channels_last else (1, 2, 0)
    each = passes(access, tuple((lanes[i], steps[i] * shape.source_bytes % 4096) for i in order))
    each *= 1 if stages else _IN_PLACE_SLOWDOWN
    # In place and channels first, each lane of a store or of a load of weights goes to a line of its own.
    scattered = (
        0 if stages or shape.channels_last else 8 * stores * (plan.out_run < columns) + weights * 32 / prod(lanes[1:])
    )
    shared = chunks * (loads * each + weights * vector) + stores * max(1, plan.out_run * vector * shape.out_bytes / 2)
    shared += scattered
    if stages:
        source, waits = float(prod(plan.source_extents)), _LATENCY_CLOCKS * (stages == 1)
    else:
        source = plan.threads * vector * work.rows * work.columns * chunks / 2
        waits = _LATENCY_CLOCKS + chunks * work.rows * _IN_PLACE_LATENCY_CLOCKS
    return _Turn(warps * instructions + staged_weights, warps * shared, 0, source * shape.source_bytes, waits)


def _on_bands(plan: BandsPlan) -> _Turn:
    shape, taps, slab = plan.shape, plan.walks[1].taps, plan.tile[1]
    steps = slab * taps * ceil(plan.tile[0] * plan.tile[3] / 16)
    met = sum(len(range(max(j, plan.held.start), min(j + plan.band, plan.held.stop))) for j in range(plan.blocks))
    others = 2 * plan.blocks if shape.is_wgrad else 2 * plan.band
    instructions = steps * (1.5 * met + len(plan.held) / 2 + others + 12) + slab * taps * (
        40 if shape.is_wgrad else 5 * plan.band
    )
    instructions += steps / taps * (4 * plan.blocks + 40)
    shared = steps * (2 * len(plan.held) + others) + (prod(plan.source_extents) + prod(plan.tile)) / 32
    # Less than a sector of each pixel is fetched as a whole one.
    sectors = 32 / gcd(32, 2 * slab) if shape.channels_last else 1
    return _Turn(
        instructions,
        shared,
        steps * met / 2 * _MMA_CLOCKS,
        2 * prod(plan.source_extents) * sectors**0.5,
        _LATENCY_CLOCKS,
    )


def _on_strips(plan: StripsPlan) -> _Turn:
    warps, units = plan.threads // 32, plan.units
    loads, stores = 2 * plan.read_rows * plan.read_blocks, 2 * plan.config.post[0] * plan.blocks
    weights = plan.walks[1].taps * plan.band
    instructions = plan.products + loads * (3 + units) + weights + stores * (2 + units) + 200
    shared = loads * plan.passes(plan.source_strides) + stores * plan.passes(plan.out_strides) + weights * units
    copied = (prod(plan.source_extents) + 2 * prod(plan.tile)) / 64
    tensor = warps * plan.products * _STRIP_MMA_CLOCKS
    return _Turn(warps * instructions, warps * shared + copied, tensor, 2 * prod(plan.source_extents), _LATENCY_CLOCKS)
