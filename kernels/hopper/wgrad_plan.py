"""What a config of wgrad.cu means for a problem."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from pathlib import Path

from convprof.kernel import Binary, Launch, Operands, launcher
from convprof.kernel.gemm import Axis, Parts, Passes, initializer, round_up

from . import tensor_maps, wgmma
from .ring import MOST_STAGES, SWIZZLE_BYTES, Ring

_LARGEST_PIXEL_BYTES_IN_DEEP_STEPS = 256


@dataclass(frozen=True, slots=True)
class WgradTiling:
    """Part of a config. wgrad.cu explains the terms. With `split` 0, the steps are dealt out to all SMs."""

    tile_m: int
    tile_n: int
    consumers: int
    across: bool = False
    split: int = 0

    @property
    def sums_per_thread(self) -> int:
        return self.tile_m * self.tile_n // (128 * self.consumers)


@dataclass(frozen=True)
class WgradPlan(Ring):
    tiling: WgradTiling

    source = Path(__file__).with_name("wgrad.cu")

    @property
    def box_columns(self) -> int:
        return self.inner_taps * self.feed.row_bytes // 2

    @property
    def all_boxes(self) -> int:
        return self.product.taps // self.inner_taps * self.chunks

    @property
    def boxes(self) -> int:
        return self.tiling.tile_n // self.box_columns

    @property
    def piece_columns(self) -> int:
        """Of one wgmma."""
        tiling = self.tiling
        return self.box_columns if self.feed.reuse else tiling.tile_n // (tiling.consumers if tiling.across else 1)

    @property
    def depth(self) -> int:
        pixel_bytes = 2 * self.tiling.tile_m + self.boxes * self.feed.row_bytes
        return 128 if pixel_bytes <= _LARGEST_PIXEL_BYTES_IN_DEEP_STEPS else 64

    @property
    def box_rows(self) -> int:
        return self.depth + self.halo

    @property
    def x_bytes(self) -> int:
        return round_up(self.box_rows * self.feed.row_bytes, SWIZZLE_BYTES)

    @property
    def stage_bytes(self) -> int:
        return 2 * self.tiling.tile_m * self.depth + self.boxes * self.x_bytes

    @property
    def stages(self) -> int:
        return min(MOST_STAGES, self.room // self.stage_bytes)

    @property
    def barriers_at(self) -> int:
        return self.stages * self.stage_bytes

    @cached_property
    def parts(self) -> Parts:
        tiling, steps = self.tiling, ceil(self.product.rows / self.depth)
        down, across = ceil(self.product.columns / tiling.tile_m), ceil(self.all_boxes / self.boxes)
        tiles = self.problem.groups * down * across
        blocks = min(tiles * tiling.split or self.target.sm_count, tiles * steps)
        return Parts(
            tiling.tile_m, tiling.tile_n, down, across, steps, blocks, self.feed.row_bytes // 2, self.inner_taps
        )

    @cached_property
    def passes(self) -> Passes:
        return Passes(self.product, self.target, parts=self.parts)

    def headers(self) -> dict[str, str]:
        tiling = self.tiling
        own = ("boxes", "depth", "box_rows", "x_bytes", "stage_bytes", "stages")
        values = {name.upper(): getattr(self, name) for name in own} | {
            "TILE_M": tiling.tile_m,
            "ACROSS": tiling.across,
        }
        values |= {"DY_WIDTH": self.product.gradient.width, "DOWN_FIRST": self.problem.c > self.problem.k}
        macros: dict[str, object] = {"PARTS": initializer(self.parts.fields(self.product))}
        return {
            "constants.cuh": self.header(tiling.consumers, tiling.sums_per_thread, values, macros),
            "wgmma.cuh": wgmma.header(self.problem.dtype, self.piece_columns, (True, True)),
        }

    @property
    def gradient_axes(self) -> list[Axis]:
        return [Axis(axis.out_size, axis.rows) for axis in self.product.axes[-self.problem.rank :]]

    def launcher(self, binary: Binary, operands: Operands) -> Launch:
        if self.product.is_pointwise:
            x = tensor_maps.pixel_rows(operands.a, False, self.box_rows, self.feed.row_bytes)
        else:
            x = tensor_maps.im2col(operands.a, self.product.axes, False, self.box_rows, self.feed.row_bytes)
        if self.feed.reuse:
            dy = tensor_maps.im2col(operands.b, self.gradient_axes, False, self.depth)
        else:
            dy = tensor_maps.pixel_rows(operands.b, False, self.depth)
        arguments = [x, dy, operands.pointers("workspace", "out")]
        threads, early = (self.tiling.consumers + 1) * 128, self.target.starts_early
        return launcher(binary, self.function, self.parts.blocks, threads, arguments, self.shared_bytes, early)
