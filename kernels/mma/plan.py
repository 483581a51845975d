"""The methods of mma.cu, for fprop and dgrad, and of wgrad.cu: their tilings, arguments and cost."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil
from pathlib import Path
from typing import Annotated, Self

from convprof.kernel import DYNAMIC_FIELDS, ELEMENTS, Operands, Problem, maximum, minimum, types_header

from ..shared.gemm import Gemm, GemmShape, fed_type
from ..shared.hardware import Hardware
from ..shared.packing import GemmPlan
from ..shared.planning import Arguments, DeviceFunction, OccupancyPlan, Outputs, even_share, overlapped
from ..shared.split_k import Parts, WgradReducer
from ..shared.structs import I64, FastDivisor, Pointer, Struct, constants

_FEWEST_STEPS_TO_SPLIT = 4


@lru_cache(maxsize=256)
def gemm_of(problem: Problem, fold: int) -> Gemm:
    return Gemm(problem, fed_type(problem.dtype), fold)


# Each is the fields of a plan from `tile_m` to `stages`.
_TILINGS = [
    (128, 128, 2, 2, 128, 3),
    (256, 128, 4, 2, 128, 3),
    (128, 256, 2, 4, 128, 3),
    (256, 64, 4, 1, 64, 4),
    (64, 256, 1, 4, 64, 4),
    (128, 64, 2, 2, 128, 3),
    (128, 64, 4, 1, 64, 4),
    (64, 128, 2, 2, 128, 3),
    (64, 64, 2, 2, 128, 3),
    (128, 32, 4, 1, 128, 3),
    (32, 128, 1, 4, 128, 3),
    (128, 16, 4, 1, 128, 3),
    (32, 32, 2, 2, 128, 6),
]


@dataclass(frozen=True)
class _MmaPlan(GemmPlan, OccupancyPlan):
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    step_bytes: int
    stages: int
    fold: int = 0
    shapes: str = "compiled"  # or "runtime"

    dynamic_fields = DYNAMIC_FIELDS

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        plain = gemm_of(problem, 0)
        is_narrow = plain.source.channels * ELEMENTS[plain.dtype].bytes < 16 and plain.window[2].taps > 1
        for gemm in (gemm_of(problem, fold) for fold in range(1 + is_narrow)):
            if not (gemm.unmet_limit() or gemm.has_oversized_copy):
                plans = (cls(problem, hardware, *tiling, gemm.fold) for tiling in _TILINGS)
                plans = plans if hardware.capability >= 80 else (plan._without_async_copies() for plan in plans)
                yield from (plan for plan in plans if plan._is_sensible())

    @classmethod
    def pinnable(cls, problem: Problem, hardware: Hardware, ranked: Sequence[Self]) -> list[Self]:
        return [replace(plan, shapes="runtime") for plan in ranked]

    def _without_async_copies(self) -> Self:
        """Copies pass through registers. A third stage gains nothing, and large tiles need short steps."""
        is_large = self.tile_m * self.tile_n > 64 * self.threads
        return replace(self, stages=2, step_bytes=64 if is_large else self.step_bytes)

    def _is_sensible(self) -> bool:
        gemm = self.gemm
        sides = (gemm.columns, gemm.taps * gemm.source.width) if self.is_wgrad else (gemm.rows, gemm.columns)
        is_filled = self.tile_m < 2 * max(sides[0], 32) and self.tile_n < 2 * max(sides[1], 32)
        return is_filled and self.shared_bytes <= self.hardware.shared_bytes and self.grid < 2**31

    @property
    def gemm(self) -> Gemm:
        return gemm_of(self.problem, self.fold)

    @property
    def is_wgrad(self) -> bool:
        return self.problem.op == "wgrad"

    @property
    def compiles_shapes(self) -> bool:
        return self.shapes == "compiled"

    @property
    def depth(self) -> int:
        """The elements along K in one step of the mainloop."""
        return self.step_bytes // ELEMENTS[self.gemm.dtype].bytes

    @property
    def padding_bytes(self) -> int:
        """The padding of each pixel in wgrad's stages, which avoids bank conflicts."""
        return 32 if self.gemm.dtype == "tf32" else 16

    @property
    def stage_bytes(self) -> int:
        padding = self.is_wgrad * 2 * self.depth * self.padding_bytes
        return (self.tile_m + self.tile_n) * self.step_bytes + padding

    @property
    def shared_bytes(self) -> int:
        slot_columns = 128 // ELEMENTS[self.problem.out_dtype].bytes
        staging = 128 * self.tile_m * self.warps_n + 16 * slot_columns * self.warps_m * self.warps_n
        return max(self.stages * self.stage_bytes, 0 if self.is_wgrad else staging)

    @property
    def registers(self) -> int:
        accumulators = self.tile_m * self.tile_n // self.threads
        return (
            255
            if accumulators > 64
            else 168
            if accumulators > 32 or not self.compiles_shapes or self.problem.dynamic
            else 128
        )

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    @abstractmethod
    def steps(self) -> float:
        """The mean number of steps in a block's mainloop."""

    @property
    @abstractmethod
    def shape(self) -> Struct: ...

    def headers(self) -> dict[str, str]:
        values = self.values_of("tile_m", "tile_n", "warps_m", "warps_n", "step_bytes", "stages")
        values |= self.values_of("stage_bytes", "padding_bytes", "blocks_per_sm", "shared_bytes")
        macros = {
            "COMPILED_SHAPES": int(self.compiles_shapes),
            "SHAPE": self.shape.constant() if self.compiles_shapes else "given",
            "Fed": self.gemm.dtype,
        }
        return {"constants.cuh": constants(values, macros), **types_header(self.problem)}

    def estimate_clocks(self) -> float:
        sms, costs = self.hardware.sm_count, self.hardware.costs.mma
        outputs, slices = self.tile_m * self.tile_n, self.step_bytes // 32
        multiply = outputs / 128 * slices * costs.mma_clocks
        warp_bytes = (self.tile_m // self.warps_m + self.tile_n // self.warps_n) * self.step_bytes
        shared = (self.warps_m * self.warps_n * warp_bytes + self.stage_bytes) / self.hardware.shared_rate
        step = overlapped(multiply, shared, self.stage_bytes / costs.fetch_rate)
        store = outputs * (4 if self.is_wgrad else ELEMENTS[self.problem.out_dtype].bytes) / costs.store_rate
        # A last wave that is not full keeps its SMs almost as long as a full one.
        blocks = ceil(self.grid / sms / self.blocks_per_sm) * self.blocks_per_sm / 2 + ceil(self.grid / sms) / 2
        alone = costs.block_clocks + self.steps * max(step, costs.latency_clocks / (self.stages - 1)) + store
        busy = overlapped(blocks * (self.steps * step + store), ceil(blocks / self.blocks_per_sm) * alone)
        copies = 2 * self.gemm.source.copy_bytes + self.is_wgrad * 4 * self.grid * outputs
        return overlapped(busy, self.problem.bytes / self.hardware.memory_rate) + copies / self.hardware.memory_rate


@dataclass(frozen=True, slots=True)
class Shape(Struct):
    gemm: GemmShape
    tiles_across: FastDivisor
    groups: FastDivisor
    phases: FastDivisor


@dataclass(frozen=True, slots=True)
class Pointers(Struct):
    source: Annotated[int, Pointer("const Fed", "a")]
    filters: Annotated[int, Pointer("const Fed", "b")]
    source_offset: Annotated[int, Pointer("const i64", "a_offset")]
    outputs: Outputs


class ForwardPlan(_MmaPlan):
    ops = ("fprop", "dgrad")
    source = Path(__file__).with_name("mma.cu")
    function = "mma_gather"
    structs = (Shape, Pointers)

    @cached_property
    def shape(self) -> Shape:
        gemm = self.gemm
        return Shape(gemm.shape, ceil(gemm.columns / self.tile_n), self.problem.groups, gemm.phases)

    @property
    def grid(self) -> int:
        return ceil(self.gemm.rows / self.tile_m) * self.gemm.phases * self.problem.groups * self.shape.tiles_across

    @property
    def steps(self) -> float:
        return ceil(max(1, self.gemm.used_taps / self.gemm.phases) * self.gemm.source.width / self.depth)

    def arguments(self, operands: Operands) -> Arguments:
        return [self.shape, Pointers.pointing_to(operands)]


@dataclass(frozen=True, slots=True)
class WgradShape(Struct):
    dy_pixel_stride: I64
    gemm: GemmShape
    parts: Parts
    split: FastDivisor
    dy_width: int


@dataclass(frozen=True, slots=True)
class WgradPointers(Struct):
    x: Annotated[int, Pointer("const Fed", "a")]
    dy: Annotated[int, Pointer("const Fed", "b")]
    x_offset: Annotated[int, Pointer("const i64", "a_offset")]
    dy_offset: Annotated[int, Pointer("const i64", "b_offset")]
    workspace: Annotated[int, Pointer("Sum", "workspace")]
    dw: Annotated[int, Pointer("Out", "out")]


class WgradPlan(_MmaPlan):
    ops = ("wgrad",)
    source = Path(__file__).with_name("wgrad.cu")
    function = "mma_wgrad"
    structs = (WgradShape, WgradPointers)

    @cached_property
    def parts(self) -> Parts:
        gemm, width = self.gemm, self.gemm.source.width
        down, across = ceil(gemm.columns / self.tile_m), ceil(gemm.taps * width / self.tile_n)
        tiles, steps = self.problem.groups * down * across, maximum(1, ceil(gemm.rows / self.depth))
        wanted = minimum(self.hardware.sm_count * self.blocks_per_sm // tiles, steps // _FEWEST_STEPS_TO_SPLIT)
        split = even_share(steps, wanted)
        return Parts.of(gemm, (self.tile_m, self.tile_n), (down, across), steps, tiles * split, width)

    @cached_property
    def shape(self) -> WgradShape:
        dy = self.gemm.gradient
        return WgradShape(dy.strides[-1], self.gemm.shape, self.parts, self.parts.blocks // self.parts.tiles, dy.width)

    @property
    def grid(self) -> int:
        return self.parts.blocks

    @property
    def steps(self) -> float:
        return self.parts.steps * self.parts.tiles / self.parts.blocks

    @property
    def after(self) -> Sequence[DeviceFunction]:
        """Without split-K, the kernel stores dw itself, but only if the shape is compiled in."""
        is_split = self.parts.most > 1 or not self.compiles_shapes
        return [WgradReducer.of_tiles(self.problem, self.hardware, self.parts)] * is_split

    def arguments(self, operands: Operands) -> Arguments:
        return [self.shape, WgradPointers.pointing_to(operands)]
