"""The method of squares.cu, on wgmma: which problems it takes, and how it differs from stem.cu's."""

from collections.abc import Iterable
from functools import cached_property
from math import ceil, prod
from pathlib import Path
from typing import Self

from convprof.kernel import ELEMENTS, Config, Problem

from ..shared import wgmma
from ..shared.gemm import round_up
from ..shared.hardware import Hardware
from ..shared.planning import overlapped
from .plan import StemPlan

_CHUNK_BYTES = 16
_FILTERS = 64  # of a block
_STAGING_BYTES = 2 * 64 * 128
_MOST_SLICES = 28
_REGISTERS_BESIDE_FILTERS = 64


class SquaresPlan(StemPlan):
    source = Path(__file__).with_name("squares.cu")

    @classmethod
    def serves(cls, problem: Problem, config: Config) -> bool:
        return bool(config.get("wgmma"))

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterable[Self]:
        is_narrow = problem.dtype in ("fp16", "bf16") and ELEMENTS[problem.out_dtype].bytes == 2
        if hardware.arch != "sm_90a" or not is_narrow or not problem.channels_last or problem.uses("residual"):
            return []
        stride = problem.stride[-1]
        fits_a_chunk = stride in (1, 2, 4) and 2 * problem.c * stride <= _CHUNK_BYTES
        if problem.rank == 1 or problem.dilation[-1] > 1 or not fits_a_chunk:
            return []
        plans = (
            cls(problem, hardware, 8 * across, _FILTERS, 4, down * across, prefetch=True, wgmma=True)
            for down, across in ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4))
        )
        return filter(cls.fits, plans)

    def fits(self) -> bool:
        return self.slices <= _MOST_SLICES and 2 * self.gemm.run == _CHUNK_BYTES and super().fits()

    @property
    def _padded_to_bytes(self) -> int:
        return _CHUNK_BYTES // self.problem.stride[-1]

    @property
    def slices(self) -> int:
        *outer, inner = self.problem.filter
        return ceil(prod(outer) * ceil(inner / self.problem.stride[-1]) / 2)

    @property
    def patch(self) -> tuple[int, int, int]:
        d, h, w = super().patch
        return d, h, round_up(w, self.problem.stride[-1])

    @cached_property
    def _layout(self) -> dict[str, int]:
        size = round_up(prod(self.patch) * self.pixel_bytes, 128)
        staging_at = size * (2 if self.problem.filter[-1] % self.problem.stride[-1] else 1)
        return {"tails_at": size, "staging_at": staging_at, "next_tile_at": staging_at + _STAGING_BYTES}

    @property
    def registers(self) -> int:
        pixels = self.prefetched // self.problem.c
        return max(128, 4 * self.slices + _REGISTERS_BESIDE_FILTERS + self.prefetched + 3 * pixels)

    @property
    def sets(self) -> int:
        return self.tiles_n

    @property
    def _own_values(self) -> dict[str, int]:
        x_chunks = self.problem.n * self.problem.strides("x")[0] * ELEMENTS[self.problem.dtype].bytes // _CHUNK_BYTES
        share = 0 if self.problem.view_of("x").stated() else (x_chunks // self.tiles + 1) * _CHUNK_BYTES
        return {"tail": self.problem.filter[-1] % self.problem.stride[-1], "prefetched_bytes": share}

    def headers(self) -> dict[str, str]:
        return {**super().headers(), "wgmma.cuh": wgmma.header(self.gemm.dtype, 64, a_in_registers=True)}

    def _busy_clocks(self) -> float:
        squares, costs = self.bands, self.hardware.costs.stem
        shared = squares * (16 * self.slices + costs.wgmma_store_clocks) + prod(self.patch) * self.problem.c / 8
        tile = overlapped(squares * 32 * self.slices, shared)
        return ceil(self.tiles * self.tiles_n / self.hardware.sm_count) * (
            tile + costs.wgmma_wait_clocks / self.blocks_per_sm**2
        )
