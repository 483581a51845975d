"""Takes every valid problem on every architecture, with CUDA cores. direct.cu says how each op becomes a GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod
from pathlib import Path
from typing import Annotated, Self

from convprof.kernel import (
    DYNAMIC_FIELDS,
    ROLES,
    Operands,
    Problem,
    Tensor,
    is_fixed,
    maximum,
    minimum,
    most,
    types_header,
    typical,
)

from ..shared.family import Family
from ..shared.hardware import Hardware
from ..shared.planning import Arguments, DeviceFunction, Plan
from ..shared.split_k import Reducer, Reduction
from ..shared.structs import I64, Pointer, Struct, constants

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale", "scalars", "dynamic", "statistics")
DETERMINISTIC = True
PRIORITY = -1
ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")

_TILE = 64
_DEPTH = 16
_FEWEST_TILED_COLUMNS = 3
_FEWEST_STEPS_TO_SPLIT = 256
_BLOCKS_PER_SM = 4

_Three = Annotated[Sequence[I64], 3]
_Four = Annotated[Sequence[I64], 4]


@dataclass(frozen=True, slots=True)
class IndexSpace(Struct):
    """The rows or the steps of the GEMM. An index has four digits: three spatial ones, and then the image for pixels or
    the channel for taps.
    """

    count: I64
    extent: _Four
    scale: _Three  # the position in `gathered` is digit · scale + origin, summed over the row and the step
    origin: _Three
    gathered_stride: I64  # of the fourth digit
    stride: _Four  # for rows, in `out`; for steps, in `dense`


@dataclass(frozen=True, slots=True)
class Shape(Struct):
    rows: IndexSpace
    steps: IndexSpace
    residual_rows: IndexSpace  # `rows` with the residual's strides
    columns: I64
    groups: I64
    steps_per_split: I64
    size: _Three  # of `gathered`, as are the next two
    stride: _Three
    divisor: _Three
    gathered_group: I64  # this and the rest are strides
    dense_group: I64
    out_group: I64
    dense_column: I64
    out_column: I64
    residual_column: I64


@dataclass(frozen=True, slots=True)
class Pointers(Struct):
    gathered: Annotated[int, Pointer("const In", "a")]
    dense: Annotated[int, Pointer("const In", "b")]
    out: Annotated[int, Pointer("Out", "out")]
    bias: Annotated[int, Pointer("const Bias", "bias")]
    residual: Annotated[int, Pointer("const Out", "residual")]
    gathered_offset: Annotated[int, Pointer("const i64", "a_offset")]
    dense_offset: Annotated[int, Pointer("const i64", "b_offset")]
    out_offset: Annotated[int, Pointer("const i64", "out_offset")]
    partials: Annotated[int, Pointer("Sum", "workspace")]


class DirectPlan(Plan):
    source = Path(__file__).with_name("direct.cu")
    structs = (Shape, Pointers, Reduction)
    threads = 256
    starts_early = False
    dynamic_fields = DYNAMIC_FIELDS

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> list[Self]:
        return [cls(problem, hardware)]

    def estimate_clocks(self) -> float:
        """There is only one plan, so nothing is ranked."""
        return 0

    @cached_property
    def _columns(self) -> int:
        return (self.problem.c if self.problem.op == "dgrad" else self.problem.k) // self.problem.groups

    @cached_property
    def _outputs(self) -> int:
        return prod(self.problem.shape(ROLES[self.problem.op][2]))

    @property
    def function(self) -> str:
        return "tiled" if typical(self._columns) >= _FEWEST_TILED_COLUMNS else "single"

    @cached_property
    def _blocks(self) -> int:
        if self.function == "single":
            return ceil(self._outputs / self.threads)
        rows = self._outputs // self._columns // self.problem.groups
        return ceil(rows / _TILE) * self.problem.groups * ceil(self._columns / _TILE)

    @cached_property
    def _steps_per_split(self) -> int:
        terms = self.problem.terms
        splits = minimum(_BLOCKS_PER_SM * self.hardware.sm_count // self._blocks, terms // _FEWEST_STEPS_TO_SPLIT)
        return ceil(terms / (maximum(1, splits) * _DEPTH if typical(splits) > 1 else _DEPTH)) * _DEPTH

    @property
    def grid(self) -> tuple[int, int]:
        """Either every shape of a dynamic problem is split, or none is."""
        splits = ceil(self.problem.terms / self._steps_per_split)
        return self._blocks, splits if is_fixed(splits) else maximum(2, splits) if typical(splits) > 1 else 1

    @property
    def after(self) -> Sequence[DeviceFunction]:
        splits = self.grid[1]
        return [_Reducer(self.problem, self.hardware, splits, self._outputs, self)] if splits > 1 else []

    def headers(self) -> dict[str, str]:
        problem = self.problem
        axes = zip(problem.size, problem.pad, problem.span, strict=True)
        reach = (size + sum(map(abs, pad)) + span for size, pad, span in axes)
        largest_index = maximum(*(problem.shape(tensor)[0] * problem.strides(tensor)[0] for tensor in "xwy"), *reach)
        values = {"tile": _TILE, "depth": _DEPTH, "threads": self.threads}
        values |= {
            "wgrad": problem.op == "wgrad",
            "divides": problem.op == "dgrad" and max(map(most, problem.stride)) > 1,
        }
        macros = {"INDEX": "int" if most(largest_index) < 2**30 else "i64"}
        return {"constants.cuh": constants(values, macros), **types_header(problem)}

    def arguments(self, operands: Operands) -> Arguments:
        return [self._shape(operands), Pointers.pointing_to(operands)]

    def _shape(self, operands: Operands) -> Shape:
        problem, a, b, out = self.problem, operands.a, operands.b, operands.out
        c, k = problem.c // problem.groups, problem.k // problem.groups
        before, divisor = [pair[0] for pair in problem.pad], [1] * problem.rank
        if problem.op == "dgrad":
            rows = _index_space(out, 0, problem.n, [1] * problem.rank, before, a.strides[0])
            steps = _index_space(b, 0, k, [-each for each in problem.dilation], [], a.strides[1])
            divisor = list(problem.stride)
            strides = (k * a.strides[1], k * b.strides[0], c * out.strides[1], b.strides[1], out.strides[1])
        else:
            y, w = (out, b) if problem.op == "fprop" else (b, out)
            pixels = _index_space(y, 0, problem.n, problem.stride, [-each for each in before], a.strides[0])
            taps = _index_space(w, 1, c, problem.dilation, [], a.strides[1])
            rows, steps = (pixels, taps) if problem.op == "fprop" else (taps, pixels)
            dense, stored = (w.strides[0], y.strides[1]) if problem.op == "fprop" else (y.strides[1], w.strides[0])
            strides = (c * a.strides[1], k * dense, k * stored, dense, stored)
        gathered = (_three(a.shape[2:], 1), _three(a.strides[2:], 0), _three(divisor, 1))
        residual = operands.residual or out
        spaces = (rows, steps, _index_space(residual, 0, residual.shape[0], [], [], 0))
        counts = (self._columns, problem.groups, self._steps_per_split)
        return Shape(*spaces, *counts, *gathered, *strides, residual.strides[1])


@dataclass(frozen=True)
class _Reducer(Reducer):
    """The split-K reducer. It is compiled from direct.cu, because it applies the epilogue."""

    plan: DirectPlan

    source, structs = DirectPlan.source, DirectPlan.structs
    function = "reduce"

    @property
    def scalars(self) -> int:
        return self.plan.scalars

    def headers(self) -> dict[str, str]:
        return self.plan.headers()

    def destination(self, operands: Operands) -> Arguments:
        return self.plan.arguments(operands)


def _three(axes: Sequence[int], absent: int) -> list[int]:
    return [absent] * (3 - len(axes)) + list(axes)


def _index_space(
    tensor: Tensor, axis: int, extent: int, scale: Sequence[int], origin: Sequence[int], gathered_stride: int
) -> IndexSpace:
    """The space of the spatial axes of `tensor`, and of the first `extent` indices of its `axis`."""
    extents = [*_three(tensor.shape[2:], 1), extent]
    strides = [*_three(tensor.strides[2:], 0), tensor.strides[axis]]
    return IndexSpace(prod(extents), extents, _three(scale, 0), _three(origin, 0), gathered_stride, strides)


FAMILY = Family([DirectPlan], lambda problem, target: None, if_nothing_fits="", quick_configs=1)
configs, build, bind = FAMILY.configs, FAMILY.build, FAMILY.bind
