"""What a config of bands.cu and bands_wgrad.cu means for a problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from convprof.kernel.gemm import Box, round_up

from .blocks import Blocks, Walk


@dataclass(frozen=True, slots=True)
class Bands:
    """A config."""

    block: Sequence[int]  # its images, channels, and outputs on the three axes
    warps: int


def _odd_blocks(columns: int) -> int:
    """A pitch at which 8 rows cover all banks."""
    return (ceil(columns / 8) | 1) * 8


@dataclass(frozen=True)
class BandsPlan(Blocks):
    config: Bands

    name = "bands"

    @property
    def tile(self) -> Sequence[int]:
        return self.config.block

    @property
    def threads(self) -> int:
        return 32 * self.config.warps

    @property
    def blocks(self) -> int:
        """Of 8 output columns."""
        return self.tile[4] // 8

    @cached_property
    def band(self) -> int:
        return len(self.shape.walks[2].band(8))

    @cached_property
    def _band_start(self) -> int:
        return self.shape.walks[2].band(8).start

    @cached_property
    def held(self) -> range:
        """The input blocks that are not all padding."""
        w, end = self.shape.walks[2], self.blocks + self.band - 1
        if self.tile[4] < w.out:
            return range(end)
        first = min(end - 1, max(0, -self._band_start // 8))
        return range(first, max(first + 1, min(end, ceil((w.size - self._band_start) / 8))))

    @cached_property
    def walks(self) -> Sequence[Walk]:
        d, h, w = (walk.in_tiles_of(tile) for walk, tile in zip(self.shape.walks, self.tile[2:], strict=True))
        h = h._replace(lead=h.origin * (h.tiles > 1))
        return d._replace(lead=d.origin), h, w._replace(lead=self._band_start + 8 * self.held.start)

    @cached_property
    def source_extents(self) -> tuple[int, ...]:
        h = self.walks[1]
        return *self.tile[:3], h.tile + h.reach if h.tiles > 1 else h.size, 8 * len(self.held)

    @staticmethod
    def _pitches(extents: Sequence[int]) -> tuple[int, ...]:
        images, _, _, rows, columns = extents
        row = _odd_blocks(columns)
        return rows * row, _odd_blocks(images * rows * row), 0, row, 1

    @cached_property
    def boxes(self) -> dict[str, Box]:
        pairs = {"SourceBox": (self.shape.source, self.source_extents), "OutBox": (self.shape.out, self.tile)}
        return {name: self.box(tensor, extents, self._pitches(extents)) for name, (tensor, extents) in pairs.items()}

    @property
    def _skew(self) -> int:
        """In elements, for every 8 channels."""
        return 32 if self.tile[1] <= 16 else 16

    @cached_property
    def _layout(self) -> dict[str, int]:
        shape, (_, h, w), slab = self.shape, self.walks, self.tile[1]
        source_at = 16 * max(len(self.held), self.blocks)
        skews = slab // 8 * self._skew
        out_at = source_at + 2 * (slab * self._pitches(self.source_extents)[1] + skews)
        lines_at = round_up(out_at + shape.out_bytes * (slab * self._pitches(self.tile)[1] + skews), 16)
        scratch = self.config.warps * 16 * ceil(self.band / 2) * 9
        rest = 4 * (slab * h.taps * w.taps + scratch) if shape.is_wgrad else 16 * slab * h.taps * (self.band + 1)
        return {"source_at": source_at, "out_at": out_at, "lines_at": lines_at, "end": lines_at + rest}

    @property
    def shared_bytes(self) -> int:
        return self._layout["end"]

    @property
    def registers(self) -> int:
        multiplying = 4 * self.blocks + 4 * len(self.held) + 2 * self.band + 24 + 16 * self.shape.is_wgrad
        return round_up(max(multiplying, 112 * self.shape.channels_last), 8)

    def header(self) -> str:
        values = self._layout | {"band": self.band, "first_block": self.held.start, "end_block": self.held.stop}
        values["skew"] = self._skew
        return self.header_with(values, (self._pitches(self.source_extents), self._pitches(self.tile)), self.boxes)
