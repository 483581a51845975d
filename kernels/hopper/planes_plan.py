"""The method of planes.cu, for channels-first fprop and dgrad. It has the tiles and the schedule of hopper.cu."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product as combinations
from math import gcd, prod
from pathlib import Path
from typing import Self

from convprof.kernel import ELEMENTS, Operands, Problem

from ..shared import wgmma
from ..shared.gemm import VECTOR_BYTES
from ..shared.hardware import Hardware
from ..shared.planning import Arguments
from . import tensor_maps
from .lines import Lines, LinesPlan, unit_of
from .load_modes import LoadMode, gemm_of, planes_modes
from .plan import ForwardPlan, Pointers, Store

_COOPERATIVE = [(128, 256, 2), (256, 128, 2), (192, 192, 3), (192, 128, 3), (128, 128, 2), (384, 64, 3), (256, 64, 2)]
_COOPERATIVE += [(192, 64, 3), (128, 64, 2), (64, 64, 1), (64, 32, 1)]
_PINGPONG = [(128, 128), (64, 256), (128, 64), (64, 128), (64, 64)]
_SECTOR_BYTES = 32
_STAGED_BYTES = 8192  # of a consumer at a time


@dataclass(frozen=True)
class PlanesPlan(LinesPlan, ForwardPlan):
    dynamic_fields = ()
    source = Path(__file__).with_name("planes.cu")
    structs = (Lines, Pointers)

    @classmethod
    def load_modes(cls, problem: Problem) -> list[LoadMode]:
        gemms = {mode: gemm_of(problem, mode) for mode in planes_modes(problem)}
        size = ELEMENTS[problem.dtype].bytes
        return [mode for mode, gemm in gemms.items() if unit_of(gemm.axes[2], gemm.shape.source, size)]

    @classmethod
    def pinnable(cls, problem: Problem, hardware: Hardware, ranked: Sequence[Self]) -> Iterator[Self]:
        return iter(())

    @classmethod
    def _every_tiling(cls, problem: Problem, hardware: Hardware, mode: LoadMode) -> Iterator[Self]:
        for resident in (False, True):
            tiled = partial(cls, problem, hardware, mode, resident=resident)
            yield from (tiled(*each) for each in _COOPERATIVE)
            yield from (tiled(*tile, 2, pingpong=True) for tile in _PINGPONG)

    @property
    def variants(self) -> Sequence[Self]:
        return ()

    @property
    def fits_registers(self) -> bool:
        return self.accumulator_registers <= self.most_accumulators and self.lines_fit

    @cached_property
    def side(self) -> int:
        """The phases of the innermost axis that have accumulators of their own."""
        return 1 if self.mode.merged else self.gemm.axes[2].phases

    @property
    def inner_taps(self) -> int:
        return sum(self.taps_by_phase[2])

    @property
    def accumulator_registers(self) -> int:
        return self.accumulators_per_thread * sum(map(bool, self.taps_by_phase[2]))

    @cached_property
    def fills(self) -> int:
        """The phases of the middle axis that a work item stores. It is all, if they are staged and one has taps."""
        taps = self.taps_by_phase[1]
        return len(taps) if self._is_staged and sum(map(bool, taps)) == 1 and not self.problem.epilogue else 1

    @property
    def phases(self) -> int:
        return super().phases // self.side // self.fills

    @cached_property
    def steps_by_phase(self) -> list[int]:
        return [prod(each) * self.chunks for each in combinations(*self.taps_by_phase[:2])]

    @property
    def _out_bytes(self) -> int:
        return ELEMENTS[self.problem.out_dtype].bytes

    @cached_property
    def _row_alignment(self) -> int:
        """The outputs at a multiple of which each row of the output starts and ends."""
        strides = self.gemm.shape.out
        return gcd(self.gemm.axes[2].out_size, strides.n, strides.channel, *strides.axis[:2])

    @cached_property
    def _alignment(self) -> int:
        """The same for the runs of the GEMM's rows that are neighbours in the output, which may be whole planes."""
        if self.gemm.out_is_dense:
            return prod(self.problem.shape(self.gemm.out_tensor)[2:])
        return gcd(self._row_alignment, self.gemm.axes[2].rows * self.side)

    @cached_property
    def _is_staged(self) -> bool:
        """planes_output.cuh says why."""
        is_aligned = gcd(self._alignment, 16 * self.side) * self._out_bytes % _SECTOR_BYTES == 0
        return not (self.mode.merged or (is_aligned and self.run == 2 * self.side))

    @property
    def store(self) -> Store:
        return Store.BY_COLUMNS if self._is_staged else Store.DIRECTLY

    @property
    def staged_columns(self) -> int:
        column_bytes = 64 * self.side * self._out_bytes
        return self._is_staged * min(self.tile_n, max(1, _STAGED_BYTES // column_bytes // 8) * 8)

    def _staging_bytes(self, slots: int) -> int:
        return self.consumers * self.staged_columns * (64 * self.side * self._out_bytes + 16)

    @property
    def copied(self) -> int:
        """The outputs that one store from the staging buffer holds."""
        return gcd(VECTOR_BYTES // self._out_bytes, self._alignment)

    @property
    def run(self) -> int:
        """The outputs that one store from the accumulators holds."""
        if self.gemm.axes[2].phases > self.side:
            return 1
        return gcd(VECTOR_BYTES // self._out_bytes, 2 * self.side, self._row_alignment)

    @cached_property
    def lines(self) -> Lines:
        gemm, size = self.gemm, self.element_bytes
        source, loaded = (gemm.shape.source, gemm.axes), gcd(VECTOR_BYTES // size, 2 * gemm.axes[2].stride)
        channels = (self.slices * 32 // size, gemm.source.channels)
        return self.lay_out(source, self.problem.n, self.tile_m, loaded, channels, 1, 8 * size)

    @property
    def batch(self) -> int:
        """The taps of a row share their loads."""
        taps = self.gemm.axes[2].taps
        return taps if taps in (2, 3, 4) else super().batch

    def headers(self) -> dict[str, str]:
        instruction = wgmma.header(self.gemm.dtype, self.tile_n, a_in_registers=True)
        values = self.values | self.values_of("side", "run", "fills", "staged_columns", "copied")
        values["live_fill"] = self.taps_by_phase[1].index(max(self.taps_by_phase[1])) * (self.fills > 1)
        return self.headers_with(values, {"MERGED_PHASES": int(self.mode.merged)}, instruction)

    def arguments(self, operands: Operands) -> Arguments:
        w = tensor_maps.filter_rows(operands.b, self.gemm, self.tile_n, self.mode.row_bytes, 1)
        return [w, Pointers.pointing_to(operands)]

    @cached_property
    def _clocks(self) -> tuple[float, float]:
        filter_bytes = self.w_bytes // (self.rounds if self.resident else 1)
        instructions = self.tile_m // 64 * self.slices * self.inner_taps
        step = self.step_clocks(instructions, self._loads, filter_bytes, self.grid)
        step *= self.costs.lone_slowdown if self.tile_consumers == 1 else 1
        store = self._store_clocks
        return self.costs.planes_start_clocks + store, self._busy_clocks(self.steps * step, store)

    @property
    def _loads(self) -> float:
        """The words that a thread loads for each wgmma."""
        inner = self.gemm.axes[2]
        loaded = self.lines.alignment if inner.stride > 1 else 2
        places = (
            self.lines.lead + tap * inner.step + row * inner.stride for tap in range(inner.taps) for row in (0, 1)
        )
        return 2 * loaded * len({place // loaded for place in places}) / self.inner_taps

    @property
    def _store_clocks(self) -> float:
        costs, outputs = self.costs, self.tile_m * self.tile_n * self.side * self.fills
        run, rate = (self.copied, costs.planes_staged_rate) if self._is_staged else (self.run, costs.planes_store_rate)
        each = costs.merged_store_clocks if self.mode.merged else costs.run_store_clocks / run
        return max(outputs / 32 * each, outputs * self._out_bytes / rate)
