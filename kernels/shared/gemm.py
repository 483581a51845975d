"""Any op as an implicit GEMM: [rows] × [taps × width] times [taps × width] × [columns], once for each group and phase.

Rows are gathered from the source: x, or dy for dgrad. A strided dgrad is a stride-1 convolution for each phase, the
outputs with one remainder modulo the stride. wgrad has the GEMM of its fprop, and sums over the rows.
gemm.cuh has the device code for the structs here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, gcd, prod
from typing import Annotated

from convprof.kernel import (
    ELEMENTS,
    Problem,
    Target,
    always_equal,
    common_factor,
    exceeds,
    is_fixed,
    maximum,
    minimum,
    strides_of,
    typical,
)

from .structs import I64, FastDivisor, Strides, Struct

Axes = tuple[int, ...]

VECTOR_BYTES = 16
LARGEST_TMA_STRIDE = 8
_MOST_COPY_BYTES = 8 << 30
_MOST_INDICES = 2**31 - 2**16  # the last tile overhangs


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def fed_type(dtype: str) -> str:
    """The type that mma.sync is given. fp16 holds every fp8 number, and its accumulators keep all their bits."""
    return "fp16" if dtype.startswith("fp8") else dtype


def unmet_tensor_core_need(
    problem: Problem, target: Target, splits_fp32: bool = False, runs_before_ampere: bool = False
) -> str | None:
    if problem.dtype == "fp64" or (problem.dtype == "fp32" and not splits_fp32):
        return f"a type that tensor cores take (got {problem.dtype})"
    oldest = {"fp16": 70, "int8": 75}.get(fed_type(problem.dtype), 80) if runs_before_ampere else 80
    return None if target.capability >= oldest else f"sm_{oldest} or later for {problem.dtype} (got {target.arch})"


@dataclass(frozen=True, slots=True)
class Axis(Struct):
    """Tap u of row i reads the source at i × stride + origin + u × step, and belongs to output i × phases + phase.

    It takes the filter's element at (phase × phase_slope + lead + u × slope) / dilation, if that is whole and under
    `span`.
    """

    size: int = 1
    rows: FastDivisor = 1
    out_size: int = 1
    stride: int = 1
    origin: int = 0
    taps: FastDivisor = 1
    step: int = 1
    phases: FastDivisor = 1
    lead: int = 0
    slope: int = 1
    dilation: int = 1
    span: int = 1
    phase_slope: int = 1

    @property
    def is_plain(self) -> bool:
        return all(map(always_equal, (self.taps, self.stride, self.origin, self.rows), (1, 1, 0, self.size)))

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.step

    def taps_of(self, phase: int) -> int:
        """How many taps lie from the first to the last that the phase uses."""
        return sum(0 <= phase * self.phase_slope + self.lead + u * self.slope < self.span for u in range(self.taps))

    def with_every_tap(self) -> "Axis":
        return replace(self, lead=0, slope=1, span=self.phases + self.taps, phase_slope=1)

    def blocked(self, rows: int) -> "Axis":
        """With so many neighbouring rows as one. Their outputs become its phases, which share the taps that overlap."""
        step = gcd(self.stride, self.step) if self.taps > 1 else self.stride
        taps, slope = (self.reach + (rows - 1) * self.stride) // step + 1, self.slope * step // self.step
        walk = {"stride": self.stride * rows, "taps": taps, "step": step, "phases": self.phases * rows, "slope": slope}
        return replace(self, rows=ceil(self.rows / rows), **walk)


def _axis(op: str, size: int, out: int, taps: int, stride: int, dilation: int, before: int) -> Axis:
    span = (taps - 1) * dilation + 1
    if op != "dgrad":
        return Axis(size, out, out, stride, -before, taps, dilation, 1, 0, dilation, dilation, span, -stride)
    origin, last = -((span - 1 - before) // stride), -(-before // stride)
    if is_fixed(taps, stride, before):
        step = gcd(*(-((tap * dilation - before) // stride) - origin for tap in range(taps))) or 1
    else:  # the taps between those that the filter has get zeros
        step = dilation if always_equal(stride, 1) else 1
    walk = (1, origin, maximum(1, (last - origin) // step + 1), step, stride)
    return Axis(out, ceil(size / stride), size, *walk, before - origin * stride, -step * stride, dilation, span)


@dataclass(frozen=True, slots=True)
class GemmShape(Struct):
    source: Strides
    out: Strides
    residual: Strides
    axes: Annotated[Sequence[Axis], 3]
    n: int
    groups: int
    width: int
    rows: int
    columns: FastDivisor
    taps: int
    phases: int
    channels_last: bool
    run: int


@dataclass(frozen=True, slots=True)
class Filters(Struct):
    """Where an element of the GEMM's filters, [group, phase, column, tap, width], lies in the caller's."""

    strides: Strides  # `n` is that of a column, and `channel` that of the channels that are summed
    group_stride: I64
    window: Annotated[Sequence[Axis], 3]
    fold: int
    groups: int
    channels: int
    pitch: FastDivisor
    width: FastDivisor
    taps: FastDivisor
    columns: FastDivisor
    phases: FastDivisor


@dataclass(frozen=True)
class Rows:
    """A tensor as the channels-last rows, in whole 16 bytes, that tensor cores are fed from."""

    problem: Problem
    tensor: str
    axes: tuple[Axis, ...]  # of the copy; a row of it holds all their taps
    pitch: int  # elements for each tap
    width: int  # elements for each group
    dtype: str
    is_copied: bool

    @property
    def channels(self) -> int:
        return self.problem.shape(self.tensor)[1] // self.problem.groups

    @property
    def shape(self) -> Axes:
        rows = [axis.rows for axis in self.axes[-self.problem.rank :]]
        return self.problem.n, self.problem.groups * self.width, *rows

    @property
    def strides(self) -> Axes:
        return strides_of(self.shape, True) if self.is_copied else self.problem.strides(self.tensor)

    @property
    def copy_bytes(self) -> int:
        return self.is_copied * prod(self.shape) * ELEMENTS[self.dtype].bytes

    @property
    def is_matrix(self) -> bool:
        return self.is_copied or not self.problem.view_of(self.tensor).row_pitch


def alignment(problem: Problem, tensor: str) -> int:
    """The most elements of which each group's first channel in each pixel lies at a multiple, channels last."""
    n, _, *spatial = problem.strides(tensor)
    return common_factor(
        n, *spatial, problem.shape(tensor)[1] // problem.groups, problem.view_of(tensor).channel_offset
    )


@dataclass(frozen=True)
class Gemm:
    problem: Problem
    dtype: str  # that the tensor cores are given
    fold: int = 0  # the taps of so many innermost axes become channels, in a copy of the source
    pitch_multiple: int = 1  # of the channels of each folded tap
    width_bytes: int = VECTOR_BYTES  # a group's channels are padded to a multiple of this
    copies_moving: bool = False  # a tensor with a device offset is copied
    row_length: int = 0  # rows along the innermost axis, if there are to be more than it has outputs
    tile_width: int = 0  # of a tile that is a box of pixels, and not a run of rows
    merges_phases: bool = False  # they lie side by side in the columns, and each takes every tap
    block: int = 1  # a power of two: so many neighbouring rows become one, with their outputs as its phases
    is_planar: bool = False  # a channels-first source is read in place, and its inner axes are one if they are plain
    is_gathered: bool = False  # the kernel reads inputs of any layout in place
    parts: int = 1  # an input's element is given as the sum of so many of `dtype`; see bf16_parts.cuh

    @cached_property
    def window(self) -> tuple[Axis, ...]:
        """Always three axes, before any is folded."""
        p = self.problem
        each = zip(p.size, p.out_size, p.filter, p.stride, p.dilation, (before for before, _ in p.pad), strict=True)
        axes = [*[Axis()] * (3 - p.rank), *(_axis(p.op, *axis) for axis in each)]
        # The taps of an innermost axis that is not folded already share their loads, unless it is the only one.
        movable = range(2 if self.fold or p.rank == 1 else 1, 2 - p.rank, -1)
        for _ in range(self.block.bit_length() - 1):
            index = min(movable, key=lambda index: self._growth(axes[index], is_folded=index >= 3 - self.fold))
            axes[index] = axes[index].blocked(2)
        return tuple(axes)

    @staticmethod
    def _growth(axis: Axis, is_folded: bool) -> float:
        """What doubling the axis's block does to the elements that are read."""
        doubled = axis.blocked(2)
        is_too_far = doubled.stride > LARGEST_TMA_STRIDE and not is_folded
        return typical(doubled.rows) * doubled.taps / (typical(axis.rows) * axis.taps) + is_too_far

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        axes = list(self.window)
        for index in range(3 - self.fold, 3):
            axis = axes[index]
            axes[index] = Axis(axis.rows, axis.rows, axis.out_size, phases=axis.phases).with_every_tap()
        is_pitched = any(self.problem.view_of(tensor).row_pitch for tensor in "xy")
        for index in (1, 0) if self.is_planar and not is_pitched else ():
            if not all(axis.is_plain and axis.phases == 1 for axis in axes[index:]):
                break
            axes[index], axes[2] = Axis(), Axis(*[axes[index].size * axes[2].size] * 3)
        if not always_equal(self.row_length, 0):
            axes[2] = replace(axes[2], rows=self.row_length)
        return tuple(axis.with_every_tap() if self.merges_phases else axis for axis in axes)

    @cached_property
    def source(self) -> Rows:
        whole = (Axis(axis.size, axis.size) for axis in self.window[: 3 - self.fold])
        return self._rows("y" if self.problem.op == "dgrad" else "x", (*whole, *self.window[3 - self.fold :]))

    @cached_property
    def gradient(self) -> Rows:
        """dy, for wgrad: a matrix."""
        rows = self._rows("y", [Axis(axis.out_size, axis.out_size) for axis in self.window])
        return rows if rows.is_matrix or self.is_gathered else replace(rows, is_copied=True)

    def _rows(self, tensor: str, axes: Sequence[Axis]) -> Rows:
        problem, size = self.problem, ELEMENTS[self.dtype].bytes
        channels = problem.shape(tensor)[1] // problem.groups
        pitch = round_up(channels, self.pitch_multiple)
        width = round_up(pitch * prod(axis.taps for axis in axes), self.width_bytes // size)
        as_it_is = always_equal(width, channels) and self.dtype == problem.dtype and all(axis.is_plain for axis in axes)
        is_fit = self.is_planar or (problem.channels_last and alignment(problem, tensor) * size % VECTOR_BYTES == 0)
        moves = self.copies_moving and problem.view_of(tensor).device_offset
        is_copied = not self.is_gathered and (moves or not (as_it_is and is_fit))
        return Rows(problem, tensor, tuple(axes), pitch, width, self.dtype, is_copied)

    @property
    def out_tensor(self) -> str:
        return "x" if self.problem.op == "dgrad" else "y"

    @cached_property
    def rows(self) -> int:
        return self.problem.n * prod(axis.rows for axis in self.axes)

    @cached_property
    def columns(self) -> int:
        return self.problem.shape(self.out_tensor)[1] // self.problem.groups

    @cached_property
    def taps(self) -> int:
        return prod(axis.taps for axis in self.axes)

    @cached_property
    def used_taps(self) -> int:
        """By all phases together."""
        return prod(sum(map(axis.taps_of, range(axis.phases))) for axis in self.axes)

    @cached_property
    def phases(self) -> int:
        return prod(axis.phases for axis in self.axes)

    @cached_property
    def is_pointwise(self) -> bool:
        """Then the source is already the matrix."""
        return not self.is_gathered and self.source.is_matrix and all(axis.is_plain for axis in self.axes)

    @cached_property
    def filter_bytes(self) -> int:
        """Of the filters as [group, phase, column, tap, part, width]; 0 if that is how the caller has them."""
        p, source = self.problem, self.source
        is_dense = always_equal(source.pitch, source.channels)
        is_dense &= always_equal(source.width * self.taps, source.channels * p.taps)
        is_in_order = p.op == "fprop" and (p.channels_last or always_equal(p.taps, 1)) and self.dtype == p.dtype
        if p.op == "wgrad" or (is_dense and is_in_order):
            return 0
        return self.filter_elements * self.parts * ELEMENTS[self.dtype].bytes

    @property
    def filter_elements(self) -> int:
        return self.problem.groups * self.phases * self.columns * self.taps * self.source.width

    @cached_property
    def run(self) -> int:
        """How many outputs one aligned store may hold: neighbouring columns, or rows when channels come first."""
        p, most, inner = self.problem, max(1, VECTOR_BYTES // ELEMENTS[self.problem.out_dtype].bytes), self.axes[2]
        if p.channels_last:
            return gcd(most, alignment(p, self.out_tensor))
        if self.tile_width:
            most = common_factor(most, self.tile_width, inner.out_size)
        if self.out_is_dense:
            return common_factor(most, prod(axis.out_size for axis in self.axes))
        outer = p.strides(self.out_tensor)[: 2 if self.is_planar else -1]
        return common_factor(most, inner.rows, inner.out_size, *outer) if always_equal(inner.phases, 1) else 1

    @property
    def out_is_dense(self) -> bool:
        """Whether the rows are the output's pixels, in order and evenly spaced."""
        is_whole = all(always_equal(axis.rows, axis.out_size) and always_equal(axis.phases, 1) for axis in self.axes)
        return is_whole and not self.problem.view_of(self.out_tensor).row_pitch

    def unmet_limit(self) -> str | None:
        """Rows and coordinates are 32-bit; addresses are not."""
        p, tensors = self.problem, [self.source, *[self.gradient] * (self.problem.op == "wgrad")]
        if exceeds(maximum(self.rows, p.n * prod(axis.size for axis in self.axes)), _MOST_INDICES):
            return "fewer than 2^31 pixels"
        if any(exceeds(abs(axis.origin) + axis.rows * axis.stride + axis.reach, _MOST_INDICES) for axis in self.window):
            return "padded axes shorter than 2^31"
        if any(exceeds(rows.copy_bytes // p.n, 4 * _MOST_INDICES) for rows in tensors):
            return "a copy of one image to be under 8 GiB"
        # A tile pads narrow filters to several times their size, and wide ones to the next multiple of 64.
        columns, width = self.columns, self.source.width
        padded = minimum(4 * columns * width, round_up(columns, 64) * round_up(width, 64))
        if exceeds(p.groups * self.phases * self.taps * padded, _MOST_INDICES):
            return "smaller filters"
        return None

    @property
    def has_oversized_copy(self) -> bool:
        """Padding or folding a few channels multiplies a tensor's size, which a large one has no room for."""
        largest = max(self.source.copy_bytes, self.gradient.copy_bytes if self.problem.op == "wgrad" else 0)
        return largest > max(_MOST_COPY_BYTES, 2 * self.problem.bytes)

    @cached_property
    def shape(self) -> GemmShape:
        p, tensor = self.problem, self.out_tensor
        strides = (self.source.strides, p.strides(tensor), strides_of(p.shape(tensor), p.channels_last))
        source, out, residual = map(Strides.of, strides)
        sizes = (p.n, p.groups, self.source.width, self.rows, self.columns, self.taps, self.phases)
        return GemmShape(source, out, residual, self.axes, *sizes, p.channels_last, self.run)

    @cached_property
    def filters(self) -> Filters:
        p, source = self.problem, self.source
        k, c, *spatial = p.strides("w")
        strides = Strides.of((c, k, *spatial) if p.op == "dgrad" else (k, c, *spatial))
        sizes = (p.groups, source.channels, source.pitch, source.width, self.taps, self.columns, self.phases)
        return Filters(strides, k * (p.k // p.groups), self.window, self.fold, *sizes)
