"""The method of planes_wgrad.cu: its tilings, the copy of a dy that TMA cannot read, and their cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, gcd, prod
from pathlib import Path
from typing import Annotated, Any, Self

from convprof.kernel import ELEMENTS, Operands, Problem, Tensor

from ..shared import wgmma
from ..shared.gemm import VECTOR_BYTES, Axis, Gemm, alignment, round_up
from ..shared.hardware import Hardware
from ..shared.packing import BUFFER_ALIGNMENT
from ..shared.planning import Arguments, DeviceFunction, even_share
from ..shared.split_k import Parts
from ..shared.structs import Pointer, Strides, Struct, constants
from . import tensor_maps
from .lines import Lines, LinesPlan, unit_of
from .load_modes import PLANES_DTYPES, LoadMode, gemm_of
from .wgrad_plan import Pointers, SplitPlan

_MODE = LoadMode(planes=True)
_MOST_BANDS = 5
_MOST_FILTERS_TO_STACK, _MOST_COLUMNS = 64, 256
_MOST_INTERLEAVED_CHANNELS = 8  # of a channels-last x; with more, its pixels meet in the banks of shared memory
_MOST_FRAGMENTS = 32  # of a consumer in a step
_CHANNELS_A_THREAD = 8


@dataclass(frozen=True, slots=True)
class PlanesCopy(Struct):
    source: Strides
    axes: Annotated[Sequence[Axis], 3]
    pixels: int
    pitch: int
    channels: int


@dataclass(frozen=True, slots=True)
class PlanesPointers(Struct):
    source: Annotated[int, Pointer("const Element", "b")]
    offset: Annotated[int, Pointer("const i64", "b_offset")]
    to: Annotated[int, Pointer("Element", "workspace")]


@dataclass(frozen=True)
class PackPlanes(DeviceFunction):
    """Copies dy into the workspace, as one image that has all the pixels."""

    gemm: Gemm

    source = Path(__file__).with_name("pack_planes.cu")
    function = "pack_planes"
    structs = (PlanesCopy, PlanesPointers)
    threads = 256

    @property
    def _pitch(self) -> int:
        return round_up(self.gemm.rows, 64)

    @property
    def _blocks_across(self) -> int:
        return ceil(self.gemm.rows / self.threads)

    @property
    def grid(self) -> int:
        return self._blocks_across * ceil(self.gemm.problem.k / _CHANNELS_A_THREAD)

    @property
    def workspace_bytes(self) -> int:
        return round_up(self.gemm.problem.k * self._pitch * ELEMENTS[self.gemm.dtype].bytes, BUFFER_ALIGNMENT)

    def headers(self) -> dict[str, str]:
        gemm, values = self.gemm, {"blocks_across": self._blocks_across, "channels": _CHANNELS_A_THREAD}
        copy = PlanesCopy(gemm.shape.out, gemm.axes, gemm.rows, self._pitch, gemm.problem.k)
        return {"constants.cuh": constants(values, {"Element": gemm.dtype, "SHAPE": copy.constant()})}

    def arguments(self, operands: Operands) -> Arguments:
        return [PlanesPointers.pointing_to(operands)]

    def passed_on(self, operands: Operands) -> Operands:
        k, pitch = self.gemm.problem.k, self._pitch
        copy = Tensor(operands.workspace, (1, k, self.gemm.rows), (k * pitch, pitch, 1), self.gemm.dtype, "cuda")
        return replace(operands, b=copy, b_offset=None, workspace=operands.workspace + self.workspace_bytes)


@dataclass(frozen=True)
class PlanesWgradPlan(LinesPlan, SplitPlan):
    """planes_wgrad.cu explains the terms."""

    depth: int = 64
    stack: int = 1

    source = Path(__file__).with_name("planes_wgrad.cu")
    structs = (Lines, Parts, Pointers)

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        probe = cls(problem, hardware, _MODE, 64, 64, 1)
        for stack in probe._stacks if probe._can_read else ():
            deepest = (plan._deepest() for plan in dict.fromkeys(replace(probe, stack=stack)._tilings()))
            yield from (each for plan in deepest if plan.fits for each in plan._divided())

    @property
    def _stacks(self) -> Sequence[int]:
        """With few filters, loading x takes longer than multiplying it, unless it serves several taps at once."""
        problem, taps = self.problem, self.problem.filter[0]
        is_thin = self.gemm.columns <= _MOST_FILTERS_TO_STACK and 1 < taps <= _MOST_COLUMNS // 8
        is_shift = problem.rank > 1 and problem.stride[0] == 1 and not (problem.channels_last or self._copies_dy)
        is_aligned = prod(problem.out_size[1:]) * self.element_bytes % VECTOR_BYTES == 0
        return (1, taps) if is_thin and is_shift and is_aligned else (1,)

    @cached_property
    def gemm(self) -> Gemm:
        """Without the taps that are stacked."""
        problem = self.problem
        if self.stack > 1:
            problem = replace(problem, filter=(1, *problem.filter[1:]), pad=((0, 0), *problem.pad[1:]))
        return gemm_of(problem, self.mode)

    @property
    def _tile_filters(self) -> int:
        return self.tile_n // self.stack

    @property
    def _can_read(self) -> bool:
        problem, (strides, axes) = self.problem, self._source
        if problem.dtype not in PLANES_DTYPES or not unit_of(axes[2], strides, self.element_bytes):
            return False
        if not problem.channels_last:
            return True
        is_packed = problem.c <= _MOST_INTERLEAVED_CHANNELS and not problem.view and problem.dilation[-1] == 1
        return is_packed and problem.groups == 1 and self.element_bytes == 2 and alignment(problem, "y") % 8 == 0

    def _tilings(self) -> Iterator[Self]:
        for consumers in (1, 2, 3):
            for bands in range(1, 2 if consumers == 1 else _MOST_BANDS + 1):
                for most in (each for each in (64, 128, 192, _MOST_COLUMNS) if each >= 8 * self.stack):
                    tile_m = 64 * bands * consumers
                    tile_n = self.stack * round_up(even_share(self.gemm.columns, most // self.stack // 8 * 8), 8)
                    plan = replace(self, tile_m=tile_m, tile_n=tile_n, consumers=consumers)
                    is_filled = tile_m - 64 * consumers < even_share(self._elements, tile_m)
                    if is_filled and plan.accumulator_registers + 2 * bands <= plan.most_accumulators + 2:
                        yield plan

    def _deepest(self) -> Self:
        """Of the depths that fit, the one that pads a sheet least, and of those the largest."""
        row = 128 // self.element_bytes
        plans = [plan for rows in (4, 2, 1) if (plan := replace(self, depth=rows * row)).fits and plan.stages > 3]
        return min(plans, key=lambda plan: round(plan._padding, 1), default=replace(self, depth=row))

    @property
    def _padding(self) -> float:
        return self.steps * self.depth / self.gemm.rows

    @property
    def fits(self) -> bool:
        return self.lines_fit and self.stages >= 3 and self._slices * self._bands <= _MOST_FRAGMENTS

    @property
    def _slices(self) -> int:
        return self.depth * self.element_bytes // 32

    @property
    def _bands(self) -> int:
        return self.tile_m // 64 // self.consumers

    @cached_property
    def _source(self) -> tuple[Strides, Sequence[Axis]]:
        """A channels-last x is taken for one channel, whose pixels and taps are all the elements of a row."""
        problem, (*outer, inner) = self.problem, self.gemm.axes
        strides, c = Strides.of(problem.strides("x")), problem.c
        if not problem.channels_last:
            return strides, self.gemm.axes
        wide = replace(
            inner, size=inner.size * c, stride=inner.stride * c, origin=inner.origin * c, taps=inner.taps * c
        )
        return replace(strides, channel=0, axis=(*strides.axis[:2], 1)), (*outer, wide)

    @property
    def _elements(self) -> int:
        """Of a filter, for each tap that is stacked."""
        return self.problem.c // self.problem.groups * self.problem.taps // self.stack

    @cached_property
    def _copies_dy(self) -> bool:
        problem, view = self.problem, self.problem.view_of("y")
        is_aligned = prod(problem.out_size) * self.element_bytes % VECTOR_BYTES == 0
        return not problem.channels_last and bool(view.row_pitch or view.device_offset or not is_aligned)

    @property
    def _sheets(self) -> int:
        return 1 if self._copies_dy or self.problem.channels_last else self.problem.n

    @property
    def sheet_steps(self) -> int:
        return ceil(self.gemm.rows // self._sheets / self.depth)

    @property
    def steps(self) -> int:
        return self._sheets * self.sheet_steps

    @cached_property
    def lines(self) -> Lines:
        _, axes = self._source
        taps = prod(axis.taps for axis in axes)
        whole = self._elements // taps
        reached = ceil(((taps - gcd(taps, self.tile_m)) * (self._elements > self.tile_m) + self.tile_m) / taps)
        shape = (self.problem.n // self._sheets, self.depth, 1, (reached, whole), taps // axes[2].taps)
        return self.lay_out(self._source, *shape, skew_bytes=16 if axes[2].taps == 1 else 32)

    @property
    def before(self) -> Sequence[DeviceFunction]:
        return [PackPlanes(self.gemm)] * self._copies_dy

    @property
    def accumulator_registers(self) -> int:
        return self._bands * self.tile_n // 2

    @property
    def _dy_bytes(self) -> int:
        return round_up(self.tile_n, 64 if self.problem.channels_last else 8) * self.depth * self.element_bytes

    @property
    def stage_bytes(self) -> int:
        return self.x_bytes + self._dy_bytes

    @cached_property
    def parts(self) -> Parts:
        tiles = ceil(self.gemm.columns / self._tile_filters), ceil(self._elements / self.tile_m)
        division = (self._tile_filters, self.stack * self.tile_m), tiles, self.steps, self._blocks(tiles, self.steps)
        problem, channels = self.problem, self.problem.c // self.problem.groups
        if self.stack == 1:
            return Parts.of(self._flat(channels * problem.taps, (1, 1)), *division, 8)
        # The rows are in the order [channel, inner tap], as if those taps were the channels of a folded axis.
        inner = problem.taps // self.stack
        parts = Parts.of(self._flat(inner, (self.stack, channels)), *division, self.tile_m, self.stack)
        strides = Strides(channels * problem.taps, 1, (0, inner, problem.taps))
        return replace(parts, filters=replace(parts.filters, strides=strides))

    def _flat(self, channels: int, taps: tuple[int, int]) -> Gemm:
        """That of a layer whose filters have as many elements as this one's, in another shape."""
        p, ones = self.problem, (1, 1)
        walk: dict[str, Any] = {"size": taps, "filter": taps, "stride": ones, "dilation": ones, "pad": ((0, 0),) * 2}
        return Gemm(
            replace(p, c=p.groups * channels, layout="nhwc", output_pad=(0, 0), view=None, **walk),
            p.dtype,
            fold=int(self.stack > 1),
        )

    def headers(self) -> dict[str, str]:
        is_transposed = self.problem.channels_last
        values = self.values_of("tile_n", "sheet_steps", "stack") | {"dy_transposed": is_transposed}
        row = prod(self.problem.out_size[1:]) * (self.stack > 1)
        values |= {"first_shift": -self.problem.pad[0][0] * row, "tap_shift": self.problem.dilation[0] * row}
        instruction = wgmma.header(self.gemm.dtype, self.tile_n, (False, is_transposed), a_in_registers=True)
        return self.headers_with(values, {}, instruction)

    def arguments(self, operands: Operands) -> Arguments:
        if self.problem.channels_last:
            return [tensor_maps.pixel_rows(operands.b, False, self.depth), Pointers.pointing_to(operands)]
        return [tensor_maps.planes(operands.b, self._tile_filters), Pointers.pointing_to(operands)]

    @property
    def copy_clocks(self) -> float:
        return sum(each.workspace_bytes / self.costs.copy_rate + self.costs.launch_clocks for each in self.before)

    def _step_clocks(self, blocks: int) -> float:
        inner = self.lines.axes[2]
        loads = 4 if self.element_bytes == 4 or inner.taps == inner.stride == 1 else 8
        step = self.step_clocks(self.tile_m // 64 * self._slices, loads, self._dy_bytes, blocks)
        return step * (self.costs.lone_slowdown if self.consumers == 1 else 1)
