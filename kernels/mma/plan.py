"""What a config means for a problem."""

from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from math import ceil
from pathlib import Path

from convprof.kernel import ELEMENTS, Binary, Launch, Operands, Problem, Target, launcher
from convprof.kernel.gemm import (
    Divisor,
    Fields,
    Parts,
    Passes,
    Product,
    Wide,
    blocks_per_sm,
    constants,
    fed_type,
    initializer,
    packed,
)

_FEWEST_STEPS_TO_SPLIT = 4


@dataclass(frozen=True, slots=True)
class Tiling:
    """A config."""

    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    step_bytes: int
    stages: int
    fold: int = 0
    shapes: str = "compiled"  # or "runtime"

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n


@lru_cache(maxsize=256)
def product_of(problem: Problem, fold: int) -> Product:
    return Product(problem, fed_type(problem.dtype), fold)


@dataclass(frozen=True)
class Plan:
    problem: Problem
    tiling: Tiling
    target: Target

    @property
    def product(self) -> Product:
        return product_of(self.problem, self.tiling.fold)

    @property
    def is_wgrad(self) -> bool:
        return self.problem.op == "wgrad"

    @property
    def source(self) -> Path:
        return Path(__file__).with_name("wgrad.cu" if self.is_wgrad else "mma.cu")

    @property
    def _compiles_shapes(self) -> bool:
        return self.tiling.shapes == "compiled"

    @cached_property
    def passes(self) -> Passes:
        return Passes(self.product, self.target, self._compiles_shapes, self.parts if self.is_wgrad else None)

    @property
    def depth(self) -> int:
        """Terms of the sum in a step."""
        return self.tiling.step_bytes // ELEMENTS[self.product.dtype].bytes

    @property
    def _padding_bytes(self) -> int:
        """Of each pixel in wgrad's stages, which keeps reads off each other's banks."""
        return 32 if self.product.dtype == "tf32" else 16

    @property
    def stage_bytes(self) -> int:
        padding = self.is_wgrad * 2 * self.depth * self._padding_bytes
        return (self.tiling.tile_m + self.tiling.tile_n) * self.tiling.step_bytes + padding

    @property
    def shared_bytes(self) -> int:
        tiling, slot_columns = self.tiling, 128 // ELEMENTS[self.problem.out_dtype].bytes
        staging = 128 * tiling.tile_m * tiling.warps_n + 16 * slot_columns * tiling.warps_m * tiling.warps_n
        return max(tiling.stages * self.stage_bytes, 0 if self.is_wgrad else staging)

    @property
    def blocks_per_sm(self) -> int:
        tiling = self.tiling
        sums = tiling.tile_m * tiling.tile_n // tiling.threads
        registers = 255 if sums > 64 else 168 if sums > 32 or not self._compiles_shapes else 128
        return blocks_per_sm(self.target, tiling.threads, registers, self.shared_bytes)

    @cached_property
    def parts(self) -> Parts:
        product, tiling, width = self.product, self.tiling, self.product.source.width
        down, across = ceil(product.columns / tiling.tile_m), ceil(product.taps * width / tiling.tile_n)
        tiles, steps = self.problem.groups * down * across, ceil(product.rows / self.depth)
        wanted = max(1, min(self.target.sm_count * self.blocks_per_sm // tiles, steps // _FEWEST_STEPS_TO_SPLIT))
        split = ceil(steps / ceil(steps / wanted))
        return Parts(tiling.tile_m, tiling.tile_n, down, across, steps, tiles * split, width)

    @property
    def _tiles_across(self) -> int:
        return ceil(self.product.columns / self.tiling.tile_n)

    @property
    def grid(self) -> int:
        if self.is_wgrad:
            return self.parts.blocks
        product = self.product
        return ceil(product.rows / self.tiling.tile_m) * product.phases * self.problem.groups * self._tiles_across

    @property
    def steps(self) -> float:
        """Of a block, on average."""
        if self.is_wgrad:
            return self.parts.steps * self.parts.tiles(self.problem.groups) / self.parts.blocks
        return ceil(max(1, self.product.used_taps / self.product.phases) * self.product.source.width / self.depth)

    def _shape(self) -> Fields:
        product, groups = self.product, self.problem.groups
        if not self.is_wgrad:
            return [product.fields(), [Divisor(each) for each in (self._tiles_across, groups, product.phases)]]
        dy, split = product.gradient, Divisor(self.parts.most(groups))
        return [Wide(dy.strides[-1]), product.fields(), self.parts.fields(product), split, dy.width]

    def header(self) -> str:
        values = {name: value for name, value in asdict(self.tiling).items() if name not in ("fold", "shapes")}
        values |= {"stage_bytes": self.stage_bytes, "padding_bytes": self._padding_bytes}
        values["blocks_per_sm"] = self.blocks_per_sm
        macros = {
            "COMPILED_SHAPES": int(self._compiles_shapes),
            "SHAPE": f"Shape{initializer(self._shape())}" if self._compiles_shapes else "given",
            "Fed": self.product.dtype,
        }
        return constants(values, macros)

    def launcher(self, binary: Binary, operands: Operands) -> Launch:
        if self.is_wgrad:
            pointers = operands.pointers("a", "b", "a_offset", "b_offset", "workspace", "out")
        else:
            pointers = operands.pointers("a", "b", "a_offset", "out", "bias", "residual", "out_offset")
        function, arguments = "mma_wgrad" if self.is_wgrad else "mma_gather", [packed(self._shape()), pointers]
        early = self.target.starts_early
        return launcher(binary, function, self.grid, self.tiling.threads, arguments, self.shared_bytes, early)
