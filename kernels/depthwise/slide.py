"""Plans the `slide` method, a channels-last wgrad on tensor cores. slide_wgrad.cu defines the terms."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil, prod
from typing import Self

from convprof.kernel import Problem

from ..shared.boxes import Box
from ..shared.gemm import round_up
from ..shared.hardware import Hardware
from ..shared.planning import even_share, overlapped
from .blocks import MOST_THREADS, ConvAxis, DepthwisePlan, TileWork, shape_of, wavefronts

_FEWEST_TAPS = 10  # with fewer, CUDA cores keep up with the memory
_FEWEST_STEPS = 2  # of a block
_SUBTILES = 16


@dataclass(frozen=True)
class SlidePlan(DepthwisePlan):
    block: Sequence[int]  # the tile
    vector: int  # the channels of a warp
    stages: int

    name = "slide"
    dynamic_fields = ()
    ops = ("wgrad",)

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        shape = shape_of(problem)
        _, h, w = shape.axes
        is_fit = shape.channels_last and shape.source_bytes == 2 and shape.multiplier == 1
        if not is_fit or hardware.capability < 80 or problem.taps < _FEWEST_TAPS:
            return
        slabs = {min(each, round_up(shape.channels, 8)) for each in (16, 32, 48, 64)}
        counts = (each for each in (1, 2, 4, 8, 16) if each < 2 * problem.n)
        for images, slab, *rest in product(counts, sorted(slabs), (2, 4, 8), (3, 4)):
            block = images, slab, 1, h.out, 8 * even_share(ceil(w.out / 8), _SUBTILES // images)
            plan = cls(problem, hardware, block, *rest)
            if plan.threads <= MOST_THREADS and plan.fits() and plan.tiles * plan.steps < 2**31:
                yield plan

    @property
    def kind(self) -> Hashable:
        return self.tile[1], self.vector

    @property
    def threads(self) -> int:
        return 32 * self.tile[1] // self.vector

    @property
    def rows(self) -> int:
        """Of dy in a step. Two share a barrier and a shift of the window, and more make the pipeline slow to fill."""
        return min(2, self.shape.axes[1].out)

    @property
    def chunks(self) -> int:
        return self.shape.axes[0].taps

    @property
    def _band_columns(self) -> int:
        """The columns of x that a subtile reads."""
        w = self.shape.axes[2]
        return 7 * w.stride + w.reach + 1

    @property
    def pairs(self) -> int:
        """Of fragments of 8 columns, that cover those."""
        return ceil(self._band_columns / 16)

    @property
    def window(self) -> int:
        h = self.shape.axes[1]
        return h.reach // h.stride + 1

    @cached_property
    def steps(self) -> int:
        """Of a tile. They reach the last row of x, and until the last of dy cannot meet the next tile's first."""
        h = self.shape.axes[1]
        last = h.out + self.window - 1
        reaching, clearing = ceil((h.size - h.origin) / h.stride), last - max(0, -h.origin // h.stride)
        return ceil(max(h.out, min(last, reaching), clearing) / self.rows)

    @cached_property
    def splits(self) -> int:
        filling = self.hardware.sm_count * self.blocks_per_sm // (self.slabs * self.chunks)
        return max(1, min(filling, self.tiles * self.steps // _FEWEST_STEPS))

    @cached_property
    def patch(self) -> list[tuple[ConvAxis, int]]:
        """That of one step. A row that one tile covers is kept without its padding."""
        d, h, w = (axis.in_tiles_of(tile) for axis, tile in zip(self.shape.axes, self.tile[2:], strict=True))
        columns = (w.tile - 1) * w.stride + w.reach + 1
        return [
            (replace(d, lead=d.origin), 1),
            (replace(h, lead=h.origin), (self.rows - 1) * h.stride + min(h.stride, h.reach + 1)),
            (w, w.size) if w.tiles == 1 and w.size <= columns else (replace(w, lead=w.origin), columns),
        ]

    @cached_property
    def _out_extents(self) -> tuple[int, ...]:
        return *self.tile[:2], 1, self.rows, min(self.tile[4], self.axes[2].out)

    def _layout(self, extents: Sequence[int], stride: int) -> tuple[float, tuple[int, ...]]:
        """The wavefronts of a warp's load, and the pitches in shared memory that give the fewest."""
        (images, slab, _, rows, columns), found = extents, []
        for pixel, padding in product((slab, slab + 8), range(0, 64, 8)):
            image, together = rows * columns * pixel + padding, min(images, 4)
            digits = ((together, 2 * image % 4096), (4 // together, 16 * stride * pixel), (8, 2 * pixel))
            found.append((wavefronts(2 * self.vector, digits), (image, 1, 0, columns * pixel, pixel)))
        return min(found)

    @cached_property
    def _source_layout(self) -> tuple[float, tuple[int, ...]]:
        return self._layout(self.source_extents, self.axes[2].stride)

    @cached_property
    def _out_layout(self) -> tuple[float, tuple[int, ...]]:
        return self._layout(self._out_extents, 1)

    @cached_property
    def boxes(self) -> dict[str, Box]:
        source = self.box("x", self.source_extents, self._source_layout[1])
        return {"SourceBox": source, "OutBox": self.box("y", self._out_extents, self._out_layout[1])}

    @property
    def out_at(self) -> int:
        return 2 * self.tile[0] * self._source_layout[1][0]

    @property
    def stage_bytes(self) -> int:
        return self.out_at + 2 * self.tile[0] * self._out_layout[1][0]

    @property
    def shared_bytes(self) -> int:
        _, h, w = self.axes
        return max(self.stages * self.stage_bytes, 32 * round_up(h.taps * w.taps, 2) * (self.tile[1] + self.vector))

    @property
    def registers(self) -> int:
        return round_up(self.vector * (4 * self.pairs * self.shape.axes[1].taps + 2 * self.window + 6) + 48, 8)

    def headers(self) -> dict[str, str]:
        values = self.values_of("vector", "rows", "stages", "pairs", "window", "steps", "out_at", "stage_bytes")
        values |= {"source_columns": self.source_extents[4], "out_columns": self._out_extents[4]}
        return self.headers_with(values, (self._source_layout[1], self._out_layout[1]))

    def tile_work(self) -> TileWork:
        """That of one step."""
        warps, h = self.threads // 32, self.axes[1]
        products = h.taps * self.pairs * self.vector
        loads = 4 * min(h.stride, h.reach + 1) * ceil(self._band_columns / 8)
        instructions = self.rows * (products + (loads + 4) * (3 + self.vector / 2)) + 2 * self.vector * self.window + 80
        shared = warps * self.rows * (loads * self._source_layout[0] + 4 * self._out_layout[0]) + self.stage_bytes / 128
        mma_clocks = warps * self.rows * products * self.costs.strip_mma_clocks
        waits = self.costs.latency_clocks / (self.stages - 1)
        return TileWork(warps * instructions, shared, mma_clocks, 2 * prod(self.source_extents), waits)

    def estimate_clocks(self) -> float:
        """The pipeline overlaps a block's own loads with its products, which the other methods leave to occupancy."""
        work, costs, hardware = self.tile_work(), self.costs, self.hardware
        blocks, steps = ceil(self.grid / hardware.sm_count), ceil(self.tiles * self.steps / self.splits)
        steps += ceil((self.window - 1) / self.rows) // 3 * (self.tiles % self.splits > 0)  # which fill the window
        moved = work.source_bytes + 2 * prod(self._out_extents)
        issuing = work.instructions * costs.issue_clocks + sum(map(self._copy_clocks, self.boxes.values()))
        busy = overlapped(issuing, work.wavefronts * costs.shared_clocks, work.mma_clocks) * costs.slide_slowdown
        memory = self.problem.bytes / (costs.memory_factor * hardware.memory_rate)
        memory += blocks * steps * self._segments(moved) * costs.segment_clocks
        each = overlapped(blocks * busy, blocks * moved / costs.fetch_rate, work.wait_clocks)
        filling = costs.latency_clocks + (self.stages - 1) * moved / costs.fetch_rate
        return self.with_overheads(overlapped(steps * each, memory) + filling + busy, work)

    def with_overheads(self, clocks: float, work: TileWork) -> float:
        return clocks + 4 * self.splits * self.shape.channels * self.problem.taps / self.costs.reducer_rate
