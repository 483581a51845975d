"""Split-K: how a wgrad's sum is divided among blocks, and the launch of the one reducer in split_k.cuh."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod
from pathlib import Path
from typing import Annotated

from convprof.kernel import (
    ELEMENTS,
    Operands,
    Problem,
    common_factor,
    is_fixed,
    maximum,
    minimum,
    types_header,
    typical,
)

from .gemm import Filters, Gemm, round_up
from .hardware import Hardware
from .planning import Arguments, DeviceFunction
from .structs import I64, FastDivisor, Pointer, Struct, constants

_THREADS = 256
_THREADS_PER_SM = 512  # that are enough to keep L2 busy
_PARTS_A_THREAD = 8  # whose loads are in flight together
_FEW_PARTS = 64


@dataclass(frozen=True, slots=True)
class Reduction(Struct):
    parts: Annotated[int, Pointer("const Sum", "workspace")]
    part_size: I64  # in accumulators
    lanes: int


@dataclass(frozen=True)
class Reducer(DeviceFunction):
    """The launch of `reduce_split_k`. A subclass has the function that calls it, and says where the totals go."""

    problem: Problem
    hardware: Hardware
    parts: int  # the most that hold any one accumulator
    part_size: int

    threads = _THREADS

    @property
    def run(self) -> int:
        """The neighbouring accumulators that a thread loads at once."""
        return 1

    @cached_property
    def _lanes(self) -> int:
        lanes, most = 1, min(self._most_lanes_in_a_warp * _THREADS // 32, typical(self.parts) / _PARTS_A_THREAD)
        while lanes < most and typical(self.part_size) // self.run * lanes < _THREADS_PER_SM * self.hardware.sm_count:
            lanes *= 2
        return lanes

    @property
    def _most_lanes_in_a_warp(self) -> int:
        return 4 * self.run

    @property
    def _accumulator_bytes(self) -> int:
        return ELEMENTS[ELEMENTS[self.problem.dtype].accumulator].bytes

    @property
    def grid(self) -> int:
        return ceil(self.part_size // self.run * self._lanes / _THREADS)

    @property
    def shared_bytes(self) -> int:
        return _THREADS * self.run * self._accumulator_bytes * (self._lanes > self._most_lanes_in_a_warp)

    @property
    def workspace_bytes(self) -> int:
        return self.parts * self.part_size * self._accumulator_bytes

    def arguments(self, operands: Operands) -> Arguments:
        reduction = Reduction.pointing_to(operands, part_size=self.part_size, lanes=self._lanes)
        return [reduction, *self.destination(operands)]

    @abstractmethod
    def destination(self, operands: Operands) -> Arguments:
        """The arguments after the `Reduction`."""


@dataclass(frozen=True, slots=True)
class Parts(Struct):
    """How the blocks of a GEMM's wgrad divide it. The steps of all tiles, laid end to end, are dealt out in equal runs.

    A column of the result is [outer tap, chunk, inner tap, channel of the chunk]. In the workspace, a line of 128
    bytes holds 4 filters × 8 columns.
    """

    filters: Filters
    tile_rows: FastDivisor
    tile_columns: FastDivisor
    tiles_down: FastDivisor
    tiles_across: FastDivisor
    chunk: FastDivisor
    inner_taps: FastDivisor
    chunks: FastDivisor
    steps: FastDivisor  # of one tile
    blocks: FastDivisor
    tiles: FastDivisor  # of all groups
    lines_down: FastDivisor  # of one group
    lines_across: FastDivisor
    most: int  # of the blocks that work on one tile

    @classmethod
    def of(
        cls,
        gemm: Gemm,
        tile: tuple[int, int],
        tiles: tuple[int, int],
        steps: int,
        blocks: int,
        chunk: int,
        taps: int = 1,
    ) -> "Parts":
        """`tile` is its filters and columns, and `tiles` how many lie down and across a group's result."""
        width, count = gemm.source.width, gemm.problem.groups * prod(tiles)
        lines = ceil(gemm.columns / 4), ceil(gemm.taps * round_up(width, chunk) / 8)
        most = blocks // count + 2 * minimum(1, blocks % count)
        most = most if is_fixed(most) else maximum(2, most)  # so that every shape goes through the reducer
        return cls(gemm.filters, *tile, *tiles, chunk, taps, ceil(width / chunk), steps, blocks, count, *lines, most)


@dataclass(frozen=True, slots=True)
class Slices(Struct):
    """Parts that each hold all of dw."""

    count: int
    filters: FastDivisor  # that come fastest in a slice; 1 if it is laid out as dw is
    filter_size: int


@dataclass(frozen=True, slots=True)
class Gradient(Struct):
    dw: Annotated[int, Pointer("Out", "out")]


@dataclass(frozen=True)
class WgradReducer(Reducer):
    layout: Parts | Slices

    source = Path(__file__).with_name("split_k.cu")
    structs: Sequence[type[Struct]] = (Reduction, Parts, Slices, Gradient)

    @classmethod
    def of_tiles(cls, problem: Problem, hardware: Hardware, parts: Parts) -> "WgradReducer":
        return cls(problem, hardware, parts.most, problem.groups * parts.lines_down * parts.lines_across * 32, parts)

    @classmethod
    def of_slices(cls, problem: Problem, hardware: Hardware, count: int, filters_first: bool = False) -> "WgradReducer":
        """A slice is laid out as dw is, or with `filters_first` as [tap, filter]."""
        size, filters = prod(problem.shape("w")), problem.k if filters_first else 1
        return cls(problem, hardware, count, size, Slices(count, filters, size // filters))

    @property
    def function(self) -> str:
        return "reduce_tiles" if isinstance(self.layout, Parts) else "reduce_slices"

    @property
    def run(self) -> int:
        # Transposed totals are stored one by one, which takes all the SMs when there are few parts to add.
        is_transposed = isinstance(self.layout, Slices) and typical(self.layout.filters) > 1
        return 1 if is_transposed and typical(self.parts) <= _FEW_PARTS else common_factor(4, self.part_size)

    def headers(self) -> dict[str, str]:
        return {"constants.cuh": constants({"run": self.run}, {}), **types_header(self.problem)}

    def destination(self, operands: Operands) -> Arguments:
        return [self.layout, Gradient.pointing_to(operands)]
