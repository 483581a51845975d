"""What all the depthwise methods share: tiles, generated constants and the cost model. blocks.cuh defines the terms."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, gcd, prod
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from convprof.kernel import (
    ELEMENTS,
    Config,
    Operands,
    Problem,
    always_equal,
    common_factor,
    most,
    strides_of,
    types_header,
)

from ..shared.boxes import Box, Side, five
from ..shared.hardware import DepthwiseCosts, Hardware
from ..shared.planning import Arguments, DeviceFunction, OccupancyPlan, even_share, overlapped
from ..shared.split_k import WgradReducer
from ..shared.structs import Divisor, Pointer, Strides, Struct, constants

MOST_SPAN = 200  # the most inputs that a thread's loads span along an axis
MOST_THREADS = 512
_MOST_REGISTERS = 248
_FEWEST_BAND_TAPS = 5


@dataclass(frozen=True, slots=True)
class Pointers(Struct):
    source: Annotated[int, Pointer("const In", "a")]
    other: Annotated[int, Pointer("const In", "b")]  # the filters, or dy for wgrad
    out: Annotated[int, Pointer("Out", "out")]
    bias: Annotated[int, Pointer("const Bias", "bias")]
    residual: Annotated[int, Pointer("const Out", "residual")]
    source_offset: Annotated[int, Pointer("const i64", "a_offset")]
    other_offset: Annotated[int, Pointer("const i64", "b_offset")]
    out_offset: Annotated[int, Pointer("const i64", "out_offset")]
    partials: Annotated[int, Pointer("float", "workspace")]


@dataclass(frozen=True, slots=True)
class ConvAxis(Struct):
    """One spatial axis. Output o and tap t read the source at (o × stride + origin + t × dilation) / divisor, if that
    is a whole number. For dgrad the source is dy, and the taps are in reverse.
    """

    size: int = 1
    out: int = 1
    stride: int = 1
    divisor: int = 1
    origin: int = 0
    taps: int = 1
    dilation: int = 1
    tile: int = 1  # how many outputs a tile has
    tiles: int = 1
    lead: int = 0  # where the first tile's patch starts
    varies: bool = False  # whether `size`, `out` and `tiles` are dynamic

    def in_tiles_of(self, tile: int) -> Self:
        return replace(self, tile=tile, tiles=-(-self.out // tile))

    @property
    def is_one_tile(self) -> bool:
        return not self.varies and self.tiles == 1

    def may_exceed(self, outputs: int) -> bool:
        return self.varies or self.out > outputs

    @property
    def filled(self) -> int:
        """The most outputs that a tile has."""
        return self.tile if self.may_exceed(self.tile) else self.out

    @property
    def compiled(self) -> Self:
        """With 0 for what is known only at run time."""
        return replace(self, size=0, out=0, tiles=0) if self.varies else self

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def step(self) -> int:
        """The distance from one tile's patch to the next, or 0 if there is only one tile."""
        return self.tile * self.stride // self.divisor * (not self.is_one_tile)

    def band(self, width: int, word: int = 1) -> range:
        """The starts of the fewest input fragments that an output fragment reads, aligned as well as they can be."""
        count = ceil((self.reach + self.origin % word) / width) + 1
        room = width * (count - 1) - self.reach
        start = next(self.origin // run * run for run in (8, 4, 2, 1) if run <= width and self.origin % run <= room)
        return range(start, start + count * width, width)


@dataclass(frozen=True)
class Shape:
    """A problem in the kernels' terms. `out` is the tensor that is cut into tiles, which for wgrad is the input dy."""

    problem: Problem
    source: str
    out: str
    channels: int
    channels_last: bool
    axes: tuple[ConvAxis, ...]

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

    def can_use_tensor_cores(self, hardware: Hardware) -> bool:
        is_plain = self.source_bytes == 2 and self.multiplier == 1 and max(self.problem.stride) == 1
        return hardware.capability >= 80 and is_plain

    def suits_tensor_cores(self, hardware: Hardware) -> bool:
        """Whether the filter is also flat, and large enough to gain from them."""
        d, h, w = self.axes
        return self.can_use_tensor_cores(hardware) and d.taps == 1 and max(h.taps, w.taps) >= _FEWEST_BAND_TAPS

    def offset(self, tensor: str) -> int:
        return self.problem.view_of(tensor).channel_offset * self.strides[tensor][1]

    @cached_property
    def alignments(self) -> dict[str, int]:
        """The alignment in elements of every pixel if channels come last, and otherwise of every row."""
        inner, found = 1 if self.channels_last else 4, {}
        for tensor in "xy":
            sizes, strides = self.sizes[tensor], self.strides[tensor]
            outer = (strides[axis] for axis in range(5) if axis != inner and most(sizes[axis]) > 1)
            found[tensor] = common_factor(self.offset(tensor), sizes[inner], *outer)
        return found


@lru_cache(maxsize=256)
def shape_of(problem: Problem) -> Shape:
    p, axes = problem, [ConvAxis()] * (3 - problem.rank)
    given = zip(p.size, p.out_size, p.stride, p.pad, p.filter, p.dilation, p.span, strict=True)
    for size, out, stride, (before, _), taps, dilation, span in given:
        if p.op == "dgrad":
            axes.append(ConvAxis(out, size, 1, stride, before - span + 1, taps, dilation))
        else:
            axes.append(ConvAxis(size, out, stride, 1, -before, taps, dilation))
        axes[-1] = replace(axes[-1], varies="size" in p.dynamic)
    is_plane = always_equal(p.k, 1) and not any(
        p.view_of(tensor).channels for tensor in "xy"
    )  # the same in both layouts
    roles = ("y", "x", p.c) if p.op == "dgrad" else ("x", "y", p.k)
    return Shape(p, *roles, p.channels_last and not is_plane, tuple(axes))


@lru_cache(maxsize=8192)
def wavefronts(access_bytes: int, digits: tuple[tuple[int, int], ...]) -> float:
    """How many wavefronts of shared memory a warp's load takes, bank conflicts included. `digits` splits a lane's index
    into digits, each with its count and its stride in bytes.
    """
    together, width = 128 // max(4, access_bytes), max(4, access_bytes)
    words = set()
    for lane in range(together):
        address = 0
        for count, step in digits:
            lane, digit = divmod(lane, count)
            address += digit * (step or 4096)
        words.add(address // width)
    return 32 / together * max(Counter(word % together for word in words).values())


class TileWork(NamedTuple):
    """What a block does for one tile."""

    instructions: float  # of all its warps
    wavefronts: float  # of shared memory or L1
    mma_clocks: float
    source_bytes: float
    wait_clocks: float


class DepthwisePlan(OccupancyPlan):
    block: Sequence[int]  # not a field here, so that each method gives it its own place in the config

    name: ClassVar[str]  # of the method
    structs = (ConvAxis, Pointers)
    dynamic_fields: ClassVar[Sequence[str]] = ("n", "size", "channels")

    @classmethod
    def serves(cls, problem: Problem, config: Config) -> bool:
        return bool(config["method"] == cls.name)

    @property
    def config(self) -> dict[str, Any]:
        return {"method": self.name} | super().config

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.problem)

    @property
    def tile(self) -> Sequence[int]:
        """How many images, channels, and outputs on each of the three axes a tile has."""
        return self.block

    @property
    @abstractmethod
    def patch(self) -> Sequence[tuple[ConvAxis, int]]:
        """Each axis, cut into tiles, with the extent of the patch along it."""

    @cached_property
    def axes(self) -> Sequence[ConvAxis]:
        return [axis for axis, _ in self.patch]

    @cached_property
    def source_extents(self) -> tuple[int, ...]:
        return *self.tile[:2], *(extent for _, extent in self.patch)

    @property
    @abstractmethod
    def boxes(self) -> dict[str, Box]:
        """What a block copies through shared memory, by its name in C++."""

    @abstractmethod
    def tile_work(self) -> TileWork: ...

    @abstractmethod
    def with_overheads(self, clocks: float, work: TileWork) -> float:
        """The model's time, with what only this method adds to it."""

    def fits(self) -> bool:
        return self.registers <= _MOST_REGISTERS and self.can_launch()

    def takes_range(self) -> bool:
        return self.fits()

    @property
    def chunks(self) -> int:
        """How many chunks the taps are cut into. wgrad gives each chunk its own blocks."""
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
    def tiles(self) -> int:
        """How many tiles each slab has."""
        return ceil(self.shape.problem.n / self.tile[0]) * prod(axis.tiles for axis in self.axes)

    @cached_property
    def splits(self) -> int:
        """The split-K factor of wgrad, which fills the GPU once."""
        return even_share(self.tiles, self.hardware.sm_count * self.blocks_per_sm // (self.slabs * self.chunks))

    @property
    def grid(self) -> int:
        return self.slabs * (self.splits * self.chunks if self.shape.is_wgrad else self.tiles)

    def box(self, tensor: str, extents: Sequence[int], pitches: Sequence[int]) -> Box:
        shape, is_source = self.shape, tensor == self.shape.source
        steps = [gcd(axis.step, axis.lead) if is_source else axis.tile * (not axis.is_one_tile) for axis in self.axes]
        steps = [self.tile[0] * (most(shape.problem.n) > self.tile[0]), self.tile[1] * (most(self.slabs) > 1), *steps]
        each = zip(range(5), shape.sizes[tensor], shape.strides[tensor], extents, pitches, steps, strict=True)
        size = shape.source_bytes if is_source else shape.out_bytes
        return Box.of([Side(*side) for side in each], shape.channels_last, size, shape.offset(tensor))

    def headers_with(
        self, values: Mapping[str, int], strides: Sequence[Sequence[int]], **macros: object
    ) -> dict[str, str]:
        """`strides` are those of the source and of `out`, in whichever memory threads find them."""
        shape = self.shape
        own = {"images": shape.problem.n, "channels": shape.channels, "tile_images": self.tile[0], "slab": self.tile[1]}
        own |= {"channels_last": shape.channels_last, "multiplier": shape.multiplier, "flipped": shape.out == "x"}
        own |= self.values_of("threads", "blocks_per_sm", "shared_bytes", "slabs", "tiles")
        own["splits"] = self.splits if shape.is_wgrad else 1
        residual = strides_of(shape.sizes[shape.out], shape.channels_last)
        named = zip(("SOURCE", "OUT", "RESIDUAL"), (*strides, residual), strict=True)
        macros |= {f"{name}_STRIDES": Strides.of(each).constant() for name, each in named}
        macros["SLABS_DIVISOR"] = Divisor.of(self.slabs).constant()
        for name, axis in zip("DHW", self.axes, strict=True):
            own |= {f"{name}_size": axis.size, f"{name}_out": axis.out}
            macros |= {name: axis.compiled.constant(), f"{name}_TILES": Divisor.of(axis.tiles).constant()}
        boxes = "".join(box.text(name) for name, box in self.boxes.items())
        return {"constants.cuh": constants(own | dict(values), macros) + boxes, **types_header(self.problem)}

    def arguments(self, operands: Operands) -> Arguments:
        return [Pointers.pointing_to(operands)]

    @property
    def after(self) -> Sequence[DeviceFunction]:
        if not self.shape.is_wgrad:
            return ()
        return [WgradReducer.of_slices(self.problem, self.hardware, self.splits, filters_first=self.name == "cores")]

    @property
    def costs(self) -> DepthwiseCosts:
        return self.hardware.costs.depthwise

    def estimate_clocks(self) -> float:
        shape, sms, warps = self.shape, self.hardware.sm_count, ceil(self.threads / 32)
        work, costs = self.tile_work(), self.costs
        copies = sum(self._copy_clocks(box) for box in self.boxes.values())
        chunks = self.chunks if shape.is_wgrad else 1
        needed, out = shape.problem.bytes / (self.tiles * self.slabs), prod(self.tile) * shape.out_bytes
        moved = work.source_bytes + out
        sm_memory_rate = costs.memory_factor * self.hardware.memory_rate / sms
        memory = (needed / chunks + costs.halo_share * max(0, moved - needed)) / sm_memory_rate
        memory += self._segments(moved) * costs.segment_clocks
        issuing, fetching = work.instructions * costs.issue_clocks + copies, moved / costs.fetch_rate
        busy = overlapped(issuing, work.wavefronts * costs.shared_clocks, work.mma_clocks)
        lone_issuing = (work.instructions + 4 * copies) / warps * costs.lone_issue_clocks
        alone = work.wait_clocks + fetching + max(busy, lone_issuing)
        block_tiles, blocks = ceil(self.tiles / self.splits) if shape.is_wgrad else 1, ceil(self.grid / sms)
        resident = min(blocks, self.blocks_per_sm)
        each = overlapped(busy, memory, fetching, alone / resident)
        total = blocks * block_tiles * each + costs.latency_clocks + min(busy, memory) * resident / 2
        reducing = 4 * self.splits * shape.channels * shape.problem.taps / costs.reducer_rate if shape.is_wgrad else 0
        return self.with_overheads(total, work) + reducing

    def _segments(self, moved: float) -> float:
        shape = self.shape
        if not shape.channels_last:
            return moved / (self.tile[4] * shape.source_bytes) * (self.axes[2].tiles > 1)
        length = self.tile[1] * shape.source_bytes
        return moved / length * (self.slabs > 1) * (1 + 2 * (length % 64 > 0) + 2 * (length % 32 > 0))

    def _copy_clocks(self, box: Box) -> float:
        scatters = box.run * self.costs.scatter_clocks * (box.sides[-1].pitch != 1)
        return box.accesses / 32 * (self.costs.access_clocks + scatters)
