"""What the plans of both kernels share: the tiles, the patch, and the constants of tiles.cuh."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, prod

from convprof.kernel import Problem, Target
from convprof.kernel.gemm import (
    Box,
    Passes,
    Product,
    Rows,
    Side,
    blocks_per_sm,
    constants,
    filter_fields,
    five,
    initializer,
    stride_fields,
)


@lru_cache(maxsize=256)
def product_of(problem: Problem, tile_width: int = 0) -> Product:
    """All groups side by side, as one."""
    return Product(replace(problem, groups=1), problem.dtype, tile_width=tile_width)


def group_sides(problem: Problem) -> tuple[int, int]:
    """The channels that a group sums over, and its columns."""
    sides = problem.c // problem.groups, problem.k // problem.groups
    return sides[::-1] if problem.op == "dgrad" else sides


@lru_cache(maxsize=256)
def blocks_met(problem: Problem, columns: int) -> int:
    """The most blocks of 8 channels that an aligned run of so many columns meets."""
    channels, each = group_sides(problem)
    firsts = range(0, min(problem.groups, 8 * columns) * each, columns)
    return max(
        ceil(((first + columns - 1) // each + 1) * channels / 8) - first // each * channels // 8 for first in firsts
    )


@dataclass(frozen=True)
class Tiles(ABC):
    problem: Problem
    target: Target
    tile: Sequence[int]  # images, rows and columns of pixels
    strip: int
    slab: int

    @property
    @abstractmethod
    def warps(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def unit(self) -> tuple[int, int]:
        """The columns that meet the same blocks, and how many blocks are read for them."""

    @cached_property
    def product(self) -> Product:
        return product_of(self.problem, self.tile[2])

    @property
    def passes(self) -> Passes:
        return Passes(self.product, self.target, packs_filters=False)

    @property
    def posts(self) -> int:
        return prod(self.tile) // self.strip

    @property
    def slabs(self) -> int:
        return ceil(self.product.columns / self.slab)

    @property
    def tiles_by_axis(self) -> dict[str, int]:
        _, h, w = self.product.axes
        return {"tiles_h": ceil(h.rows / self.tile[1]), "tiles_w": ceil(w.rows / self.tile[2])}

    @cached_property
    def tiles(self) -> int:
        down, across = self.tiles_by_axis.values()
        return ceil(self.problem.n / self.tile[0]) * self.product.axes[0].rows * down * across

    @cached_property
    def blocks_per_sm(self) -> int:
        return blocks_per_sm(self.target, 32 * self.warps, self.registers, self.shared_bytes)

    @cached_property
    def patch(self) -> tuple[int, ...]:
        """Its extents."""
        (channels, each), (columns, blocks) = group_sides(self.problem), self.unit
        firsts = range(0, min(self.slabs, 8 * each) * self.slab, self.slab)
        last = max(
            (first + self.slab - columns) // each * channels // 8 - first // each * channels // 8 for first in firsts
        )
        spatial = zip(self.product.axes, (1, *self.tile[1:]), strict=True)
        return self.tile[0], 8 * (last + blocks), *((tile - 1) * axis.stride + axis.reach + 1 for axis, tile in spatial)

    @cached_property
    def patch_pitches(self) -> tuple[int, ...]:
        return self.pitches_of(self.patch, self.product.axes[1].stride, self.product.axes[2].stride)

    @property
    def patch_bytes(self) -> int:
        return 2 * self.tile[0] * self.patch_pitches[0]

    @property
    def strip_reads(self) -> int:
        """The rows of the patch that one strip needs."""
        h = self.product.axes[1]
        return len({height * h.stride + r * h.step for height in range(self.strip) for r in range(h.taps)})

    def pitches_of(self, extents: Sequence[int], down: int = 1, across: int = 1) -> tuple[int, ...]:
        """Padded so that, where it can be done, any 8 posts in a row cover all banks."""
        (_, channels, d, h, w), (_, height, width) = extents, self.tile
        pixel = channels // 8 | 1
        in_strip = width * across * pixel
        row = next(
            (row for row in range(w * pixel, w * pixel + 8) if (self.strip * down * row - in_strip) % 8 == 0), w * pixel
        )
        image = d * h * row + (height // self.strip * in_strip - d * h * row) % 8
        return 8 * image, 1, 8 * h * row, 8 * row, 8 * pixel

    def header_with(
        self, values: Mapping[str, int], boxes: Mapping[str, tuple[Rows, Sequence[int], tuple[int, ...]]]
    ) -> str:
        """A box is a tensor, with its extents and pitches."""
        problem, product = self.problem, self.product
        own = dict(zip(("tile_images", "tile_h", "tile_w"), self.tile, strict=True)) | self.tiles_by_axis
        own |= dict(zip(("group_channels", "group_columns"), group_sides(problem), strict=True))
        own |= {f"taps_{name}": axis.taps for name, axis in zip("dhw", product.axes, strict=True)}
        own |= {name: getattr(self, name) for name in ("strip", "slab", "slabs", "tiles", "warps", "blocks_per_sm")}
        boxes = {"Patch": (product.source, self.patch, self.patch_pitches), **boxes}
        macros = {
            f"{name.upper()}_STRIDES": f"(Strides{initializer(stride_fields(box[2]))})" for name, box in boxes.items()
        }
        macros["PRODUCT"] = initializer(product.fields())
        macros["FILTERS"] = initializer(filter_fields(Product(problem, problem.dtype)))
        texts = (_box(*box).text(name) for name, box in boxes.items())
        return constants(own | dict(values), macros) + "".join(texts)


def _box(rows: Rows, extents: Sequence[int], pitches: tuple[int, ...]) -> Box:
    each = zip(range(5), five(rows.shape, 1), five(rows.strides, 0), extents, pitches, (1, 8, 1, 1, 1), strict=True)
    return Box.of([Side(*side) for side in each], channels_last=True, element_bytes=2)
