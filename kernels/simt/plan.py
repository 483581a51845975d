"""The method of simt.cu: its tilings, split-K factor, arguments and cost. operands.cuh defines the terms."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, gcd
from pathlib import Path
from typing import Annotated, Self

from convprof.kernel import ELEMENTS, Operands, Problem, types_header

from ..shared.gemm import VECTOR_BYTES, Gemm, alignment, round_up
from ..shared.hardware import Hardware
from ..shared.packing import GemmPlan
from ..shared.planning import Arguments, DeviceFunction, OccupancyPlan, Outputs, even_share, overlapped
from ..shared.split_k import Reducer, Reduction
from ..shared.structs import Pointer, Strides, Struct, constants

_MOST_PADDING = 4 / 3  # of a group's channels, to fill whole bundles
_FEWEST_STEPS_TO_SPLIT = 4
_MOST_WAVES_TO_SPLIT = 3
_MOST_REGISTERS = 255

# Each is a block's threads down and across, and then a thread's squares down and across.
_TILINGS = [
    (16, 16, 2, 2),
    (16, 8, 2, 2),
    (8, 16, 2, 2),
    (8, 8, 2, 2),
    (32, 4, 2, 2),
    (16, 8, 2, 4),
    (16, 8, 4, 2),
    (16, 8, 4, 4),
    (16, 16, 4, 2),
    (16, 16, 2, 4),
    (16, 8, 1, 2),
    (16, 8, 2, 1),
    (32, 4, 2, 1),
    (16, 8, 1, 1),
    (8, 8, 1, 1),
    (16, 4, 1, 1),
    (32, 2, 1, 1),
    (16, 2, 1, 1),
    (64, 1, 1, 1),
    (8, 4, 1, 1),
]


def _vector(problem: Problem) -> int:
    """The accumulators in 16 bytes."""
    return VECTOR_BYTES // ELEMENTS[ELEMENTS[problem.dtype].accumulator].bytes


@lru_cache(maxsize=256)
def gemm_of(problem: Problem) -> Gemm:
    """Its `width_bytes` is a bundle of terms."""
    channels, bundle = Gemm(problem, problem.dtype).source.channels, _vector(problem)
    while round_up(channels, bundle) > _MOST_PADDING * channels:
        bundle //= 2
    return Gemm(problem, problem.dtype, width_bytes=bundle * ELEMENTS[problem.dtype].bytes)


@dataclass(frozen=True, slots=True)
class Pointers(Struct):
    source: Annotated[int, Pointer("const In", "a")]
    dense: Annotated[int, Pointer("const In", "b")]
    source_offset: Annotated[int, Pointer("const i64", "a_offset")]
    dense_offset: Annotated[int, Pointer("const i64", "b_offset")]
    partials: Annotated[int, Pointer("Sum", "workspace")]
    outputs: Outputs


@dataclass(frozen=True)
class SimtPlan(GemmPlan, OccupancyPlan):
    tile_m: int
    tile_n: int
    thread_m: int
    thread_n: int
    depth: int
    split: int = 1

    source = Path(__file__).with_name("simt.cu")
    function = "simt_gemm"
    structs = (Pointers, Reduction)

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        vector = _vector(problem)
        for threads_m, threads_n, squares_m, squares_n in _TILINGS:
            thread_m, thread_n = squares_m * vector, squares_n * vector
            for depth in (2 * vector, 4 * vector):
                plan = cls(problem, hardware, threads_m * thread_m, threads_n * thread_n, thread_m, thread_n, depth)
                if plan._needed_registers <= _MOST_REGISTERS and plan.can_launch():
                    yield from (replace(plan, split=split) for split in plan._splits())

    @classmethod
    def pinnable(cls, problem: Problem, hardware: Hardware, ranked: Sequence[Self]) -> list[Self]:
        """Without split-K a plan needs no workspace."""
        return [*dict.fromkeys(replace(plan, split=1) for plan in ranked)]

    def _splits(self) -> set[int]:
        """The factors that give each SM one block, or that fill the GPU a whole number of times."""
        sms, steps = self.hardware.sm_count, ceil(self._length / self.depth)
        places = [sms, *(sms * self.blocks_per_sm * (1 + wave) for wave in range(_MOST_WAVES_TO_SPLIT))]
        return {1, *(even_share(steps, min(each // self._tiles, steps // _FEWEST_STEPS_TO_SPLIT)) for each in places)}

    @property
    def gemm(self) -> Gemm:
        return gemm_of(self.problem)

    @property
    def before(self) -> Sequence[DeviceFunction]:
        """There is no packing, since the kernel reads any input in place."""
        return ()

    @property
    def after(self) -> Sequence[DeviceFunction]:
        part_size = self._tiles * self.tile_m * self.tile_n
        return [_Reducer(self.problem, self.hardware, self.split, part_size, self)] * (self.split > 1)

    @property
    def kind(self) -> Hashable:
        return self.tile_m, self.tile_n, self.thread_m, self.thread_n

    @property
    def _is_wgrad(self) -> bool:
        return self.problem.op == "wgrad"

    @property
    def _sum_bytes(self) -> int:
        return VECTOR_BYTES // _vector(self.problem)

    @property
    def _bundle(self) -> int:
        return self.gemm.width_bytes // ELEMENTS[self.problem.dtype].bytes

    @property
    def _length(self) -> float:
        """Of K, as the mean over the phases."""
        gemm = self.gemm
        return gemm.rows if self._is_wgrad else max(1, gemm.used_taps * gemm.source.width / gemm.phases)

    @property
    def _tiles_n(self) -> int:
        return ceil(self.gemm.columns / self.tile_n)

    @cached_property
    def _tiles(self) -> int:
        gemm = self.gemm
        rows = gemm.taps * gemm.source.width if self._is_wgrad else gemm.rows
        return ceil(rows / self.tile_m) * gemm.phases * self.problem.groups * self._tiles_n

    @property
    def grid(self) -> int:
        return self._tiles * self.split

    @property
    def threads(self) -> int:
        return self.tile_m * self.tile_n // (self.thread_m * self.thread_n)

    @property
    def _padding(self) -> int:
        """Of a line in shared memory, so that the lines that a warp writes together start in different banks."""
        lines = 8 if self._is_wgrad else min(8, self.depth // self._bundle)
        return 128 // lines // self._sum_bytes

    @property
    def shared_bytes(self) -> int:
        return 2 * self.depth * (self.tile_m + self.tile_n + 2 * self._padding) * self._sum_bytes

    def _run(self, tensor: str, bundle: int) -> int:
        return gcd(bundle, alignment(self.problem, tensor)) if self.problem.channels_last else 1

    @cached_property
    def _runs(self) -> dict[str, int]:
        """How many elements of each tensor one instruction moves."""
        problem, gemm, vector = self.problem, self.gemm, _vector(self.problem)
        dense, out = self._bundle, gemm.run
        if self._is_wgrad:
            dense, most = self._run("y", vector), VECTOR_BYTES // ELEMENTS[problem.out_dtype].bytes
            out = gcd(most, gemm.source.channels) if problem.strides("w")[1] == 1 else 1
        source = self._run(gemm.source.tensor, self._bundle)
        return {"source_run": source, "dense_run": dense, "out_run": gcd(out, vector)}

    @cached_property
    def _copies(self) -> tuple[int, int]:
        """The bundles of each operand that a thread moves in a step."""
        bundles = self._bundle, _vector(self.problem) if self._is_wgrad else self._bundle
        source, dense = (self.depth / (bundle * self.threads) for bundle in bundles)
        return ceil(self.tile_m * source), ceil(self.tile_n * dense)

    @cached_property
    def _needed_registers(self) -> int:
        source, dense = self._copies
        held = (self.tile_m + self.tile_n) * self.depth / self.threads
        values = self.thread_m * self.thread_n + 1.5 * (self.thread_m + self.thread_n) + held
        coordinates = sum(not axis.is_plain for axis in self.gemm.axes)
        return ceil(values * self._sum_bytes / 4) + (2 + coordinates) * source + 2 * dense + 12

    @property
    def registers(self) -> int:
        return round_up(self._needed_registers, 8)

    def estimate_clocks(self) -> float:
        hardware, costs, runs = self.hardware, self.hardware.costs.simt, self._runs
        warps, steps, vector = self.threads / 32, ceil(self._length / self.split / self.depth), _vector(self.problem)
        outputs = self.thread_m * self.thread_n
        multiply = self.depth * outputs * self._sum_bytes / 4
        reads = self.depth * (self.thread_m + self.thread_n) / vector
        loads = self.depth / self.threads * (self.tile_m / runs["source_run"] + self.tile_n / runs["dense_run"])
        step = multiply + reads * costs.read_clocks + loads * costs.load_clocks
        step += sum(self._copies) * costs.bundle_clocks + costs.step_clocks
        store = outputs / (vector if self.split > 1 else runs["out_run"]) * costs.store_clocks
        blocks = ceil(self.grid / hardware.sm_count)
        resident = min(blocks, self.blocks_per_sm)
        alone = costs.block_clocks + steps * max(step * costs.lone_slowdown, costs.latency_clocks) + store
        busy = overlapped(blocks * warps / 4 * (steps * step + store), ceil(blocks / resident) * alone)
        partial_bytes = self.grid * self.tile_m * self.tile_n * self._sum_bytes
        reducing = (self.split > 1) * (costs.reducer_clocks + partial_bytes / costs.reducer_rate)
        return overlapped(busy, self.problem.bytes / hardware.memory_rate) + reducing

    def headers(self) -> dict[str, str]:
        problem, gemm = self.problem, self.gemm
        values = self.config | self._runs | self.values_of("blocks_per_sm", "shared_bytes")
        values |= {"tiles": self._tiles, "tiles_n": self._tiles_n, "padding": self._padding}
        values |= {"wgrad": self._is_wgrad, "channels_last": problem.channels_last}
        values |= {"channels": gemm.source.channels, "term_bundle": self._bundle}
        shape = replace(gemm.shape, source=Strides.of(problem.strides(gemm.source.tensor)))
        macros = {"GEMM": shape.constant(), "FILTERS": gemm.filters.constant()}
        return {"constants.cuh": constants(values, macros), **types_header(problem)}

    def arguments(self, operands: Operands) -> Arguments:
        return [Pointers.pointing_to(operands)]


@dataclass(frozen=True)
class _Reducer(Reducer):
    """The split-K reducer. It is the second function of simt.cu, because it applies the epilogue."""

    plan: SimtPlan

    source, structs = SimtPlan.source, SimtPlan.structs
    function = "simt_reduce"

    @property
    def scalars(self) -> int:
        return self.plan.scalars

    @property
    def run(self) -> int:
        return _vector(self.problem)

    def headers(self) -> dict[str, str]:
        return self.plan.headers()

    def destination(self, operands: Operands) -> Arguments:
        return self.plan.arguments(operands)
