"""What the plans of both kernels share: tiles, generated constants and the cost model. tiles.cuh defines the terms."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import product
from math import ceil, prod
from typing import NamedTuple

from convprof.kernel import ELEMENTS, Problem, types_header

from ..shared.boxes import Box, Side, five
from ..shared.gemm import VECTOR_BYTES, Gemm, Rows
from ..shared.hardware import GroupedCosts
from ..shared.packing import GemmPlan
from ..shared.planning import OccupancyPlan, even_share, even_shares, overlapped
from ..shared.structs import Strides, constants

_MOST_WARPS = 16
_MOST_REGISTERS = 232
_TALLEST_STRIP = 128  # in rows of the patch


class Format(NamedTuple):
    """What a K step takes in one input type. fragments.cuh lays it out."""

    parts: int  # registers for a pair of elements
    products: int  # mma instructions
    conversions: int  # other instructions, to make a fragment of 16 × 16


FORMATS = {"fp16": Format(1, 1, 0), "bf16": Format(1, 1, 0), "tf32": Format(2, 2, 8), "fp32": Format(3, 6, 44)}


@lru_cache(maxsize=256)
def gemm_of(problem: Problem, tile_width: int = 0, gather: bool = False) -> Gemm:
    """The GEMM of all the groups side by side, as if they were one."""
    return Gemm(replace(problem, groups=1), problem.dtype, tile_width=tile_width, is_gathered=gather)


def ways_to_gather(problem: Problem) -> Sequence[bool]:
    """Gathering is an alternative to a copy."""
    gemm = gemm_of(problem)
    is_copied = gemm.source.is_copied or (problem.op == "wgrad" and gemm.gradient.is_copied)
    return [False] * (not gemm.has_oversized_copy) + [True] * is_copied


def group_sides(problem: Problem) -> tuple[int, int]:
    """The K and N of one group's GEMM at one tap: the channels that it reduces over, and its columns."""
    sides = problem.c // problem.groups, problem.k // problem.groups
    return sides[::-1] if problem.op == "dgrad" else sides


@lru_cache(maxsize=256)
def vectors_used(problem: Problem, columns: int) -> int:
    """The most vectors of 8 channels that so many aligned, neighbouring columns use."""
    channels, each = group_sides(problem)
    firsts = range(0, min(problem.groups, 8 * columns) * each, columns)
    return max(
        ceil(((first + columns - 1) // each + 1) * channels / 8) - first // each * channels // 8 for first in firsts
    )


def tiles_for(problem: Problem) -> list[tuple[tuple[int, int, int], int]]:
    """The tiles that are worth trying, each with the height of its subtiles."""
    _, h, w = gemm_of(problem).axes
    found = set()
    for strip, subtiles in product(even_shares(h.rows, (1, 2, 4, 7)), (16, 32, 64, 112, 128, 256)):
        strips = ceil(h.rows / strip)
        widths = [subtiles] if strips == 1 else [min(subtiles, most) for most in (8, 16, 32, 64)]
        for across in even_shares(w.rows, widths):
            down = even_share(strips, subtiles // across)
            images = even_share(problem.n, subtiles // (down * across) if (down, across) == (strips, w.rows) else 1)
            found.add(((images, down * strip, across), strip))
    return sorted(found)


class TileWork(NamedTuple):
    """What a block does for one tile."""

    steps: float  # K steps of 16 × 8 outputs
    fragments: float  # that are read from the inputs
    wavefronts: float  # of shared memory
    fetched_bytes: float
    wait_clocks: float
    block_tiles: int = 1  # how many tiles a block takes
    reducer_clocks: float = 0


@dataclass(frozen=True)
class GroupedPlan(GemmPlan, OccupancyPlan):
    tile: Sequence[int]  # images, rows and columns of pixels
    strip: int  # the height of a subtile
    slab: int  # a block's columns
    gather: bool = field(default=False, kw_only=True)  # the inputs are read in place, whatever their layout

    @property
    @abstractmethod
    def warps(self) -> int: ...

    @abstractmethod
    def tile_work(self, fetched_bytes: int) -> TileWork: ...

    @property
    @abstractmethod
    def unit(self) -> tuple[int, int]:
        """How many neighbouring columns use the same vectors of channels, and how many vectors those are."""

    @cached_property
    def gemm(self) -> Gemm:
        return gemm_of(self.problem, self.tile[2], self.gather)

    @property
    def format(self) -> Format:
        return FORMATS[self.problem.dtype]

    @property
    def element_bytes(self) -> int:
        return ELEMENTS[self.problem.dtype].bytes

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def kind(self) -> Hashable:
        return self.strip, self.slab, self.gather

    def fits(self) -> bool:
        h = self.gemm.axes[1]
        if self.registers > _MOST_REGISTERS or self.strip * h.stride + h.reach > _TALLEST_STRIP:
            return False
        return self.warps <= _MOST_WARPS and self.can_launch()

    @property
    def costs(self) -> GroupedCosts:
        return self.hardware.costs.grouped

    def estimate_clocks(self) -> float:
        costs, hardware, pixels = self.costs, self.hardware, prod(self.tile)
        work = self.tile_work(self.element_bytes * (prod(self.patch) + pixels * self.slab))
        blocks = ceil(self.grid / hardware.sm_count)
        products, conversions = work.steps * self.format.products, work.fragments * self.format.conversions
        multiply = products * costs.mma_clocks + conversions * costs.conversion_clocks
        gathers = self.gather * work.fetched_bytes / self.element_bytes / 32 * self._sectors_per_gather
        busy = overlapped(multiply, work.wavefronts * costs.shared_clocks) + gathers * costs.gather_clocks
        segments = pixels * 2 * (self.slabs > 1) * (1 + 4 * (self.slab * self.element_bytes < 64))
        sm_memory_rate = costs.memory_factor * hardware.memory_rate / hardware.sm_count
        memory = self.problem.bytes / (self.grid * work.block_tiles) / sm_memory_rate + segments * costs.segment_clocks
        resident = min(blocks, self.blocks_per_sm)
        alone = work.wait_clocks + max(busy, products / self.warps * costs.lone_mma_clocks)
        alone += gathers / self.warps * costs.lone_gather_clocks
        each = overlapped(busy, memory, work.fetched_bytes / costs.fetch_rate, alone / resident)
        total = (
            blocks * work.block_tiles * each + costs.latency_clocks + min(busy, memory) * resident * costs.tail_share
        )
        copied = sum(each.workspace_bytes for each in self.before)
        return total + work.reducer_clocks + (copied and 2 * copied / hardware.memory_rate + costs.launch_clocks)

    @property
    def _sectors_per_gather(self) -> float:
        """How much more a gather fetches than it uses, as a short row of a plane fills only part of its sectors."""
        return 1 + (self.tile[2] < self.gemm.axes[2].rows) * 32 / (self.tile[2] * self.element_bytes)

    @property
    def subtiles(self) -> int:
        return prod(self.tile) // self.strip

    @property
    def slabs(self) -> int:
        return ceil(self.gemm.columns / self.slab)

    @property
    def tiles_by_axis(self) -> dict[str, int]:
        _, h, w = self.gemm.axes
        return {"tiles_h": ceil(h.rows / self.tile[1]), "tiles_w": ceil(w.rows / self.tile[2])}

    @cached_property
    def tiles(self) -> int:
        down, across = self.tiles_by_axis.values()
        return ceil(self.problem.n / self.tile[0]) * self.gemm.axes[0].rows * down * across

    @cached_property
    def patch(self) -> tuple[int, ...]:
        """The extents of the patch, as n, c, d, h and w."""
        (channels, each), (columns, vectors) = group_sides(self.problem), self.unit
        firsts = range(0, min(self.slabs, 8 * each) * self.slab, self.slab)
        last = max(
            (first + self.slab - columns) // each * channels // 8 - first // each * channels // 8 for first in firsts
        )
        sides = zip(self.gemm.axes, (1, *self.tile[1:]), strict=True)
        spatial = ((tile - 1) * axis.stride + axis.reach + 1 for axis, tile in sides)
        return self.tile[0], 8 * (last + vectors), *spatial

    @cached_property
    def patch_pitches(self) -> tuple[int, ...]:
        return self.pitches_of(self.patch, self.gemm.axes[1].stride, self.gemm.axes[2].stride)

    @property
    def patch_bytes(self) -> int:
        return self.element_bytes * self.tile[0] * self.patch_pitches[0]

    @property
    def strip_reads(self) -> int:
        """How many rows of the patch one subtile reads."""
        h = self.gemm.axes[1]
        return len({height * h.stride + r * h.step for height in range(self.strip) for r in range(h.taps)})

    def pitches_of(self, extents: Sequence[int], down: int = 1, across: int = 1) -> tuple[int, ...]:
        """Pitches in shared memory, padded so that any 8 consecutive subtiles have no bank conflict, where possible."""
        (_, channels, d, h, w), (_, height, width) = extents, self.tile
        run = VECTOR_BYTES // self.element_bytes
        pixel = channels // run | 1
        in_strip = width * across * pixel
        row = next(
            (row for row in range(w * pixel, w * pixel + 8) if (self.strip * down * row - in_strip) % 8 == 0), w * pixel
        )
        image = d * h * row + (height // self.strip * in_strip - d * h * row) % 8
        return run * image, 1, run * h * row, run * row, run * pixel

    def headers_with(
        self, values: Mapping[str, int], boxes: Mapping[str, tuple[Rows, Sequence[int], tuple[int, ...]]]
    ) -> dict[str, str]:
        """Each of `boxes` is a tensor, with the extents and pitches of its part in shared memory."""
        problem, gemm = self.problem, self.gemm
        own = dict(zip(("tile_images", "tile_h", "tile_w"), self.tile, strict=True)) | self.tiles_by_axis
        own |= dict(zip(("group_channels", "group_columns"), group_sides(problem), strict=True))
        own |= {f"taps_{name}": axis.taps for name, axis in zip("dhw", gemm.axes, strict=True)}
        own |= self.values_of("strip", "slab", "slabs", "tiles", "warps", "blocks_per_sm", "shared_bytes")
        own |= self.values_of("gather", "stages", "splits")
        own["parts"] = self.format.parts
        boxes = {"Patch": (gemm.source, self.patch, self.patch_pitches), **boxes}
        macros = {f"{name.upper()}_STRIDES": Strides.of(box[2]).constant() for name, box in boxes.items()}
        macros |= {"GEMM": gemm.shape.constant(), "FILTERS": Gemm(problem, problem.dtype).filters.constant()}
        texts = (_box_text(name, *box, self.gather) for name, box in boxes.items())
        return {"constants.cuh": constants(own | dict(values), macros) + "".join(texts), **types_header(problem)}


def _box_text(name: str, rows: Rows, extents: Sequence[int], pitches: tuple[int, ...], gather: bool) -> str:
    element_bytes, shape = ELEMENTS[rows.dtype].bytes, rows.problem.shape(rows.tensor) if gather else rows.shape
    each = zip(range(5), five(shape, 1), five(rows.strides, 0), extents, pitches, (1, 8, 1, 1, 1), strict=True)
    sides = [Side(*side) for side in each]
    if gather:
        run, c = VECTOR_BYTES // element_bytes, sides[1]
        sides[1] = replace(c, size=ceil(c.size / run), stride=c.stride * run, extent=c.extent // run, pitch=run)
    box = Box(sides, run=1) if gather else Box.of(sides, channels_last=True, element_bytes=element_bytes)
    return f"{box.text(f'{name}Box')}struct {name} : {name}Box {{ static constexpr int CHANNELS = {shape[1]}; }};\n"
