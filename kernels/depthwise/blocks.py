"""What the plans of all methods share: how blocks divide the outputs, and the constants of blocks.cuh."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil, gcd, prod
from pathlib import Path
from typing import NamedTuple

from convprof.kernel import ELEMENTS, Operands, Problem, Target, strides_of
from convprof.kernel.gemm import Box, Side, blocks_per_sm, constants, five, initializer, stride_fields


class Walk(NamedTuple):
    """As in blocks.cuh."""

    size: int = 1
    out: int = 1
    stride: int = 1
    divisor: int = 1
    origin: int = 0
    taps: int = 1
    dilation: int = 1
    tile: int = 1
    tiles: int = 1
    lead: int = 0

    def in_tiles_of(self, tile: int) -> "Walk":
        return self._replace(tile=tile, tiles=-(-self.out // tile))

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def step(self) -> int:
        """From one block's patch to the next; 0 if there is no other."""
        return self.tile * self.stride // self.divisor * (self.tiles > 1)

    def band(self, block: int, word: int = 1) -> range:
        """The starts of the fewest blocks of inputs that a block of outputs reads, as well aligned as they can be."""
        count = ceil((self.reach + self.origin % word) / block) + 1
        room = block * (count - 1) - self.reach
        start = next(self.origin // run * run for run in (8, 4, 2, 1) if run <= block and self.origin % run <= room)
        return range(start, start + count * block, block)


@dataclass(frozen=True)
class Shape:
    """A problem in the kernels' terms. `out` is the tensor that blocks divide, which wgrad only reads."""

    problem: Problem
    source: str
    out: str
    channels: int
    channels_last: bool
    walks: tuple[Walk, ...]

    @cached_property
    def multiplier(self) -> int:
        return self.problem.k // self.problem.c

    @cached_property
    def is_wgrad(self) -> bool:
        return self.problem.op == "wgrad"

    @cached_property
    def source_bytes(self) -> int:
        return ELEMENTS[self.problem.dtype].bytes

    @cached_property
    def out_bytes(self) -> int:
        return self.source_bytes if self.is_wgrad else ELEMENTS[self.problem.out_dtype].bytes

    @cached_property
    def strides(self) -> dict[str, tuple[int, ...]]:
        return {tensor: five(self.problem.strides(tensor), 0) for tensor in "xy"}

    @cached_property
    def sizes(self) -> dict[str, tuple[int, ...]]:
        return {tensor: five(self.problem.shape(tensor), 1) for tensor in "xy"}

    def offset(self, tensor: str) -> int:
        return self.problem.view_of(tensor).channel_offset * self.strides[tensor][1]

    @cached_property
    def alignments(self) -> dict[str, int]:
        """In elements: of every pixel if channels come last, else of every row."""
        inner, found = 1 if self.channels_last else 4, {}
        for tensor in "xy":
            sizes, strides = self.sizes[tensor], self.strides[tensor]
            outer = (strides[axis] for axis in range(5) if axis != inner and sizes[axis] > 1)
            found[tensor] = gcd(self.offset(tensor), sizes[inner], *outer)
        return found


@lru_cache(maxsize=256)
def shape_of(problem: Problem) -> Shape:
    p, walks = problem, [Walk()] * (3 - problem.rank)
    axes = zip(p.size, p.out_size, p.stride, p.pad, p.filter, p.dilation, p.span, strict=True)
    for size, out, stride, (before, _), taps, dilation, span in axes:
        if p.op == "dgrad":
            walks.append(Walk(out, size, 1, stride, before - span + 1, taps, dilation))
        else:
            walks.append(Walk(size, out, stride, 1, -before, taps, dilation))
    is_plane = p.k == 1 and not any(p.view_of(tensor).channels for tensor in "xy")  # the same in both layouts
    roles = ("y", "x", p.c) if p.op == "dgrad" else ("x", "y", p.k)
    return Shape(p, *roles, p.channels_last and not is_plane, tuple(walks))


@dataclass(frozen=True)
class Blocks(ABC):
    shape: Shape
    target: Target

    @property
    @abstractmethod
    def name(self) -> str:
        """Of the method."""

    @property
    @abstractmethod
    def tile(self) -> Sequence[int]:
        """A block's images, channels, and outputs on the three axes."""

    @property
    @abstractmethod
    def walks(self) -> Sequence[Walk]: ...

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """That a thread is likely to need."""

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @abstractmethod
    def header(self) -> str:
        """constants.cuh."""

    @property
    def chunks(self) -> int:
        """Of the taps, among which wgrad's blocks are divided."""
        return 1

    @property
    def function(self) -> str:
        return f"depthwise_{self.source.stem}"

    @property
    def source(self) -> Path:
        return Path(__file__).with_name(f"{self.name}{'_wgrad' * self.shape.is_wgrad}.cu")

    @cached_property
    def slabs(self) -> int:
        return ceil(self.shape.channels / self.tile[1])

    @cached_property
    def places(self) -> int:
        return ceil(self.shape.problem.n / self.tile[0]) * prod(walk.tiles for walk in self.walks)

    @cached_property
    def blocks_per_sm(self) -> int:
        return blocks_per_sm(self.target, self.threads, self.registers, self.shared_bytes)

    @cached_property
    def slices(self) -> int:
        wanted = max(1, self.target.sm_count * self.blocks_per_sm // (self.slabs * self.chunks))
        return ceil(self.places / ceil(self.places / wanted))

    @property
    def grid(self) -> int:
        return self.slabs * (self.slices * self.chunks if self.shape.is_wgrad else self.places)

    def box(self, tensor: str, extents: Sequence[int], pitches: Sequence[int]) -> Box:
        shape, is_source = self.shape, tensor == self.shape.source
        steps = [gcd(walk.step, walk.lead) if is_source else walk.tile * (walk.tiles > 1) for walk in self.walks]
        steps = [self.tile[0] * (shape.problem.n > self.tile[0]), self.tile[1] * (self.slabs > 1), *steps]
        each = zip(range(5), shape.sizes[tensor], shape.strides[tensor], extents, pitches, steps, strict=True)
        size = shape.source_bytes if is_source else shape.out_bytes
        return Box.of([Side(*side) for side in each], shape.channels_last, size, shape.offset(tensor))

    def header_with(self, values: Mapping[str, int], strides: Sequence[Sequence[int]], boxes: Mapping[str, Box]) -> str:
        """`strides` are those of the source and of out, wherever threads find them."""
        shape = self.shape
        own = {"images": shape.problem.n, "channels": shape.channels, "tile_images": self.tile[0], "slab": self.tile[1]}
        own |= {"channels_last": shape.channels_last, "multiplier": shape.multiplier, "flipped": shape.out == "x"}
        own |= {"threads": self.threads, "blocks_per_sm": self.blocks_per_sm, "slices": self.slices}
        residual = strides_of(shape.sizes[shape.out], shape.channels_last)
        named = zip(("SOURCE", "OUT", "RESIDUAL"), (*strides, residual), strict=True)
        macros = {f"{name}_STRIDES": f"(Strides{initializer(stride_fields(tuple(each)))})" for name, each in named}
        macros |= {name: f"(Walk{initializer(walk)})" for name, walk in zip("DHW", self.walks, strict=True)}
        return constants(own | dict(values), macros) + "".join(box.text(name) for name, box in boxes.items())


def arguments(operands: Operands) -> bytes:
    """`Operands` in blocks.cuh."""
    return operands.pointers("a", "b", "out", "bias", "residual", "a_offset", "b_offset", "out_offset", "workspace")
