"""The method of stem.cu, on mma.sync: its tiles, the patch, the layout of shared memory, and their cost."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import ceil, prod
from pathlib import Path
from typing import Annotated, Self

from convprof.kernel import ELEMENTS, Config, Operands, Problem, minimum, types_header

from ..shared.gemm import Axis, Gemm, GemmShape, fed_type, round_up
from ..shared.hardware import Hardware
from ..shared.packing import GemmPlan
from ..shared.planning import Arguments, DeviceFunction, OccupancyPlan, Outputs, even_share
from ..shared.structs import Divisor, Pointer, Strides, Struct, constants
from ..shared.tile_scheduler import ClearCounters, can_schedule

# Each is the warps of a block, the bands of a warp, and the most filters at a time.
_WARP_LAYOUTS = [(4, 4, 64), (8, 2, 64), (4, 2, 64), (4, 2, 128), (4, 1, 64)]
_MOST_PREFETCHED = 48
_REGISTERS_BESIDE_ACCUMULATORS = 40


@dataclass(frozen=True, slots=True)
class Shape(Struct):
    x: Strides
    gemm: GemmShape
    window: Annotated[Sequence[Axis], 3]


@dataclass(frozen=True, slots=True)
class Pointers(Struct):
    x: Annotated[int, Pointer("const In", "a")]
    filters: Annotated[int, Pointer("const Fed", "b")]
    x_offset: Annotated[int, Pointer("const i64", "a_offset")]
    outputs: Outputs
    counters: Annotated[int, Pointer("u32", "workspace")]


@dataclass(frozen=True)
class StemPlan(GemmPlan, OccupancyPlan):
    """A warp computes `bands` × 16 pixels for `tile_n` filters at a time."""

    tile_w: int
    tile_n: int
    warps: int
    bands: int
    prefetch: bool = False
    wgmma: bool = False
    dynamic: bool = False

    source = Path(__file__).with_name("stem.cu")
    function = "stem_fprop"
    structs = (Shape, Pointers)
    dynamic_fields = ("n", "size", "pad")

    @classmethod
    def serves(cls, problem: Problem, config: Config) -> bool:
        return not config.get("wgmma")

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterable[Self]:
        plans = dict.fromkeys(
            cls(problem, hardware, tile_w, round_up(even_share(problem.k, most), 16), warps, bands, prefetch)
            for warps, bands, most in _WARP_LAYOUTS
            for prefetch in (True, False)
            for tile_w in (8, 16, 32, 64, 128, 256)
            if tile_w <= warps * bands * 16
        )
        return filter(cls.fits, plans)

    def fits(self) -> bool:
        has_room = self.shared_bytes <= self.hardware.shared_bytes and self.prefetched <= _MOST_PREFETCHED
        return has_room and not self.gemm.unmet_limit()

    def takes_range(self) -> bool:
        return self.fits()

    @property
    def variants(self) -> Sequence[Self]:
        return [replace(self, dynamic=True)] * can_schedule(self.tiles * self.sets, self.grid)

    @property
    def before(self) -> Sequence[DeviceFunction]:
        """There is no packing, since the kernel reads any input in place."""
        return [ClearCounters(self.sets)] * self.dynamic

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def tile_h(self) -> int:
        return self.warps * self.bands * 16 // self.tile_w

    @cached_property
    def gemm(self) -> Gemm:
        problem, dtype = self.problem, fed_type(self.problem.dtype)
        multiple = self._padded_to_bytes // ELEMENTS[dtype].bytes
        return Gemm(problem, dtype, problem.rank, multiple, width_bytes=32, tile_width=self.tile_w)

    @property
    def _padded_to_bytes(self) -> int:
        return 4

    @property
    def pixel_bytes(self) -> int:
        return self.gemm.source.pitch * ELEMENTS[self.gemm.dtype].bytes

    @property
    def slices(self) -> int:
        return self.gemm.source.width * ELEMENTS[self.gemm.dtype].bytes // 32

    @property
    def patch(self) -> tuple[int, int, int]:
        d, h, w = self.gemm.window
        return d.taps, (self.tile_h - 1) * h.stride + h.reach + 1, (self.tile_w - 1) * w.stride + w.reach + 1

    @property
    def _tiles_by_axis(self) -> dict[str, int]:
        _, h, w = self.gemm.window
        return {"tiles_h": ceil(h.rows / self.tile_h), "tiles_w": ceil(w.rows / self.tile_w)}

    @property
    def tiles(self) -> int:
        return self.problem.n * self.gemm.window[0].rows * prod(self._tiles_by_axis.values())

    @property
    def tiles_n(self) -> int:
        return ceil(self.problem.k / self.tile_n)

    @cached_property
    def _layout(self) -> dict[str, int]:
        """Where each part of shared memory starts, after the filters."""
        slot_columns = 128 // ELEMENTS[self.problem.out_dtype].bytes
        sizes = (
            self.tiles_n * self.tile_n * (self.slices * 32 + 16),
            self.slices * 32,
            prod(self.patch) * self.pixel_bytes,
            self.warps * (128 * 16 * self.bands + 16 * slot_columns),
        )
        starts = accumulate(round_up(size, 128) for size in sizes)
        return dict(zip(("tap_offsets_at", "patch_at", "staging_at", "next_tile_at"), starts, strict=True))

    @property
    def shared_bytes(self) -> int:
        return self._layout["next_tile_at"] + 4

    @property
    def prefetched(self) -> int:
        """The registers of a thread that hold the next patch."""
        return self.prefetch * ceil(prod(self.patch) / self.threads) * self.problem.c

    @property
    def registers(self) -> int:
        others = _REGISTERS_BESIDE_ACCUMULATORS * (1 + self.problem.uses("residual"))
        return max(96, self.bands * self.tile_n // 2 + others + 2 * self.prefetched)

    @property
    def sets(self) -> int:
        """The number of sets of blocks, each of which goes through all tiles."""
        return 1

    @property
    def grid(self) -> int:
        return self.sets * minimum(self.tiles, max(1, self.hardware.sm_count * self.blocks_per_sm // self.sets))

    def estimate_clocks(self) -> float:
        """The tile scheduler pays only where memory is the limit."""
        busy, costs = self._busy_clocks(), self.hardware.costs.stem
        if not self.dynamic:
            return busy
        memory = self.problem.bytes / (self.hardware.memory_rate * costs.memory_factor)
        return busy * (costs.scheduler_gain if memory > busy else 1 / costs.scheduler_gain)

    def _busy_clocks(self) -> float:
        problem, costs = self.problem, self.hardware.costs.stem
        multiply = (
            max(costs.mma_clocks * self.bands * self.tile_n / 8, 4 * self.bands + self.tile_n / 4 + 2) * self.slices
        )
        short_runs = 1 if problem.channels_last else max(1, 64 / self.tile_w)
        store = self.bands * max(self.tile_n, 64) / 2 * short_runs
        tile = self.warps * self.tiles_n * (multiply + store) + prod(self.patch) * problem.c / 8
        wait = costs.prefetched_wait_clocks if self.prefetch else costs.wait_clocks
        odd_tiles = costs.narrow_tile_slowdown if self.tile_w == 8 else 1
        return ceil(self.tiles / self.hardware.sm_count) * (tile + wait / self.blocks_per_sm) * odd_tiles

    @property
    def _own_values(self) -> dict[str, int]:
        """The constants that only this method has."""
        return {}

    def headers(self) -> dict[str, str]:
        gemm = self.gemm
        values = self.config | self._layout | self._own_values
        values |= {"channels": self.problem.c, "words": self.pixel_bytes // 4}
        values["x_is_dense"] = not self.problem.view_of("x").stated()
        values |= self.values_of("slices", "tiles", "tiles_n", "blocks_per_sm", "grid", "shared_bytes")
        values |= dict(zip(("patch_d", "patch_h", "patch_w"), self.patch, strict=True))
        shape = Shape(Strides.of(self.problem.strides("x")), gemm.shape, gemm.window)
        macros = {"Fed": gemm.dtype, "SHAPE": shape.constant()}
        for name, count in self._tiles_by_axis.items():
            macros[f"{name.upper()}_DIVISOR"] = Divisor.of(count).constant()
        return {"constants.cuh": constants(values, macros), **types_header(self.problem)}

    def arguments(self, operands: Operands) -> Arguments:
        return [Pointers.pointing_to(operands)]
