"""Plans the `loops` method, whose filter, stride and padding can be dynamic. loops.cu defines the terms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil, prod
from pathlib import Path
from typing import Annotated, Any, Self

from convprof.kernel import DYNAMIC_FIELDS, Config, Operands, Problem, common_factor, strides_of, types_header

from ..shared.hardware import Hardware
from ..shared.planning import Arguments, DeviceFunction, Plan
from ..shared.structs import I64, FastDivisor, Pointer, Struct, constants
from .blocks import Shape, shape_of

_GEOMETRY = ("filter", "stride", "pad")
_COMMON_TAPS, _COMMON_STRIDES = (3, 5, 7), (1, 2)
_THREADS = 128
_MOST_VECTOR = 4


def with_fixed_geometry(problem: Problem) -> list[Problem]:
    """The other methods are faster, so they take the stated geometry, and the usual square filters of images."""
    if not (varying := [name for name in _GEOMETRY if name in problem.dynamic]) or problem.op == "wgrad":
        return []
    found = [stated := replace(problem, dynamic=tuple(name for name in problem.dynamic if name not in varying))]
    for taps, stride in product(_COMMON_TAPS, _COMMON_STRIDES) if problem.rank == 2 else ():
        changes: dict[str, Any] = {"filter": (taps, taps), "stride": (stride, stride)}
        common = replace(stated, **{name: value for name, value in changes.items() if name in varying})
        found.append(
            replace(common, pad=tuple((span // 2,) * 2 for span in common.span)) if "pad" in varying else common
        )
    return [each for each in dict.fromkeys(found) if min(each.out_size) > 0]


@dataclass(frozen=True, slots=True)
class LoopAxis(Struct):
    """As `ConvAxis`, with the strides of the tensors."""

    source_stride: I64
    out_stride: I64
    residual_stride: I64
    size: int
    out: int
    stride: int
    divisor: FastDivisor
    origin: int
    taps: int
    dilation: int
    threads: FastDivisor


@dataclass(frozen=True, slots=True)
class Loops(Struct):
    images: LoopAxis
    channels: LoopAxis
    axes: Annotated[Sequence[LoopAxis], 3]
    filters: int


@dataclass(frozen=True, slots=True)
class LoopPointers(Struct):
    source: Annotated[int, Pointer("const In", "a")]
    weights: Annotated[int, Pointer("const float", "prepared")]
    out: Annotated[int, Pointer("Out", "out")]
    bias: Annotated[int, Pointer("const Bias", "bias")]
    residual: Annotated[int, Pointer("const Out", "residual")]
    source_offset: Annotated[int, Pointer("const i64", "a_offset")]
    out_offset: Annotated[int, Pointer("const i64", "out_offset")]


@dataclass(frozen=True)
class LoopsPlan(Plan):
    strip: int

    ops = ("fprop", "dgrad")
    dynamic_fields = DYNAMIC_FIELDS
    source = Path(__file__).with_name("loops.cu")
    function = "depthwise_loops"
    structs = (Loops, LoopPointers)
    threads = _THREADS

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        return (cls(problem, hardware, strip) for strip in (8, 4) if with_fixed_geometry(problem))

    @classmethod
    def serves(cls, problem: Problem, config: Config) -> bool:
        return bool(config["method"] == "loops")

    @property
    def config(self) -> dict[str, Any]:
        return {"method": "loops"} | super().config

    def estimate_clocks(self) -> float:
        axis = self.shape.axes[self.order[2]]
        return ceil(axis.out / self.strip) * (self.strip + 2)

    @property
    def shape(self) -> Shape:
        return shape_of(self.problem)

    @property
    def order(self) -> tuple[int, int, int]:
        """Of the depth, the height and the width. Strips lie along the last."""
        return (0, 2, 1) if self.problem.rank > 1 else (0, 1, 2)

    @cached_property
    def vector(self) -> int:
        shape = self.shape
        return (
            common_factor(_MOST_VECTOR, *shape.alignments.values())
            if shape.channels_last and shape.multiplier == 1
            else 1
        )

    @cached_property
    def loops(self) -> Loops:
        shape = self.shape
        residual = strides_of(shape.sizes[shape.out], shape.channels_last)
        images, channels, *spatial = zip(shape.strides[shape.source], shape.strides[shape.out], residual, strict=True)
        axes = []
        for index, outputs in zip(self.order, (1, 1, self.strip), strict=True):
            each = shape.axes[index]
            walk = (each.stride, each.divisor, each.origin, each.taps, each.dilation)
            axes.append(LoopAxis(*spatial[index], each.size, each.out, *walk, ceil(each.out / outputs)))
        whole = ((images, self.problem.n), (channels, shape.channels // self.vector))
        first, second = (LoopAxis(*strides, 1, 1, 1, 1, 0, 1, 1, threads) for strides, threads in whole)
        return Loops(first, second, axes, self.problem.k)

    @property
    def all_threads(self) -> int:
        return prod(axis.threads for axis in (self.loops.images, self.loops.channels, *self.loops.axes))

    @property
    def grid(self) -> int:
        return ceil(self.all_threads / _THREADS)

    @property
    def preparing(self) -> Sequence[DeviceFunction]:
        return [_Weights(self)]

    def headers(self) -> dict[str, str]:
        shape, values = self.shape, self.values_of("strip", "vector", "threads", "all_threads")
        values |= {"channels_last": shape.channels_last, "multiplier": shape.multiplier, "flipped": shape.out == "x"}
        return {"constants.cuh": constants(values, {"LOOPS": self.loops.constant()}), **types_header(self.problem)}

    def arguments(self, operands: Operands) -> Arguments:
        return [LoopPointers.pointing_to(operands)]


@dataclass(frozen=True, slots=True)
class Weights(Struct):
    filters: Annotated[int, Pointer("const FROM", "b")]
    weights: Annotated[int, Pointer("float", "prepared")]
    count: int
    flipped: bool
    taps: Annotated[Sequence[int], 3]
    tap_strides: Annotated[Sequence[int], 3]


@dataclass(frozen=True)
class _Weights(DeviceFunction):
    plan: LoopsPlan

    source = Path(__file__).with_name("loops_weights.cu")
    function = "depthwise_weights"
    structs = (Weights,)
    threads = _THREADS
    starts_early = False

    @property
    def prepared_bytes(self) -> int:
        return 4 * self.plan.problem.k * self.plan.problem.taps

    @property
    def grid(self) -> int:
        return ceil(self.prepared_bytes / (4 * _THREADS))

    def headers(self) -> dict[str, str]:
        return {"constants.cuh": constants({}, {"FROM": self.plan.problem.dtype})}

    def arguments(self, operands: Operands) -> Arguments:
        shape, order = self.plan.shape, self.plan.order
        taps = [axis.taps for axis in shape.axes]
        walk = {"taps": [taps[index] for index in order], "tap_strides": [prod(taps[index + 1 :]) for index in order]}
        return [Weights.pointing_to(operands, count=shape.problem.k, flipped=shape.out == "x", **walk)]
