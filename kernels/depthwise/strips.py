"""What a config of strips.cu means for a problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd, prod

from convprof.kernel.gemm import Box, round_up

from .banks import passes
from .blocks import Blocks, Walk


@dataclass(frozen=True, slots=True)
class Strips:
    """A config."""

    post: Sequence[int]  # its rows and columns
    block: Sequence[int]  # its images, channels, and outputs on the three axes


def block_columns(channels_last: bool) -> int:
    return 4 if channels_last else 8


@dataclass(frozen=True)
class StripsPlan(Blocks):
    config: Strips

    name = "strips"

    @property
    def tile(self) -> Sequence[int]:
        return self.config.block

    @property
    def units(self) -> int:
        """Words in a lane's load."""
        return 4 if self.shape.channels_last else 1

    @property
    def _block_columns(self) -> int:
        return block_columns(self.shape.channels_last)

    @property
    def blocks(self) -> int:
        """Of a post's row."""
        return self.config.post[1] // self._block_columns

    @cached_property
    def threads(self) -> int:
        posts = self.tile[0] * prod(self.tile[3:]) // prod(self.config.post)
        return 32 * ceil(posts / 16) * self.tile[1] // (8 if self.shape.channels_last else 1)

    @cached_property
    def _band(self) -> range:
        return self.shape.walks[2].band(self._block_columns, self._block_columns // 4)

    @property
    def band(self) -> int:
        return len(self._band)

    @cached_property
    def read_blocks(self) -> int:
        """Of a post's input row, less those that are all padding."""
        w, step = self.shape.walks[2], self._block_columns
        lefts = range(self._band.start, self._band.stop + (self.blocks - 1) * step, step)
        return sum(self.config.post[1] < w.out or -step < left < w.size for left in lefts)

    @property
    def read_rows(self) -> int:
        h, rows = self.shape.walks[1], self.config.post[0]
        return min(rows + h.reach, rows * h.taps)

    @property
    def products(self) -> int:
        """A warp's instructions on tensor cores."""
        return self.config.post[0] * self.shape.walks[1].taps * self.blocks * ceil(self.band / 2) * self.units

    @cached_property
    def _patch(self) -> list[tuple[Walk, int]]:
        """Each axis with its extent."""
        shape, word = self.shape, self._block_columns // 4
        d, h, w = (walk.in_tiles_of(tile) for walk, tile in zip(shape.walks, self.tile[2:], strict=True))
        run = 1 if shape.channels_last else max(2, gcd(8, shape.alignments[shape.source]))
        lead = self._band.start // run * run
        columns = round_up(self._band[-1] - lead + w.tile, run)
        return [
            (d._replace(lead=d.origin), 1),
            (h._replace(lead=h.origin), h.tile + h.reach) if h.tiles > 1 else (h, h.size),
            (w._replace(lead=lead), columns) if w.tiles > 1 else (w, round_up(w.size, word)),
        ]

    @cached_property
    def walks(self) -> Sequence[Walk]:
        return [walk for walk, _ in self._patch]

    @cached_property
    def source_extents(self) -> tuple[int, ...]:
        return *self.tile[:2], *(extent for _, extent in self._patch)

    @cached_property
    def _out_extents(self) -> tuple[int, ...]:
        _, h, w = self.walks
        return *self.tile[:3], min(h.tile, h.out), round_up(min(w.tile, w.out), self._block_columns // 4)

    def passes(self, pitches: Sequence[int]) -> float:
        """Through the banks, for a warp's access to one word of 8 posts."""
        (rows, columns), (image, _, _, row, column) = self.config.post, pitches
        counts = (4, self.tile[0], self.tile[3] // rows, self.tile[4] // columns)
        steps = (self._block_columns // 4 * column, image, rows * row, columns * column)
        return passes(
            4 * self.units, tuple((count, 2 * step % 4096) for count, step in zip(counts, steps, strict=True))
        )

    def _pitches(self, extents: Sequence[int]) -> tuple[int, ...]:
        """Padded between the images, or else the rows, so that a warp's posts spread over the banks."""
        images, slab, _, rows, columns = extents
        pads = range(0, 64, 8)
        if not self.shape.channels_last:
            plane = rows * columns
            return min(((round_up(slab * plane, 8) + pad, plane, 0, columns, 1) for pad in pads), key=self.passes)
        pixel = slab + 8 * (slab % 32 == 0)
        padded = ((columns * pixel + pad * (images == 1), pad * (images > 1)) for pad in pads)
        return min(((rows * row + rest, 1, 0, row, pixel) for row, rest in padded), key=self.passes)

    @cached_property
    def source_strides(self) -> tuple[int, ...]:
        return self._pitches(self.source_extents)

    @cached_property
    def out_strides(self) -> tuple[int, ...]:
        return self._pitches(self._out_extents)

    @cached_property
    def boxes(self) -> dict[str, Box]:
        return {
            "SourceBox": self.box(self.shape.source, self.source_extents, self.source_strides),
            "OutBox": self.box(self.shape.out, self._out_extents, self.out_strides),
        }

    @property
    def _weights_at(self) -> int:
        return 2 * self.tile[0] * self.source_strides[0]

    @property
    def shared_bytes(self) -> int:
        outputs = self.shape.out_bytes * self.tile[0] * self.out_strides[0]
        _, h, w = self.shape.walks
        slots = self.tile[1] * h.taps * (w.reach + 1 + self._block_columns // 4)
        return max(outputs, self._weights_at + 4 * slots)

    @property
    def registers(self) -> int:
        rows = self.config.post[0]
        words = 4 * rows * self.blocks + min(rows, self.shape.walks[1].taps) * self.band + 2 * min(3, self.read_blocks)
        return round_up(self.units * words + (24 if self.shape.channels_last else 36), 8)

    def header(self) -> str:
        values = {"rows": self.config.post[0], "blocks": self.blocks, "weights_at": self._weights_at}
        values |= {"band": self.band, "band_start": self._band.start}
        return self.header_with(values, (self.source_strides, self.out_strides), self.boxes)
