"""A block's part of a tensor, and where it lies in shared memory. box.cuh moves it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Annotated

from convprof.kernel import always_equal, common_factor, is_fixed, most

from .gemm import Axes
from .structs import I64, Struct


@dataclass(frozen=True, slots=True)
class Side(Struct):
    axis: int  # of n, c, d, h, w
    size: int  # of the tensor
    stride: I64
    extent: int  # of the box
    pitch: int  # in shared memory
    start_multiple: int  # of every block's first coordinate; 0 if that is 0
    scale: int = 1  # of the coordinate, once inner sides are merged into this one


def five(values: Axes, absent: int) -> Axes:
    """A shape or strides, with three spatial axes."""
    return (*values[:2], *[absent] * (5 - len(values)), *values[2:])


@dataclass(frozen=True, slots=True)
class Box(Struct):
    sides: Annotated[Sequence[Side], 5]  # in the order of the tensor's memory
    run: int  # elements in one access

    @classmethod
    def of(cls, sides: Sequence[Side], channels_last: bool, element_bytes: int, offset: int = 0) -> "Box":
        """`offset` is that of the tensor from an aligned address, in elements."""
        ordered = [sides[axis] for axis in ((0, 2, 3, 4, 1) if channels_last else range(5))]
        while len(ordered) > 1 and _can_merge(*ordered[-2:]):
            inner, outer = ordered.pop(), ordered.pop()
            scaled = (outer.size, outer.extent, outer.start_multiple, 1)
            size, extent, multiple, scale = (each * inner.size for each in scaled)
            ordered.append(
                replace(inner, axis=outer.axis, size=size, extent=extent, start_multiple=multiple, scale=scale)
            )
        *outers, inner = ordered
        run = common_factor(max(1, 16 // element_bytes), offset, inner.size, inner.extent, inner.start_multiple)
        for side in outers:
            run = common_factor(
                run, side.stride * (most(side.size) > 1), side.pitch * (side.extent > 1 and inner.pitch == 1)
            )
        return cls((*[Side(0, 1, 0, 1, 0, 0, scale=0)] * (5 - len(ordered)), *ordered), run)

    @property
    def accesses(self) -> int:
        return prod(side.extent for side in self.sides) // self.run

    def text(self, name: str) -> str:
        """A type with this box. `box` is always a constant, and so lacks the sizes and strides of a dynamic shape."""
        sides = [side if is_fixed(side.size, side.stride) else replace(side, size=0, stride=0) for side in self.sides]
        bodies = {"constexpr Box box": replace(self, sides=sides), "__forceinline__ Box placed": self}
        functions = (f"__device__ static {head}() {{ return {box.constant()}; }}" for head, box in bodies.items())
        return f"struct {name} {{ {' '.join(functions)} }};\n"


def _can_merge(outer: Side, inner: Side) -> bool:
    is_whole = always_equal(inner.extent, inner.size) and not inner.start_multiple and inner.pitch == 1
    is_dense = always_equal(outer.size, 1) or always_equal(outer.stride, inner.size)
    is_short = most(outer.size * inner.size) < 2**30
    return is_whole and is_dense and (outer.extent == 1 or outer.pitch == inner.size) and is_short
