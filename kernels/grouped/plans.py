"""What a config means for a problem."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd
from pathlib import Path

from convprof.kernel import ELEMENTS, Binary, Launch, Operands, launcher
from convprof.kernel.gemm import round_up

from .tiles import Tiles, blocks_met, group_sides


@dataclass(frozen=True)
class Gather(Tiles):
    """grouped.cu explains the terms."""

    source = Path(__file__).with_name("grouped.cu")

    @property
    def warps(self) -> int:
        return ceil(self.posts / 16)

    @property
    def registers(self) -> int:
        return round_up(self.strip * self.slab // 2 + self.product.axes[1].taps * self.unit[0] // 4 + 44, 8)

    @cached_property
    def unit(self) -> tuple[int, int]:
        columns = max(8, gcd(group_sides(self.problem)[1], self.slab, 32))
        return columns, blocks_met(self.problem, columns)

    @property
    def slices(self) -> int:
        d, h, w = self.product.axes
        return d.taps * h.taps * ceil(w.taps * self.unit[1] / 2)

    @property
    def slab_filter_bytes(self) -> int:
        return self.slab * self.slices * 32

    @property
    def prepared_bytes(self) -> int:
        return self.product.phases * self.slabs * self.slab_filter_bytes

    @property
    def shared_bytes(self) -> int:
        staging = self.warps * (2048 + 2048 // ELEMENTS[self.problem.out_dtype].bytes)
        return max(self.patch_bytes + self.slab_filter_bytes, staging)

    @property
    def grid(self) -> int:
        return self.tiles * self.product.phases * self.slabs

    def header(self) -> str:
        channels, each = group_sides(self.problem)
        values = {
            "runs": self.unit[0] // 8,
            "blocks": self.unit[1],
            "filters_at": self.patch_bytes,
        }
        values["is_even"] = self.slab % each == 0 and self.slab // each * channels % 8 == 0
        return self.header_with(values, {})

    def preparer(self, binary: Binary, operands: Operands) -> Launch:
        pointers = [operands.pointers("b"), operands.pointers("prepared")]
        return launcher(binary, "grouped_filters", self.prepared_bytes // 256, 128, pointers)

    def launcher(self, binary: Binary, operands: Operands) -> Launch:
        pointers = operands.pointers("a", "prepared", "a_offset", "out", "bias", "residual", "out_offset")
        how = (self.grid, 32 * self.warps, [pointers], self.shared_bytes, self.target.starts_early)
        return launcher(binary, "grouped_gather", *how)


@dataclass(frozen=True)
class Wgrad(Tiles):
    """wgrad.cu explains the terms."""

    teams: int
    stages: int
    together: int = 2  # the most blocks on an SM

    source = Path(__file__).with_name("wgrad.cu")
    _MOST_WARP_TAPS = 9

    @cached_property
    def unit(self) -> tuple[int, int]:
        return 16, 2 * ceil(blocks_met(self.problem, 16) / 2)

    @property
    def warps(self) -> int:
        return self.slab // 16 * self.unit[1] // 2 * self.teams

    @property
    def _tap_columns(self) -> int:
        return self.product.taps // self.product.axes[1].taps

    @property
    def rounds(self) -> int:
        return ceil(self._tap_columns / (self.teams * max(1, self._MOST_WARP_TAPS // self.product.axes[1].taps)))

    @property
    def warp_taps(self) -> int:
        return ceil(self._tap_columns / (self.teams * self.rounds))

    @property
    def registers(self) -> int:
        return round_up(8 * self.warp_taps * self.product.axes[1].taps + 4 * self.strip + 52, 8)

    @property
    def _gradient(self) -> tuple[int, ...]:
        return self.tile[0], self.slab, 1, *self.tile[1:]

    @property
    def stage_bytes(self) -> int:
        return self.patch_bytes + 2 * self.tile[0] * self.pitches_of(self._gradient)[0]

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + 2 * self.slab

    @cached_property
    def slices(self) -> int:
        wanted = max(1, self.target.sm_count * min(self.together, self.blocks_per_sm) // (self.slabs * self.rounds))
        return ceil(self.tiles / ceil(self.tiles / wanted))

    @property
    def grid(self) -> int:
        return self.slabs * self.rounds * self.slices

    def header(self) -> str:
        values = {name: getattr(self, name) for name in ("stages", "stage_bytes", "slices", "warp_taps")}
        values |= {"pairs": self.unit[1] // 2, "gradient_at": self.patch_bytes}
        values["in_pairs"] = self.problem.channels_last and group_sides(self.problem)[0] % 2 == 0
        return self.header_with(
            values, {"Gradient": (self.product.gradient, self._gradient, self.pitches_of(self._gradient))}
        )

    def launcher(self, binary: Binary, operands: Operands) -> Launch:
        pointers = operands.pointers("a", "b", "a_offset", "b_offset", "workspace")
        how = (self.grid, 32 * self.warps, [pointers], self.shared_bytes, self.target.starts_early)
        return launcher(binary, "grouped_wgrad", *how)
