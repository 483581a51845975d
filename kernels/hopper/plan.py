"""The method of hopper.cu, for fprop and dgrad: its tilings, their layout of shared memory, and their cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial
from itertools import product as combinations
from math import ceil, inf, prod
from pathlib import Path
from typing import Annotated, ClassVar, Self

from convprof.kernel import DYNAMIC_FIELDS, ELEMENTS, Operands, Problem, always_equal, minimum, most, typical

from ..shared import wgmma
from ..shared.gemm import round_up
from ..shared.hardware import Hardware
from ..shared.planning import Arguments, DeviceFunction, Outputs, even_share
from ..shared.statistics import output_bytes
from ..shared.structs import Pointer, Struct
from ..shared.tile_scheduler import ClearCounters, can_schedule
from . import tensor_maps
from .gather import Gather
from .load_modes import LoadMode, load_modes
from .pipeline import BARRIERS_BYTES, MOST_STAGES, SWIZZLE_BYTES, PipelinePlan, overlapped

_COOPERATIVE = [(192, 256, 3), (128, 256, 2), (256, 192, 2), (256, 128, 2), (192, 128, 3), (128, 128, 2)]
_COOPERATIVE += [(128, 192, 2), (128, 160, 2), (192, 192, 3), (192, 64, 3), (128, 64, 2)]
_PINGPONG = [(192, 128), (128, 128), (64, 256), (256, 64), (128, 64), (64, 128), (64, 64)]
_SINGLE = [(64, 128), (64, 64), (64, 32), (64, 16)]
_SPLITS = (2, 4, 8)
_MOST_BUSY_TO_SCHEDULE = 1.25  # times the time of the memory
_MOST_IDLE_TO_SUM = 1 / 8  # of the SMs
_USABLE_BY_LARGE_CLUSTERS = 0.91  # of the SMs: a cluster cannot span two GPCs, so the rest wait for a second wave

_SLOT_ROW_BYTES = 128
_SLOT_BYTES = 16 * _SLOT_ROW_BYTES
_PREFETCHED_WIDTH_BYTES = range(256, 1025)
_MOST_FP8_TERMS = 256  # that tensor cores may add by themselves


class Store(IntEnum):
    """The epilogue's way to the output, numbered as in output.cuh."""

    DIRECTLY = 0
    BY_TMA = 1
    BY_ROWS = 2
    BY_COLUMNS = 3


@dataclass(frozen=True, slots=True)
class Pointers(Struct):
    outputs: Outputs
    x: Annotated[int, Pointer("const In", "a")]
    x_offset: Annotated[int, Pointer("const i64", "a_offset")]
    workspace: Annotated[int, Pointer("void", "workspace")]  # the tile scheduler's counters, or the statistics' parts


@dataclass(frozen=True)
class ForwardPlan(PipelinePlan):
    """hopper.cu explains the terms."""

    pingpong: bool = False
    resident: bool = False
    split: int = 1
    dynamic: bool = False

    ops = ("fprop", "dgrad")
    source = Path(__file__).with_name("hopper.cu")
    structs: ClassVar[Sequence[type[Struct]]] = (Gather, Pointers)
    dynamic_fields: ClassVar[Sequence[str]] = DYNAMIC_FIELDS

    @classmethod
    def load_modes(cls, problem: Problem) -> list[LoadMode]:
        return load_modes(problem)

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        for mode in cls.load_modes(problem):
            plans = list(cls._every_tiling(problem, hardware, mode))
            narrowed, filled = map(cls._narrowed, plans), (plan for plan in plans if plan.tile_n <= plan.columns)
            yield from filter(cls.is_sensible, dict.fromkeys([*narrowed, *filled]))

    @classmethod
    def pinnable(cls, problem: Problem, hardware: Hardware, ranked: Sequence[Self]) -> Iterator[Self]:
        """A dense fprop also gets every tiling at its full width, with the simplest load mode."""
        for mode in load_modes(problem)[: problem.op == "fprop" and problem.groups == 1]:
            for plan in cls._every_tiling(problem, hardware, mode):
                is_filled = plan.tile_n < 2 * max(plan.columns, 16)
                if is_filled and plan.is_sensible(lone_consumer_rounds=inf if plan.columns <= 32 else 2):
                    yield plan

    @classmethod
    def _every_tiling(cls, problem: Problem, hardware: Hardware, mode: LoadMode) -> Iterator[Self]:
        tiled = partial(cls, problem, hardware, mode)
        yield from (tiled(*each) for each in _COOPERATIVE)
        for tile in _PINGPONG:
            yield from (tiled(*tile, 2, pingpong=True, resident=resident) for resident in (False, True))
        for tile in _SINGLE:
            yield from (tiled(*tile, 1, split=split) for split in (1, *_SPLITS))
        for tile in ((128, 128), (128, 64)):
            yield from (tiled(*tile, 2, split=split) for split in _SPLITS)

    def is_sensible(self, lone_consumer_rounds: float = 2) -> bool:
        sms = self.hardware.sm_count
        if self.tile_m >= 2 * max(self.gemm.rows, 64) or self.box_rows > tensor_maps.MOST_IM2COL_ROWS:
            return False
        if not self.fits_registers:
            return False
        if self.stages < min(self.fewest_stages, ceil(self.steps / self.split) * self.rounds):
            return False
        if self.split > 1:
            return self.phases == 1 and self.steps >= 2 * self.split and self.grid <= sms
        if self.consumers == 1:
            return self.rounds <= lone_consumer_rounds
        if self.resident:
            return self.tiles_across <= sms and self.rounds > 2
        if self.pingpong:
            return self.work_items > 1
        return self.grid >= sms // 8

    def takes_range(self) -> bool:
        walk = ("stride", "pad") if self.problem.op == "dgrad" else ()  # which decide its taps and phases
        if self.resident and (self._varies("channels", "filter", *walk) or self.chunks != self.usual.chunks):
            return False
        has_one_phase = always_equal(self.phases, 1) and not (walk and self._varies("stride"))
        return (has_one_phase or not (self.split > 1 or self.dynamic)) and self.fits_registers and super().takes_range()

    @staticmethod
    def least_clocks(problem: Problem, hardware: Hardware) -> float:
        """The best estimate of the plain method, which the rarer ones are measured against."""
        return min((plan.estimate_clocks() for plan in ForwardPlan.candidates(problem, hardware)), default=0)

    def _narrowed(self) -> Self:
        """Narrows the tiles as far as it can without needing more of them."""
        multiple = 16 if self.problem.dtype == "int8" or self.columns > self.tile_n else 8
        return replace(self, tile_n=round_up(even_share(self.columns, self.tile_n), multiple))

    @property
    def variants(self) -> Sequence[Self]:
        """The same plan with the dynamic tile scheduler, if memory bandwidth is the limit."""
        is_simple = self.pingpong and self.phases == 1 and not (self.mode.reuse or self.mode.gather)
        if not is_simple or not can_schedule(self.tiles, self.grid):
            return ()
        pays = self._clocks[1] < _MOST_BUSY_TO_SCHEDULE * self.memory_clocks
        return [replace(self, dynamic=True)] * pays

    @property
    def before(self) -> Sequence[DeviceFunction]:
        return [*super().before, *[ClearCounters(self.counters)] * self.dynamic]

    @property
    def cluster(self) -> int:
        return self.split

    @property
    def tile_consumers(self) -> int:
        return 1 if self.pingpong else self.consumers

    @property
    def accumulators_per_thread(self) -> int:
        return self.tile_m * self.tile_n // (128 * self.tile_consumers)

    @property
    def band_columns(self) -> int:
        """The columns of a wgmma."""
        return self.tile_n

    @property
    def columns(self) -> int:
        return self.gemm.columns * (self.gemm.phases if self.mode.merged else 1)

    @property
    def phases(self) -> int:
        """The phases that a block computes one after another."""
        return 1 if self.mode.merged else self.gemm.phases

    @cached_property
    def taps_by_phase(self) -> list[list[int]]:
        """Of each axis."""
        axes = self.gemm.axes
        return [[axis.taps_of(phase) for phase in range(1 if self.mode.merged else axis.phases)] for axis in axes]

    @cached_property
    def steps_by_phase(self) -> list[int]:
        return [prod(each) // self.inner_taps * self.chunks for each in combinations(*self.taps_by_phase)]

    @cached_property
    def steps(self) -> int:
        """Of one tile, at the typical shape."""
        return sum(self.usual.steps_by_phase)

    @property
    def slices(self) -> int:
        """The number of wgmma instructions, of 32 bytes each, along a row."""
        return ceil(min(most(self.width_bytes), self.mode.row_bytes) / 32)

    @property
    def promotes(self) -> bool:
        if not self.problem.dtype.startswith("fp8"):
            return super().promotes
        return self._varies("channels", "filter") or self.problem.terms > _MOST_FP8_TERMS

    @cached_property
    def team(self) -> int:
        return 128 if self.box_words(self.tile_m, 128) <= self.most_words else 256

    @property
    def gathered_words(self) -> int:
        return self.box_words(self.tile_m, self.team)

    @property
    def accumulator_registers(self) -> int:
        return self.accumulators_per_thread + self.promotes * self.tile_n // 2

    @property
    def fits_registers(self) -> bool:
        if self.mode.gather and (self.tile_m == 192 or self.gathered_words > self.most_words):
            return False  # a team does not divide 192 rows, and the addresses then spill
        if self.accumulator_registers > (128 if self.is_crowded or self.mode.gather else 192):
            return False
        if self.is_crowded and 192 < self.band_columns < 256:
            return False
        if self.accumulators_per_thread > (96 if self.is_crowded else 128) and self._has_large_epilogue:
            return False  # no registers are left for the epilogue
        return self.accumulators_per_thread <= 128 or self.store is not Store.DIRECTLY

    @property
    def _has_large_epilogue(self) -> bool:
        return self.problem.uses("residual") or self.statistics_parts > 0

    @property
    def tiles_across(self) -> int:
        return self.problem.groups * ceil(self.columns / self.tile_n)

    @cached_property
    def tiles(self) -> int:
        return ceil(self.gemm.rows / self.tile_m) * self.tiles_across

    @cached_property
    def grid(self) -> int:
        if self.split > 1:
            return self.tiles * self.split
        multiple = self.tiles_across if self.resident or self._may_sum else 1
        return minimum(self.tiles, max(1, self.hardware.sm_count // multiple) * multiple)

    @property
    def _may_sum(self) -> bool:
        """Whether the problem and the tiles let a block keep to the same columns, and take their statistics."""
        problem, sms = self.problem, self.hardware.sm_count
        if not (problem.statistics and problem.channels_last and ELEMENTS[problem.out_dtype].bytes == 2):
            return False
        sets = problem.statistics_shape[0]
        has_whole_images = sets == 1 or self.gemm.rows % (sets * self.tile_m) == 0
        return has_whole_images and not self.dynamic and sms % self.tiles_across <= _MOST_IDLE_TO_SUM * sms

    @cached_property
    def statistics_parts(self) -> int:
        if not self._may_sum or self.store not in (Store.BY_TMA, Store.BY_ROWS):
            return 0
        parts, (sets, *others) = self.grid // self.tiles_across * self.consumers * 4, self.problem.statistics_shape
        return parts * (sets == 1 or 4 * parts * sets * prod(others) < output_bytes(self.problem) / 2)

    @cached_property
    def rounds(self) -> int:
        return ceil(typical(self.tiles) / typical(self.grid))

    @property
    def work_items(self) -> int:
        return self.rounds * typical(self.phases)

    @property
    def counters(self) -> int:
        return self.tiles_across if self.dynamic and self.resident else 1

    @property
    def static_items(self) -> int:
        """The work items that are assigned statically, so that the pipeline fills without waiting for an atomic."""
        rounds = typical(self.tiles) // typical(self.grid)
        return min(max(rounds, 2 * self.dynamic), ceil(self.stages / self.steps) + 2)

    @property
    def prefetches(self) -> bool:
        """Prefetching the next tile's rows pays if they serve many steps or tiles, and are few enough to stay in L2."""
        gemm = self.gemm
        if self.dynamic or self.mode.gather or gemm.phases > 1 or gemm.is_planar or self.rounds < 3:
            return False
        overlaps = gemm.taps > 1 and all(axis.stride == 1 for axis in gemm.axes)
        is_shared = gemm.taps == 1 and self.tiles_across >= 4 * self.problem.groups
        return (overlaps or is_shared) and self.width_bytes in _PREFETCHED_WIDTH_BYTES

    @property
    def slot_columns(self) -> int:
        return _SLOT_ROW_BYTES // ELEMENTS[self.problem.out_dtype].bytes

    @cached_property
    def store(self) -> Store:
        gemm, tile_n, size = self.gemm, self.tile_n, ELEMENTS[self.problem.out_dtype].bytes
        if self.split > 1 or self.mode.merged or size > 4:
            return Store.DIRECTLY
        if not self.problem.channels_last:
            return Store.BY_COLUMNS
        if tile_n * size < 64 or (tile_n < 64 and self.work_items <= 2):
            return Store.DIRECTLY
        # TMA clips a store only at the last channel of the tensor.
        is_whole = tile_n % self.slot_columns == 0 and (self.problem.groups == 1 or gemm.columns % tile_n == 0)
        is_matrix = gemm.out_is_dense and gemm.run * size == 16
        return Store.BY_TMA if is_matrix and (is_whole or always_equal(self.tiles_across, 1)) else Store.BY_ROWS

    @property
    def box_rows(self) -> int:
        return self.tile_m + self.halo

    @property
    def x_bytes(self) -> int:
        return self.gemm.parts * round_up(self.box_rows * self.mode.row_bytes, SWIZZLE_BYTES)

    @property
    def w_bytes(self) -> int:
        return self.gemm.parts * self.inner_taps * self.tile_n * self.mode.row_bytes

    @property
    def stage_bytes(self) -> int:
        return self.x_bytes + (0 if self.resident else round_up(self.w_bytes, SWIZZLE_BYTES))

    @cached_property
    def stages(self) -> int:
        steps = ceil(self.steps / self.split)
        staging_bytes = 0 if self._staging_reuses_stages else self._staging_bytes(self.fewest_slots)
        room = self.buffer_bytes - self._resident_bytes - staging_bytes
        # Three tiles ahead is enough; short mainloops gain more from slots for their output.
        ahead = max(4, 3 * steps) * 128 // self.mode.row_bytes
        wanted = ahead if self.problem.dynamic else min(ahead, steps * self.rounds)
        stages = min(MOST_STAGES, room // self.stage_bytes, wanted)
        needs_even = self.mode.gather and self.team == 128 and self.pingpong and not self.promotes  # see hopper.cu
        return stages - stages % 2 * needs_even

    @property
    def stored_rows(self) -> int:
        """Of one TMA store."""
        return 16

    @property
    def fewest_slots(self) -> int:
        return 1 if self.store is Store.BY_ROWS else 2

    @cached_property
    def slots(self) -> int:
        """The number of staging buffers that each consumer warp has for its outputs."""
        if self.store is not Store.BY_TMA:
            return {Store.DIRECTLY: 0, Store.BY_ROWS: 1, Store.BY_COLUMNS: 2}[self.store]
        bands = self.tile_m // (64 * self.tile_consumers)
        per_tile = bands * ceil(self.tile_n / self.slot_columns)
        room = self.buffer_bytes - self.staging_at
        return min(per_tile * (1 if self._staging_reuses_stages else 2), room // self._staging_bytes(slots=1))

    @property
    def staging_at(self) -> int:
        return 0 if self._staging_reuses_stages else self._operand_bytes

    @property
    def barriers_at(self) -> int:
        return max(self._operand_bytes, self.staging_at + self._staging_bytes(self.slots))

    @property
    def _resident_bytes(self) -> int:
        return round_up(self.steps * self.w_bytes, SWIZZLE_BYTES) if self.resident else 0

    @property
    def _operand_bytes(self) -> int:
        return self.stages * self.stage_bytes + self._resident_bytes

    @property
    def _staging_reuses_stages(self) -> bool:
        return self.store is not Store.DIRECTLY and self.work_items == 1 and not self.problem.dynamic

    def _staging_bytes(self, slots: int) -> int:
        if self.split > 1:
            return ceil(self.accumulators_per_thread / 4 / self.split) * self.split * self.consumers * 128 * 16
        return 0 if self.store is Store.DIRECTLY else slots * self.consumers * 4 * _SLOT_BYTES

    @property
    def values(self) -> dict[str, int]:
        problem, gemm = self.problem, self.gemm
        values = self.values_of("phases", "slices", "tiles", "grid", "store", "box_rows", "x_bytes")
        values |= self.values_of("stage_bytes", "stages", "slots", "staging_at", "static_items")
        values["prefetches"] = self.usual.prefetches
        values |= {"counters": self.counters, "queue_at": self.barriers_at + BARRIERS_BYTES}
        values |= self.values_of("tile_m", "tile_n", "consumers", "pingpong", "resident", "split", "dynamic")
        values |= {"tiles_n": self.tiles_across // problem.groups, "planar": gemm.is_planar, "tile_steps": self.steps}
        values["swapped"] = self.has({"swapped": True})
        values |= {
            "sums": self.statistics_parts > 0,
            "statistics_sets": problem.n if problem.statistics == "image" else 1,
        }
        values["x_moves"] = problem.view_of(gemm.source.tensor).device_offset and not gemm.source.is_copied
        values["y_moves"] = problem.view_of(gemm.out_tensor).device_offset
        return values

    def headers(self) -> dict[str, str]:
        halves_apart = 128 * self.mode.row_bytes if self.is_crowded and self.band_columns == 256 else 0
        instruction = wgmma.header(self.gemm.dtype, self.band_columns, (self.gemm.is_planar, False), halves_apart)
        return self.headers_with(self.values, {"MERGED_PHASES": int(self.mode.merged)}, instruction)

    def arguments(self, operands: Operands) -> Arguments:
        gemm, row_bytes, moves = self.gemm, self.mode.row_bytes, bool(operands.a_offset)
        if gemm.is_gathered:
            x = tensor_maps.UNUSED
        elif gemm.is_planar:
            x = tensor_maps.planes(operands.a, row_bytes // 2)
        elif gemm.is_pointwise:
            x = tensor_maps.pixel_rows(operands.a, moves, self.box_rows, row_bytes)
        else:
            x = tensor_maps.im2col(operands.a, gemm.axes, moves, self.box_rows, row_bytes)
        w = tensor_maps.filter_rows(operands.b, gemm, self.tile_n, row_bytes, self.inner_taps)
        y = tensor_maps.UNUSED
        if self.store is Store.BY_TMA:
            y = tensor_maps.output_rows(operands.out, bool(operands.out_offset), self.stored_rows)
        return [x, w, y, Pointers.pointing_to(operands)]

    def estimate_clocks(self) -> float:
        ends, busy = self._clocks
        memory = self.memory_clocks
        if self.dynamic:
            busy *= 1 + self.costs.scheduler_loss / self.rounds
            memory *= self.costs.scheduler_gain
        return (ends + overlapped(busy, memory)) * self.mode_slowdown

    @cached_property
    def _clocks(self) -> tuple[float, float]:
        """An SM's time outside its loop over tiles, and inside it."""
        instructions = self.tile_m * self.tile_n / (64 * self.band_columns) * self.inner_taps * self.slices
        multiply = instructions * self.products * self.wgmma_clocks(self.band_columns)
        if self.tile_consumers == 1 and (self.promotes or self.tile_n < 64):  # nothing fills its waits
            multiply += self.costs.drain_clocks * (self.tile_m / 64 if self.promotes else 1)
        rows = self.w_bytes / self.mode.row_bytes / (self.rounds if self.resident else 1)
        fetch = self.fetch_clocks(rows + self.box_rows * (not self.mode.gather), self.mode.row_bytes, self.grid)
        if self.mode.gather:
            fetch = overlapped(fetch, self.gather_clocks(self.gathered_words))
        steps = ceil(self.steps / self.split)
        refill = self.costs.fetch_latency_clocks / max(1, self.stages - 1) if self.stages < steps * self.rounds else 0
        loop = steps * overlapped(multiply, fetch, refill, self.costs.step_clocks)
        store = self.tile_m * self.tile_n * ELEMENTS[self.problem.out_dtype].bytes / self._store_rate
        busy = self._busy_clocks(loop, store)
        if self.split > 2 and self.grid > _USABLE_BY_LARGE_CLUSTERS * self.hardware.sm_count:
            busy *= 3
        ends = self.copy_clocks + fetch + store + self.costs.cluster_split_clocks * (self.split > 1)
        return ends, busy

    def _busy_clocks(self, loop: float, store: float) -> float:
        """From the mainloops of a tile, and the epilogue of one of its phases."""
        stores = self.phases * store
        return self.rounds * max(loop, stores) if self.pingpong else self.rounds * (loop + stores) - store

    @property
    def _store_rate(self) -> float:
        rates = {Store.DIRECTLY: self.costs.direct_store_rate, Store.BY_TMA: self.costs.tma_store_rate}
        return rates.get(self.store, self.costs.staged_store_rate)
