"""The plans of an implicit GEMM, and the small kernels that pack its inputs and its filters where they do not fit."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from pathlib import Path
from typing import Annotated, Any

from convprof.kernel import ELEMENTS, Operands, Tensor, always_equal, common_factor, maximum, minimum

from .gemm import VECTOR_BYTES, Axis, Gemm, Rows, round_up
from .hardware import Hardware
from .planning import Arguments, DeviceFunction, Plan
from .structs import I64, FastDivisor, Pointer, Strides, Struct, constants

_THREADS = 256
BUFFER_ALIGNMENT = 256
_MOST_GRID_Y = 65_535
_MOST_PIXELS_A_THREAD = 8
_MOST_IMAGES_A_THREAD = 8
_COPYING_THREADS_PER_SM = 2048


@dataclass(frozen=True)
class GemmPlan(Plan):
    @property
    @abstractmethod
    def gemm(self) -> Gemm: ...

    def takes_range(self) -> bool:
        return not self.gemm.unmet_limit()

    @property
    def compiles_shapes(self) -> bool:
        return True

    @property
    def preparing(self) -> Sequence[DeviceFunction]:
        return [] if always_equal(self.gemm.filter_bytes, 0) else [PackFilters(self.gemm)]

    @property
    def before(self) -> Sequence[DeviceFunction]:
        inputs = {"a": self.gemm.source} | ({"b": self.gemm.gradient} if self.problem.op == "wgrad" else {})
        return [
            PackRows(rows, name, self.hardware, self.compiles_shapes) for name, rows in inputs.items() if rows.is_copied
        ]


@dataclass(frozen=True, slots=True)
class Copy(Struct):
    source: Strides
    axes: Annotated[Sequence[Axis], 3]
    n: int
    groups: int
    channels: int
    pitch: FastDivisor
    vectors: FastDivisor
    lanes: FastDivisor
    runs: FastDivisor


@dataclass(frozen=True, slots=True)
class CopyPointers(Struct):
    source: Annotated[int, Pointer("const FROM", "a")]
    offset: Annotated[int, Pointer("const i64", "a_offset")]
    to: Annotated[int, Pointer("TO", "workspace")]


@dataclass(frozen=True)
class PackRows(DeviceFunction):
    """Copies the input `operand` into the workspace, as channels-last rows of whole 16 bytes."""

    rows: Rows
    operand: str
    hardware: Hardware
    compiles_shapes: bool

    source = Path(__file__).with_name("pack_rows.cu")
    function = "pack_rows"
    structs = (Copy, CopyPointers)
    threads = _THREADS

    @property
    def _is_one_plane(self) -> bool:
        problem = self.rows.problem
        is_dense = not problem.channels_last and not problem.view_of(self.rows.tensor).row_pitch
        return is_dense and all(axis.is_plain for axis in self.rows.axes)

    @property
    def _plane(self) -> int:
        return prod(axis.rows for axis in self.rows.axes)

    @property
    def _pixels(self) -> int:
        """That a thread reads at once."""
        most = min(_MOST_PIXELS_A_THREAD, VECTOR_BYTES // ELEMENTS[self.rows.problem.dtype].bytes)
        return common_factor(most, self._plane) if self._is_one_plane and self.compiles_shapes else 1

    @property
    def _vectors(self) -> int:
        return self.rows.width * ELEMENTS[self.rows.dtype].bytes // VECTOR_BYTES

    @property
    def _lanes(self) -> int:
        """Neighbouring threads that write one pixel. The others spread over pixels, as channels-first reads need."""
        problem = self.rows.problem
        return problem.groups * self._vectors if problem.channels_last else minimum(4, problem.groups * self._vectors)

    @property
    def _threads_an_image(self) -> int:
        return round_up(self.rows.problem.groups * self._vectors, self._lanes) * self._plane // self._pixels

    @cached_property
    def _copy(self) -> Copy:
        rows, problem = self.rows, self.rows.problem
        axes: Sequence[Axis] = (Axis(), Axis(), Axis(self._plane, self._plane)) if self._is_one_plane else rows.axes
        sizes = (problem.n, problem.groups, rows.channels, rows.pitch, self._vectors, self._lanes)
        return Copy(Strides.of(problem.strides(rows.tensor)), axes, *sizes, self._plane // self._pixels)

    @property
    def grid(self) -> tuple[int, int]:
        # Where a thread reads single elements, finding them costs more than moving them, so it takes several images.
        n, threads = self.rows.problem.n, self._threads_an_image
        enough = n * threads // (_COPYING_THREADS_PER_SM * self.hardware.sm_count)
        images = maximum(1, minimum(enough, _MOST_IMAGES_A_THREAD // self._pixels))
        return ceil(threads / _THREADS), minimum(ceil(n / images), _MOST_GRID_Y)

    @property
    def workspace_bytes(self) -> int:
        return round_up(self.rows.copy_bytes, BUFFER_ALIGNMENT)

    def headers(self) -> dict[str, str]:
        macros = {"FROM": self.rows.problem.dtype, "TO": self.rows.dtype, "COMPILED_SHAPES": int(self.compiles_shapes)}
        macros["SHAPE"] = self._copy.constant() if self.compiles_shapes else "given"
        return {"constants.cuh": constants({"pixels": self._pixels}, macros)}

    def arguments(self, operands: Operands) -> Arguments:
        source = operands if self.operand == "a" else replace(operands, a=operands.b, a_offset=operands.b_offset)
        return [self._copy, CopyPointers.pointing_to(source)]

    def passed_on(self, operands: Operands) -> Operands:
        copy = Tensor(operands.workspace, self.rows.shape, self.rows.strides, self.rows.dtype, "cuda")
        changed: dict[str, Any] = {self.operand: copy, f"{self.operand}_offset": None}
        return replace(operands, workspace=operands.workspace + self.workspace_bytes, **changed)


@dataclass(frozen=True, slots=True)
class FilterPointers(Struct):
    source: Annotated[int, Pointer("const FROM", "b")]
    to: Annotated[int, Pointer("TO", "prepared")]
    count: I64


@dataclass(frozen=True)
class PackFilters(DeviceFunction):
    """Reorders the filters into the prepared buffer, as [group, phase, column, tap, part, width]."""

    gemm: Gemm

    source = Path(__file__).with_name("pack_filters.cu")
    function = "pack_filters"
    structs = (FilterPointers,)
    threads = _THREADS
    starts_early = False

    @property
    def prepared_bytes(self) -> int:
        return self.gemm.filter_bytes

    @property
    def grid(self) -> int:
        return ceil(self.gemm.filter_elements / _THREADS)

    def headers(self) -> dict[str, str]:
        types = {"FROM": self.gemm.problem.dtype, "TO": self.gemm.dtype}
        return {"constants.cuh": constants({"parts": self.gemm.parts}, types)}

    def arguments(self, operands: Operands) -> Arguments:
        return [self.gemm.filters, FilterPointers.pointing_to(operands, count=self.gemm.filter_elements)]

    def passed_on(self, operands: Operands) -> Operands:
        return replace(operands, b=replace(operands.b, pointer=operands.prepared))
