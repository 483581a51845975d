"""hopper.cu with its operands swapped, so that a tile can have the number of pixels that fills the SMs evenly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Self

from convprof.kernel import ELEMENTS, Config, Problem, typical

from ..shared.gemm import round_up
from ..shared.hardware import Hardware
from .load_modes import load_modes
from .plan import ForwardPlan, Store

# Each is the filters of a tile, the number of consumers, and whether those take alternate tiles.
_CONSUMER_LAYOUTS = [(128, 2, False), (192, 3, False), (256, 2, False), (128, 2, True), (192, 2, True)]
_PIXELS = range(72, 257)
_MOST_ROUNDS = 8  # with more, the last one matters little
_MOST_CROWDED_PIXELS = 192
_MOST_PLANS, _MOST_PINNABLE = 3, 6
_LEAST_GAIN = 0.98  # as a share of the plain method's estimate


@dataclass(frozen=True)
class SwappedPlan(ForwardPlan):
    swapped: bool = True

    @classmethod
    def serves(cls, problem: Problem, config: Config) -> bool:
        return "swapped" in config

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        """Only the few that promise a gain, as each takes the place of a plain plan in a quick search."""
        best = sorted(cls._even_tilings(problem, hardware), key=cls.estimate_clocks)[:_MOST_PLANS]
        most_clocks = _LEAST_GAIN * cls.least_clocks(problem, hardware) if best else 0
        return (plan for plan in best if plan.estimate_clocks() < most_clocks)

    @classmethod
    def _even_tilings(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        if problem.groups > 1 or ELEMENTS[problem.out_dtype].bytes != 2 or problem.uses("residual"):
            return
        unit = 16 if problem.dtype == "int8" else 8  # of wgmma's columns
        for mode in load_modes(problem)[:1]:
            for tile_n, consumers, pingpong in _CONSUMER_LAYOUTS:
                probe = cls(problem, hardware, mode, 64, tile_n, consumers, pingpong)
                tiles_down = (rounds * hardware.sm_count // probe.tiles_across for rounds in range(1, _MOST_ROUNDS + 1))
                for tile_m in sorted({round_up(ceil(probe.gemm.rows / each), unit) for each in tiles_down if each}):
                    plan = cls(problem, hardware, mode, tile_m, tile_n, consumers, pingpong)
                    if plan._is_possible and plan.is_sensible():
                        yield plan

    @classmethod
    def pinnable(cls, problem: Problem, hardware: Hardware, ranked: Sequence[Self]) -> Iterator[Self]:
        return iter(sorted(cls._even_tilings(problem, hardware), key=cls.estimate_clocks)[:_MOST_PINNABLE])

    @property
    def _is_possible(self) -> bool:
        is_new = self.tile_m in _PIXELS and self.tile_m % 64 and self.tile_n < typical(self.columns) + 64
        is_matrix = self.problem.channels_last and self.gemm.out_is_dense and self.gemm.run == 8
        is_plain = not (self.mode.gather or self.promotes)
        return bool(is_new and is_matrix and is_plain) and (self.tile_m <= _MOST_CROWDED_PIXELS or not self.is_crowded)

    def takes_range(self) -> bool:
        return self._is_possible and super().takes_range()

    @property
    def _may_sum(self) -> bool:
        return False

    @property
    def variants(self) -> Sequence[Self]:
        return ()

    @property
    def band_columns(self) -> int:
        return self.tile_m

    @property
    def store(self) -> Store:
        return Store.BY_TMA

    @property
    def stored_rows(self) -> int:
        return self.tile_m

    @property
    def fewest_slots(self) -> int:
        return ceil(self.tile_m / 64)

    @cached_property
    def slots(self) -> int:
        """The slots of a consumer's four warps make its buffers, each of which holds a band."""
        bands, room = self.tile_n // 64 // self.tile_consumers, self.buffer_bytes - self.staging_at
        return min(bands * self.fewest_slots, room // self._staging_bytes(slots=1))
