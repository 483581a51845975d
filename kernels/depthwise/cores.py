"""Plans the `cores` method, which runs on CUDA cores: cores.cu and cores_wgrad.cu."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from math import ceil, gcd, prod
from typing import NamedTuple, Self

from convprof.kernel import Problem, common_factor, strides_of

from ..shared.boxes import Box
from ..shared.gemm import round_up
from ..shared.hardware import Hardware
from ..shared.planning import even_shares
from .blocks import MOST_SPAN, MOST_THREADS, ConvAxis, DepthwisePlan, Shape, TileWork, shape_of, wavefronts

_MOST_ACCUMULATORS = 64
_MOST_PLANE_ACCUMULATORS = 100
_MOST_PRODUCTS = 3200  # in the unrolled mainloop
_MOST_WASTE = 1.34
_LONGEST_CHUNK = 16  # taps
_LONGEST_REACH = 64  # of a chunk
_MOST_WEIGHTS = 100  # in a thread's registers at a time


class _ChunkWork(NamedTuple):
    """What one thread does for one chunk of taps."""

    chunk_h: int
    chunk_w: int
    products: int  # for each channel
    rows: int  # that it reads
    columns: int
    width: int  # from the first column that it reads to the last


@lru_cache(maxsize=1024)
def _chunk_work(shape: Shape, vector: int, rows: int, columns: int) -> _ChunkWork:
    _, h, w = shape.axes
    chunk_w = _chunk(w, columns, _LONGEST_CHUNK)
    chunk_h = _chunk(h, rows, _LONGEST_CHUNK if h.taps * chunk_w * vector <= _MOST_WEIGHTS else 1 + 2 * shape.is_wgrad)
    down, across = _offsets(h, rows, chunk_h), _offsets(w, columns, chunk_w)
    width = max(across, default=0) - min(across, default=0) + 1
    return _ChunkWork(chunk_h, chunk_w, len(down) * len(across), len(set(down)), len(set(across)), width)


def _chunk(axis: ConvAxis, count: int, most: int) -> int:
    if count % axis.divisor:
        return 1
    most = max(1, min(most, 1 + _LONGEST_REACH // axis.dilation))
    chunks = ceil(axis.taps / most)
    even = ceil(axis.taps / chunks)
    return axis.taps if chunks == 1 else min(axis.taps, round_up(even, axis.divisor * (4 if even > 8 else 1)))


def _offsets(axis: ConvAxis, count: int, chunk: int) -> list[int]:
    """The position of the input for each output and each tap that reaches it."""
    if count % axis.divisor:
        return [0]
    positions = [
        output * axis.stride + tap * axis.dilation + axis.origin for output in range(count) for tap in range(chunk)
    ]
    is_whole = not axis.may_exceed(count) and chunk == axis.taps
    found = (position // axis.divisor for position in positions if position % axis.divisor == 0)
    return [offset for offset in found if not is_whole or 0 <= offset < axis.size]


@dataclass(frozen=True)
class CoresPlan(DepthwisePlan):
    thread: Sequence[int]  # the channels, rows and columns of a thread's outputs
    block: Sequence[int]  # the tile
    stages: int  # in shared memory; with 0, threads read global memory

    name = "cores"

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        shape = shape_of(problem)
        can_stage = hardware.capability >= 80 and shape.multiplier == 1
        stagings = (0, 1, 2)[: 1 + can_stage * (1 + shape.is_wgrad)]
        for thread in _thread_tiles(shape):
            for block, stages in product(_block_tiles(shape, thread), stagings):
                plan = cls(problem, hardware, thread, block, stages)
                if plan.fits():
                    yield plan

    def fits(self) -> bool:
        is_regular = not self.stages or all(axis.is_one_tile or axis.tile % axis.divisor == 0 for axis in self.axes)
        return is_regular and super().fits()

    def takes_range(self) -> bool:
        return self.fits() and not any(each % self.thread[0] for each in self.shape.alignments.values())

    @property
    def kind(self) -> Hashable:
        return self.thread, self.stages

    @cached_property
    def _work(self) -> _ChunkWork:
        return _chunk_work(self.shape, *self.thread)

    @cached_property
    def threads(self) -> int:
        return prod(self.tile) // prod(self.thread)

    @cached_property
    def _padded_taps(self) -> tuple[int, int, int]:
        d, h, w = self.shape.axes
        return d.taps, round_up(h.taps, self._work.chunk_h), round_up(w.taps, self._work.chunk_w)

    @cached_property
    def chunks(self) -> int:
        return prod(self._padded_taps) // (self._work.chunk_h * self._work.chunk_w)

    @cached_property
    def patch(self) -> list[tuple[ConvAxis, int]]:
        shape, found = self.shape, []
        for index, (axis, tile, taps) in enumerate(zip(shape.axes, self.tile[2:], self._padded_taps, strict=True)):
            axis = axis.in_tiles_of(tile)
            if axis.is_one_tile or not self.stages:
                found.append((axis, axis.size))
                continue
            is_row = index == 2 and not shape.channels_last
            run = gcd(16 // shape.source_bytes, shape.alignments[shape.source], axis.step) if is_row else 1
            lead = axis.origin // axis.divisor // run * run
            last = ((tile - 1) * axis.stride + (taps - 1) * axis.dilation + axis.origin) // axis.divisor
            found.append((replace(axis, lead=lead), round_up(last - lead + 1, run)))
        return found

    @cached_property
    def out_extents(self) -> tuple[int, ...]:
        return *self.tile[:2], *(axis.filled for axis in self.axes)

    @cached_property
    def stages_out(self) -> bool:
        """Whether `out` passes through shared memory. With channels first, only coalesced stores can bypass it."""
        shape, columns = self.shape, self.thread[2]
        is_one_store = 16 % (columns * shape.out_bytes) == 0 and shape.alignments[shape.out] % columns == 0
        return self.stages > 0 and (shape.is_wgrad or not (shape.channels_last or is_one_store))

    @cached_property
    def _staged_extents(self) -> tuple[int, ...]:
        """The patch's, with rows padded so that threads load vectors from them even if the tensor's are unaligned."""
        shape, w, (*outer, columns) = self.shape, self.axes[2], self.source_extents
        if shape.channels_last or shape.is_wgrad or w.is_one_tile or not self.stages:
            return self.source_extents
        return *outer, round_up(columns, gcd(16 // shape.source_bytes, self.thread[2] * w.stride // w.divisor))

    @cached_property
    def source_strides(self) -> tuple[int, ...]:
        shape = self.shape
        return strides_of(self._staged_extents, shape.channels_last) if self.stages else shape.strides[shape.source]

    @cached_property
    def out_strides(self) -> tuple[int, ...]:
        shape = self.shape
        return strides_of(self.out_extents, shape.channels_last) if self.stages_out else shape.strides[shape.out]

    @cached_property
    def source_run(self) -> int:
        shape, w, columns = self.shape, self.axes[2], self.thread[2]
        if shape.channels_last or columns % w.divisor:
            return 1
        rows = self._staged_extents[4] if self.stages else shape.alignments[shape.source]
        threads = columns * w.stride // w.divisor * w.may_exceed(columns)
        chunks = self._work.chunk_w * w.dilation // w.divisor * (w.taps > self._work.chunk_w)
        return gcd(16 // shape.source_bytes, rows, threads, chunks)

    @cached_property
    def out_run(self) -> int:
        shape = self.shape
        # A staged vector may pass the end of the tensor's row, except in wgrad, which would multiply what lies there.
        staged = common_factor(self.out_extents[4], self.axes[2].out * shape.is_wgrad)
        rows = staged if self.stages_out else shape.alignments[shape.out]
        return 1 if shape.channels_last else gcd(16 // shape.out_bytes, self.thread[2], rows)

    @cached_property
    def boxes(self) -> dict[str, Box]:
        boxes = {}
        if self.stages:
            boxes["SourceBox"] = self.box(self.shape.source, self.source_extents, self.source_strides)
        if self.stages_out:
            boxes["OutBox"] = self.box(self.shape.out, self.out_extents, self.out_strides)
        return boxes

    @cached_property
    def _weight_pitches(self) -> tuple[int, int]:
        """The pitches of a channel and of a tap in shared memory, padded to avoid bank conflicts."""
        slab, vector = self.tile[1], self.thread[0]
        if self.shape.channels_last:
            return 1, slab + vector * (slab // vector % 2 == 0)
        return prod(self._padded_taps) | 1, 1

    @cached_property
    def _out_at(self) -> int:
        return round_up(bool(self.stages) * prod(self._staged_extents) * self.shape.source_bytes, 16)

    @cached_property
    def _stage_bytes(self) -> int:
        return self._out_at + round_up(self.stages_out * prod(self.out_extents) * self.shape.out_bytes, 16)

    @cached_property
    def shared_bytes(self) -> int:
        slab, stages = self.tile[1], self.stages
        if self.shape.is_wgrad:
            pixel_threads = self.threads * self.thread[0] // slab
            return max(stages * self._stage_bytes, 4 * slab * self._work.chunk_w * (pixel_threads | 1))
        channel, tap = self._weight_pitches
        return stages and self._stage_bytes + 4 * (slab * channel + prod(self._padded_taps) * tap)

    @cached_property
    def registers(self) -> int:
        (vector, rows, columns), work = self.thread, self._work
        weights = work.chunk_w * (work.chunk_h if self.shape.is_wgrad else min(work.chunk_h, rows))
        held = vector * (rows * columns + weights + min(work.columns, columns + 4))
        held += 16 * ("channels" in self.problem.dynamic)  # for strides that are no constants
        return round_up(held + (48 if self.shape.is_wgrad or not self.stages else 24), 8)

    def headers(self) -> dict[str, str]:
        values = dict(zip(("vector", "rows", "columns"), self.thread, strict=True))
        values |= dict(zip(("weight_channel_pitch", "weight_tap_pitch"), self._weight_pitches, strict=True))
        values |= {"chunk_h": self._work.chunk_h, "chunk_w": self._work.chunk_w, "source_run": self.source_run}
        values |= {"out_run": self.out_run, "out_at": self._out_at}
        values |= dict.fromkeys(("stage_bytes", "weights_at"), self._stage_bytes)
        strides = (self.source_strides, self.out_strides)
        return self.headers_with(values, strides, STAGED=self.stages, STAGES_OUT=int(self.stages_out))

    def tile_work(self) -> TileWork:
        shape, work, stages, (vector, rows, columns) = self.shape, self._work, self.stages, self.thread
        chunks, warps = 1 if shape.is_wgrad else self.chunks, ceil(self.threads / 32)
        vectors = ceil((work.width - 1) / self.source_run) + (self.source_run == 1 or columns < self.axes[2].out)
        loads = work.rows * min(work.columns, vectors)
        weights = 0 if shape.is_wgrad else work.chunk_h * work.chunk_w * (1 if stages else 4 * vector)
        widening = work.rows * work.columns * vector * (shape.source_bytes < 4)
        stores = rows * columns / self.out_run
        instructions = chunks * (work.products * vector + loads * (1.5 if stages else 3) + weights + widening + 20)
        instructions += 2 * stores + rows * columns * vector * (1 if shape.is_wgrad else 0.5) + 80
        staged_weights = (stages and not shape.is_wgrad) * self.tile[1] * shape.problem.taps / 2
        access = self.source_run * vector * shape.source_bytes
        lanes = (self.tile[1] // vector, self.tile[4] // columns, self.tile[3] // rows)
        (_, h, w), (_, channel, _, row, column) = self.axes, self.source_strides
        steps = (vector * channel, columns * w.stride // w.divisor * column, rows * h.stride // h.divisor * row)
        order = (0, 1, 2) if shape.channels_last else (1, 2, 0)
        each = wavefronts(access, tuple((lanes[i], steps[i] * shape.source_bytes % 4096) for i in order))
        each *= 1 if stages else self.costs.in_place_slowdown
        store_wavefronts = stores * max(1, self.out_run * vector * shape.out_bytes / 2)
        shared = chunks * (loads * each + weights * vector) + store_wavefronts
        if not stages and not shape.channels_last:  # stores and loads of weights are then not coalesced
            shared += 8 * stores * (self.out_run < columns) + weights * 32 / prod(lanes[1:])
        if stages:
            source, waits = float(prod(self.source_extents)), self.costs.latency_clocks * (stages == 1)
        else:
            source = self.threads * vector * work.rows * work.columns * chunks / 2
            waits = self.costs.latency_clocks + chunks * work.rows * self.costs.in_place_latency_clocks
        return TileWork(warps * instructions + staged_weights, warps * shared, 0, source * shape.source_bytes, waits)

    def with_overheads(self, clocks: float, work: TileWork) -> float:
        vector, warps = self.thread[0], ceil(self.grid / self.hardware.sm_count) * ceil(self.threads / 32)
        stored = self.shape.is_wgrad * warps * self._work.chunk_h * self._work.chunk_w * vector
        return clocks + self._work.products * vector * self.costs.code_clocks + stored * self.costs.leaving_clocks / 4


def _counts(axis: ConvAxis, wanted: tuple[int, ...]) -> list[int]:
    """How many outputs a thread may take on an axis."""
    found = {min(round_up(count, axis.divisor), round_up(axis.out, axis.divisor)) for count in wanted}
    return sorted(count for count in found if round_up(axis.out, count) <= _MOST_WASTE * axis.out)


def _thread_tiles(shape: Shape) -> list[tuple[int, int, int]]:
    _, h, w = shape.axes
    widest = gcd(16 // max(shape.source_bytes, shape.out_bytes), *shape.alignments.values())
    vectors = {min(widest, each) for each in (2, 4)} if shape.channels_last and shape.multiplier == 1 else {1}
    # A thread that has a whole row knows at compile time which inputs are padding, and skips them.
    columns = (4, 7, 8, w.out if w.out <= (16 if shape.channels_last else 32) else 8)
    found = []
    for thread in product(sorted(vectors), _counts(h, (2, 4, 7)), _counts(w, columns + (16,) * (h.out == 1))):
        work = _chunk_work(shape, *thread)
        is_short = work.width <= MOST_SPAN and thread[1] * h.stride + work.chunk_h * h.dilation <= MOST_SPAN
        most = _MOST_PLANE_ACCUMULATORS if thread[1:] == (h.out, w.out) else _MOST_ACCUMULATORS
        if prod(thread) <= most and work.products * thread[0] <= _MOST_PRODUCTS and is_short:
            found.append(thread)
    return found or [(min(vectors), 1, 1)]


def _block_tiles(shape: Shape, thread: tuple[int, int, int]) -> list[tuple[int, ...]]:
    (d, h, w), (vector, rows, columns), n = shape.axes, thread, shape.problem.n
    units = (ceil(d.out / d.divisor), ceil(h.out / rows), ceil(w.out / columns))
    depths = {min(d.out, each * d.divisor) for each in even_shares(units[0], (1, 4) if d.taps > 1 else (1,))}
    long_row = (16, 32) if shape.channels_last else (32, 128, 256)
    widths = even_shares(units[2], long_row if h.out == 1 else (2, 4, 8) if shape.channels_last else (8, 16, 32))
    found: set[tuple[int, tuple[int, ...]]] = set()
    for depth, down, across in product(depths, even_shares(units[1], (2, 4, 8, 16)), widths):
        pixels, spatial = depth * down * across, (depth, down * rows, across * columns)
        for slab in _slabs(shape, vector, pixels):
            threads, is_whole = pixels * slab // vector, (down, across) == units[1:]
            images = even_shares(n, (128 // threads, 256 // threads)) if is_whole else {1}
            found |= {(threads * each, (each, slab, *spatial)) for each in images}
    fitting = [block for threads, block in sorted(found) if 64 <= threads <= MOST_THREADS]
    return fitting or [block for _, block in sorted(found)[:1]]


def _slabs(shape: Shape, vector: int, pixels: int) -> set[int]:
    if not shape.channels_last:
        return {min(shape.channels, 2 ** max(0, (most // pixels).bit_length() - 1)) for most in (128, 256)}
    unit = max(vector, gcd(shape.channels, 32 // shape.source_bytes))
    limits = (ceil(most / unit) for most in (16, 32, 64, 128))
    return {unit * each for each in even_shares(ceil(shape.channels / unit), limits)}
