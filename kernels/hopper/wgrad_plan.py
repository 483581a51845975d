"""The method of wgrad.cu: its tilings, how blocks divide the pixels, and their cost."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from pathlib import Path
from typing import Annotated, Self

from convprof.kernel import DYNAMIC_FIELDS, Operands, Problem, is_fixed, maximum, minimum, typical

from ..shared import wgmma
from ..shared.gemm import Axis, round_up
from ..shared.hardware import Hardware
from ..shared.planning import Arguments, DeviceFunction, even_share
from ..shared.split_k import Parts, WgradReducer
from ..shared.structs import Pointer, Struct
from . import tensor_maps
from .gather import Gather
from .load_modes import load_modes
from .pipeline import MOST_STAGES, SWIZZLE_BYTES, PipelinePlan, overlapped

# Each is the filters of a tile, the number of consumers, and whether those divide the columns instead of the filters.
_CONSUMER_LAYOUTS = [(64, 1, False), (64, 2, True), (64, 3, True), (128, 2, False), (192, 3, False), (256, 2, False)]
_COLUMNS = (64, 128, 192, 256, 384)  # of a consumer, at most
_MOST_ACCUMULATORS = {1: 128, 2: 192, 3: 96}
_FEWEST_STEPS_TO_SPLIT = 4
_LARGEST_PIXEL_BYTES_IN_DEEP_STEPS = 256


@dataclass(frozen=True, slots=True)
class Pointers(Struct):
    x: Annotated[int, Pointer("const In", "a")]
    dy: Annotated[int, Pointer("const In", "b")]
    x_offset: Annotated[int, Pointer("const i64", "a_offset")]
    dy_offset: Annotated[int, Pointer("const i64", "b_offset")]
    workspace: Annotated[int, Pointer("Sum", "workspace")]
    dw: Annotated[int, Pointer("Out", "out")]


@dataclass(frozen=True)
class SplitPlan(PipelinePlan):
    """A wgrad whose blocks divide the pixels. With `split` 0, all SMs share the steps (stream-K)."""

    split: int = 0
    paired: bool = False  # see shares.cuh

    ops = ("wgrad",)

    @property
    @abstractmethod
    def parts(self) -> Parts: ...

    @property
    @abstractmethod
    def stage_bytes(self) -> int: ...

    @abstractmethod
    def _step_clocks(self, blocks: int) -> float: ...

    def _divided(self) -> Iterator[Self]:
        tiles, steps, sms = self.parts.tiles, self.parts.steps, self.hardware.sm_count
        split = max(1, min(sms // tiles, steps // _FEWEST_STEPS_TO_SPLIT))
        yield replace(self, split=split)
        if tiles * split / ceil(tiles * split / sms) < 0.95 * sms and tiles * steps >= _FEWEST_STEPS_TO_SPLIT * sms:
            yield self
        if split > 1 and 2 * self.tile_m * self.tile_n <= self.barriers_at:
            yield replace(self, split=split // 2, paired=True)

    def _blocks(self, tiles: tuple[int, int], steps: int) -> int:
        """For so many tiles down and across each group's result."""
        count = self.problem.groups * prod(tiles)
        if not self.split:
            return minimum(self.hardware.sm_count, count * steps)
        # More channels make more tiles, which need a smaller split, and would need too large a workspace with this one.
        split = self.split if is_fixed(count) else minimum(self.split, maximum(1, self.hardware.sm_count // count))
        return count * minimum(split, steps)

    @property
    def after(self) -> Sequence[DeviceFunction]:
        return [WgradReducer.of_tiles(self.problem, self.hardware, self.parts)] if self.parts.most > 1 else []

    @property
    def grid(self) -> int:
        return self.parts.blocks * self.cluster

    @property
    def cluster(self) -> int:
        return 2 if self.paired else 1

    @property
    def stages(self) -> int:
        return min(MOST_STAGES, self.buffer_bytes // self.stage_bytes)

    @property
    def barriers_at(self) -> int:
        return self.stages * self.stage_bytes

    def headers_with(self, values: dict[str, int], macros: dict[str, object], wgmma: str) -> dict[str, str]:
        values = values | self.values_of("depth", "box_rows", "x_bytes", "stage_bytes", "stages", "tile_m", "paired")
        values["down_first"] = typical(self.problem.c) > typical(self.problem.k)
        return super().headers_with(values, macros | {"PARTS": self.parts.constant()}, wgmma)

    def estimate_clocks(self) -> float:
        parts, problem = self.parts, self.problem
        tiles, blocks = parts.tiles, min(self.grid, self.hardware.sm_count)
        shares, tile_bytes = parts.blocks + (0 if self.split else tiles), 4 * self.tile_m * self.tile_n
        loop = ceil(tiles * parts.steps / self.grid) * self._step_clocks(blocks)
        store = shares / self.grid * tile_bytes / self.costs.wgrad_store_rate
        exchange = self.paired * (self.costs.cluster_split_clocks + tile_bytes / self.costs.exchange_rate)
        busy = ceil(self.grid / blocks) * (loop + exchange + store)
        memory = self.memory_clocks
        if not self.split and problem.bytes > self.hardware.l2_bytes:
            # Blocks are then at different pixels, and find less of each other's reads in L2.
            missed_share = self.costs.wgrad_missed_share * (1 - self.hardware.l2_bytes / problem.bytes)
            memory = max(memory, missed_share * tiles * parts.steps * self.stage_bytes / self.hardware.memory_rate)
        adding = self.costs.reducer_clocks + shares * tile_bytes / self.costs.reducer_rate if parts.most > 1 else 0
        return (self.copy_clocks + overlapped(busy, memory) + adding) * self.mode_slowdown


@dataclass(frozen=True)
class WgradPlan(SplitPlan):
    """wgrad.cu explains the terms."""

    across: bool = False

    source = Path(__file__).with_name("wgrad.cu")
    structs = (Gather, Parts, Pointers)
    dynamic_fields = DYNAMIC_FIELDS

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        for mode in load_modes(problem):
            probe = cls(problem, hardware, mode, 64, 64, 1)
            if probe._can_load_gradient():
                tiled = dict.fromkeys(probe._tilings())
                yield from (each for plan in tiled if _is_sensible(plan) for each in plan._divided())

    def _can_load_gradient(self) -> bool:
        return (
            self.mode.gather or not self.mode.reuse or tensor_maps.fits_im2col(self.gradient_axes[-self.problem.rank :])
        )

    def takes_range(self) -> bool:
        has_registers = not self.mode.gather or self.gathered_words(self.depth) <= self.most_words
        return not self.paired and super().takes_range() and has_registers and self._can_load_gradient()

    def _tilings(self) -> Iterator[Self]:
        for tile_m, consumers, across in _CONSUMER_LAYOUTS:
            side_by_side = consumers if across else 1
            for columns in _COLUMNS:
                if (most := columns // self.box_columns * side_by_side) and self.all_boxes >= side_by_side:
                    tile_n = round_up(even_share(self.all_boxes, most), side_by_side) * self.box_columns
                    yield replace(self, tile_m=tile_m, tile_n=tile_n, consumers=consumers, across=across)

    @property
    def equivalent(self) -> Hashable:
        """How consumers divide a tile matters little."""
        return self.mode, self.tile_m, self.tile_n, self.split, self.paired

    @property
    def accumulators_per_thread(self) -> int:
        return self.tile_m * self.tile_n // (128 * self.consumers)

    @property
    def accumulator_registers(self) -> int:
        return self.accumulators_per_thread + self.promotes * self.piece_columns // 2

    @property
    def box_columns(self) -> int:
        return self.inner_taps * self.mode.row_bytes // 2

    @property
    def all_boxes(self) -> int:
        return self.gemm.taps // self.inner_taps * self.chunks

    @property
    def boxes(self) -> int:
        return self.tile_n // self.box_columns

    @property
    def piece_columns(self) -> int:
        """The columns of one wgmma instruction."""
        return self.box_columns if self.mode.reuse else self.tile_n // (self.consumers if self.across else 1)

    @cached_property
    def dy_gather(self) -> Gather:
        return Gather.of(self.problem, "y", self.gradient_axes)

    def gathered_words(self, depth: int) -> int:
        dy_words = self.tile_m // 64 * self.dy_gather.words(depth, 128, self.gemm.dtype, self.team)
        return dy_words + self.boxes * self.box_words(depth, self.team)

    @cached_property
    def depth(self) -> int:
        pixel_bytes = 2 * self.tile_m + self.boxes * self.mode.row_bytes
        if self.mode.gather:
            deepest = self.buffer_bytes // (self.fewest_stages * self.gemm.parts * pixel_bytes) - self.halo
            return next(
                (each for each in (128, 64) if each <= deepest and self.gathered_words(each) <= self.most_words), 32
            )
        return 128 if pixel_bytes <= _LARGEST_PIXEL_BYTES_IN_DEEP_STEPS else 64

    @property
    def box_rows(self) -> int:
        return self.depth + self.halo

    @property
    def x_bytes(self) -> int:
        return round_up(self.box_rows * self.mode.row_bytes, SWIZZLE_BYTES)

    @property
    def stage_bytes(self) -> int:
        return self.gemm.parts * (2 * self.tile_m * self.depth + self.boxes * self.x_bytes)

    @cached_property
    def parts(self) -> Parts:
        steps = maximum(1, ceil(self.gemm.rows / self.depth))
        tiles = ceil(self.gemm.columns / self.tile_m), ceil(self.all_boxes / self.boxes)
        tile, chunk = (self.tile_m, self.tile_n), self.mode.row_bytes // 2
        return Parts.of(self.gemm, tile, tiles, steps, self._blocks(tiles, steps), chunk, self.inner_taps)

    def headers(self) -> dict[str, str]:
        values = self.values_of("boxes", "across") | {"dy_width": self.gemm.gradient.width}
        values |= {"dy_loaded": self.dy_gather.loaded, "dy_along_row": self.dy_gather.along_row}
        macros: dict[str, object] = {"DY_GATHER": self.dy_gather.constant()}
        halves_apart = 256 // self.mode.row_bytes * self.x_bytes if self.is_crowded and self.piece_columns == 256 else 0
        instruction = wgmma.header(self.gemm.dtype, self.piece_columns, (True, True), halves_apart)
        return self.headers_with(values, macros, instruction)

    @property
    def gradient_axes(self) -> list[Axis]:
        return [Axis(axis.out_size, axis.rows) for axis in self.gemm.axes]

    def arguments(self, operands: Operands) -> Arguments:
        if self.mode.gather:
            return [tensor_maps.UNUSED, tensor_maps.UNUSED, Pointers.pointing_to(operands)]
        if self.gemm.is_pointwise:
            x = tensor_maps.pixel_rows(operands.a, False, self.box_rows, self.mode.row_bytes)
        else:
            x = tensor_maps.im2col(operands.a, self.gemm.axes, False, self.box_rows, self.mode.row_bytes)
        if self.mode.reuse:
            dy = tensor_maps.im2col(operands.b, self.gradient_axes, False, self.depth)
        else:
            dy = tensor_maps.pixel_rows(operands.b, False, self.depth)
        return [x, dy, Pointers.pointing_to(operands)]

    def _step_clocks(self, blocks: int) -> float:
        columns = self.piece_columns
        instructions = self.tile_m // 64 * self.tile_n // columns * self.depth // 16 * self.products
        multiply = instructions * self.wgmma_clocks(columns)
        shared = (instructions * (64 + columns) * 32 + self.stage_bytes) / self.hardware.shared_rate
        fetch = self.fetch_clocks(self.tile_m // 64 * self.depth, 128, blocks)
        fetch += self.fetch_clocks(self.boxes * self.box_rows, self.mode.row_bytes, blocks)
        fetch *= self.costs.paired_fetch_slowdown if self.paired else 1
        refill = self.costs.fetch_latency_clocks / (self.stages - 1)
        if self.mode.gather:
            return overlapped(max(multiply, shared), self.gather_clocks(self.gathered_words(self.depth)))
        return overlapped(
            max(multiply, shared), fetch * self.costs.wgrad_fetch_slowdown, refill, self.costs.step_clocks
        )


def _is_sensible(plan: WgradPlan) -> bool:
    fits = plan.accumulator_registers <= _MOST_ACCUMULATORS[plan.consumers] and plan.piece_columns <= 256
    if plan.mode.gather:
        in_one_or_halves = plan.piece_columns <= 192 or (plan.piece_columns == 256 and not plan.mode.reuse)
        fits &= plan.consumers <= 2 and plan.accumulator_registers <= 128 and in_one_or_halves
        fits &= plan.gathered_words(plan.depth) <= plan.most_words
    is_filled = plan.tile_m < plan.gemm.columns + 64
    return fits and is_filled and plan.stages >= plan.fewest_stages and plan.box_rows <= tensor_maps.MOST_IM2COL_ROWS
