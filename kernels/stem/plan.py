"""What a config means for a problem: the tiles, the patch and the layout of shared memory."""

from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate
from math import ceil, prod
from pathlib import Path

from convprof.kernel import ELEMENTS, Problem, Target
from convprof.kernel.gemm import (
    Passes,
    Product,
    blocks_per_sm,
    constants,
    fed_type,
    initializer,
    round_up,
    stride_fields,
)

_REGISTERS_BESIDE_SUMS = 40
_MEMORY_RATE = 2000  # bytes a clock
_BALANCED = 0.95  # of the time, when blocks claim their tiles


@dataclass(frozen=True, slots=True)
class Tiling:
    """A config. A warp computes `bands` × 16 pixels for `tile_n` filters at a time."""

    tile_w: int
    tile_n: int
    warps: int
    bands: int
    prefetch: bool = False
    wgmma: bool = False
    dynamic: bool = False

    @property
    def tile_h(self) -> int:
        return self.warps * self.bands * 16 // self.tile_w


@dataclass(frozen=True)
class Plan:
    problem: Problem
    tiling: Tiling
    target: Target

    source = Path(__file__).with_name("stem.cu")

    @cached_property
    def product(self) -> Product:
        problem, dtype = self.problem, fed_type(self.problem.dtype)
        multiple = self._padded_to_bytes // ELEMENTS[dtype].bytes
        return Product(problem, dtype, problem.rank, multiple, width_bytes=32, tile_width=self.tiling.tile_w)

    @property
    def _padded_to_bytes(self) -> int:
        return 4

    @property
    def pixel_bytes(self) -> int:
        return self.product.source.pitch * ELEMENTS[self.product.dtype].bytes

    @property
    def passes(self) -> Passes:
        return Passes(self.product, self.target, makes_copies=False)

    @property
    def slices(self) -> int:
        return self.product.source.width * ELEMENTS[self.product.dtype].bytes // 32

    @property
    def patch(self) -> tuple[int, int, int]:
        d, h, w = self.product.window
        return (
            d.taps,
            (self.tiling.tile_h - 1) * h.stride + h.reach + 1,
            (self.tiling.tile_w - 1) * w.stride + w.reach + 1,
        )

    @property
    def _tiles_by_axis(self) -> dict[str, int]:
        _, h, w = self.product.window
        return {"tiles_h": ceil(h.rows / self.tiling.tile_h), "tiles_w": ceil(w.rows / self.tiling.tile_w)}

    @property
    def tiles(self) -> int:
        return self.problem.n * self.product.window[0].rows * prod(self._tiles_by_axis.values())

    @property
    def tiles_n(self) -> int:
        return ceil(self.problem.k / self.tiling.tile_n)

    @cached_property
    def _layout(self) -> dict[str, int]:
        """Where each part of shared memory starts, after the filters."""
        tiling, slot_columns = self.tiling, 128 // ELEMENTS[self.problem.out_dtype].bytes
        sizes = (
            self.tiles_n * tiling.tile_n * (self.slices * 32 + 16),
            self.slices * 32,
            prod(self.patch) * self.pixel_bytes,
            tiling.warps * (128 * 16 * tiling.bands + 16 * slot_columns),
        )
        starts = accumulate(round_up(size, 128) for size in sizes)
        return dict(zip(("reaches_at", "patch_at", "staging_at", "post_at"), starts, strict=True))

    @property
    def shared_bytes(self) -> int:
        return self._layout["post_at"] + 4

    @property
    def prefetched(self) -> int:
        """Registers of a thread."""
        return self.tiling.prefetch * ceil(prod(self.patch) / (32 * self.tiling.warps)) * self.problem.c

    @property
    def registers(self) -> int:
        tiling, others = self.tiling, _REGISTERS_BESIDE_SUMS * (1 + self.problem.uses("residual"))
        return max(96, tiling.bands * tiling.tile_n // 2 + others + 2 * self.prefetched)

    @property
    def blocks_per_sm(self) -> int:
        return blocks_per_sm(self.target, 32 * self.tiling.warps, self.registers, self.shared_bytes)

    @property
    def sets(self) -> int:
        """Of blocks, each of which goes through all tiles."""
        return 1

    @property
    def grid(self) -> int:
        return self.sets * min(self.tiles, max(1, self.target.sm_count * self.blocks_per_sm // self.sets))

    def estimate_clocks(self) -> float:
        """Claiming tiles pays only where memory is the limit."""
        busy = self._busy_clocks()
        if not self.tiling.dynamic:
            return busy
        return busy * (_BALANCED if self.problem.bytes / _MEMORY_RATE > busy else 1 / _BALANCED)

    def _busy_clocks(self) -> float:
        tiling, problem = self.tiling, self.problem
        multiply = max(1.5 * tiling.bands * tiling.tile_n / 8, 4 * tiling.bands + tiling.tile_n / 4 + 2) * self.slices
        short_runs = 1 if problem.channels_last else max(1, 64 / tiling.tile_w)
        store = tiling.bands * max(tiling.tile_n, 64) / 2 * short_runs
        tile = tiling.warps * self.tiles_n * (multiply + store) + prod(self.patch) * problem.c / 8
        wait = 1500 if tiling.prefetch else 3500
        odd_tiles = 1.05 if tiling.tile_w == 8 else 1
        return ceil(self.tiles / self.target.sm_count) * (tile + wait / self.blocks_per_sm) * odd_tiles

    def header(self) -> str:
        product = self.product
        values = asdict(self.tiling) | self._tiles_by_axis | self._layout
        values |= {"channels": self.problem.c, "words": self.pixel_bytes // 4}
        values["x_is_dense"] = not self.problem.view_of("x").stated()
        values |= {name: getattr(self, name) for name in ("slices", "tiles", "tiles_n", "blocks_per_sm", "grid")}
        values |= dict(zip(("patch_d", "patch_h", "patch_w"), self.patch, strict=True))
        shape = [stride_fields(self.problem.strides("x")), product.fields(), [axis.fields() for axis in product.window]]
        return constants(values, {"Fed": product.dtype, "SHAPE": initializer(shape)})
