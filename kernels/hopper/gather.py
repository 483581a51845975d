"""How the gathering producer of gather.cuh finds a tensor's elements, and how many registers it holds them in."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import Annotated, Self

from convprof.kernel import ELEMENTS, Problem

from ..shared.gemm import VECTOR_BYTES, Axis, alignment
from ..shared.structs import FastDivisor, Strides, Struct


@dataclass(frozen=True, slots=True)
class Gather(Struct):
    strides: Strides
    axes: Annotated[Sequence[Axis], 3]
    n: int
    channels: FastDivisor  # of a group
    fold: int  # a row holds all taps of so many innermost axes
    loaded: int  # the elements that one load takes
    along_row: bool  # whether a warp's lanes take neighbouring channels, or else neighbouring pixels

    @classmethod
    def of(cls, problem: Problem, tensor: str, axes: Sequence[Axis], fold: int = 0) -> Self:
        if all(axis.is_plain for axis in axes) and not problem.view_of(tensor).row_pitch:
            plane = prod(axis.size for axis in axes)
            axes = (Axis(), Axis(), Axis(plane, plane))  # which takes fewer divisions
        vector = VECTOR_BYTES // ELEMENTS[problem.dtype].bytes
        is_aligned = problem.channels_last and alignment(problem, tensor) % vector == 0
        along_row = problem.channels_last and (is_aligned or not fold)
        channels = problem.shape(tensor)[1] // problem.groups
        strides = Strides.of(problem.strides(tensor))
        return cls(strides, axes, problem.n, channels, fold, vector if is_aligned else 1, along_row)

    def words(self, rows: int, row_bytes: int, fed_type: str, team: int) -> int:
        """The registers in which each thread of a team holds so many rows."""
        size = ELEMENTS[fed_type].bytes
        elements = self.loaded if self.loaded > 1 else VECTOR_BYTES // size
        return ceil(rows * row_bytes // size // elements / team) * (4 if self.loaded > 1 else elements)
