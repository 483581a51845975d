"""Plans the `bands` method, which treats each filter row as a banded matrix: bands.cu and bands_wgrad.cu."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil, gcd, prod
from typing import Self

from convprof.kernel import Problem

from ..shared.boxes import Box
from ..shared.gemm import round_up
from ..shared.hardware import Hardware
from ..shared.planning import even_share, even_shares
from .blocks import ConvAxis, DepthwisePlan, TileWork, shape_of

_LONGEST_BAND = 20  # fragments


def _odd_pitch(columns: int) -> int:
    """An odd multiple of 16 bytes, at which ldmatrix reads 8 rows with no bank conflict."""
    return (ceil(columns / 8) | 1) * 8


@dataclass(frozen=True)
class BandsPlan(DepthwisePlan):
    block: Sequence[int]  # the tile
    warps: int

    name = "bands"

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        shape = shape_of(problem)
        _, h, w = shape.axes
        if not shape.suits_tensor_cores(hardware):
            return
        slabs = {min(shape.channels, each) for each in ((4, 8, 16, 32) if shape.channels_last else (1, 2, 4, 8, 16))}
        widths = even_shares(ceil(w.out / 8), (4, 8) if h.out > 1 else (8, 16))
        for slab, fragments, rows in product(sorted(slabs), sorted(widths), (16, 32, 64, 128)):
            down, images = even_share(h.out, rows), even_share(problem.n, rows // h.out)
            down = down if down == h.out else round_up(down, 16)
            tasks = slab * (h.taps if shape.is_wgrad else ceil(images * down / 16))
            for warps in sorted({min(tasks, 8), min(tasks, 16)}):
                plan = cls(problem, hardware, (images, slab, 1, down, 8 * fragments), warps)
                if plan.band <= _LONGEST_BAND and plan.fits():
                    yield plan

    @property
    def kind(self) -> Hashable:
        return self.tile[1]

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def fragments(self) -> int:
        """How many fragments of 8 columns a row of the tile has."""
        return self.tile[4] // 8

    @cached_property
    def band(self) -> int:
        return len(self.shape.axes[2].band(8))

    @cached_property
    def _band_start(self) -> int:
        return self.shape.axes[2].band(8).start

    @cached_property
    def loaded(self) -> range:
        """The input fragments that are not all padding."""
        w, end = self.shape.axes[2], self.fragments + self.band - 1
        if w.may_exceed(self.tile[4]):
            return range(end)
        first = min(end - 1, max(0, -self._band_start // 8))
        return range(first, max(first + 1, min(end, ceil((w.size - self._band_start) / 8))))

    @cached_property
    def patch(self) -> list[tuple[ConvAxis, int]]:
        d, h, w = (axis.in_tiles_of(tile) for axis, tile in zip(self.shape.axes, self.tile[2:], strict=True))
        return [
            (replace(d, lead=d.origin), d.tile),
            (h, h.size) if h.is_one_tile else (replace(h, lead=h.origin), h.tile + h.reach),
            (replace(w, lead=self._band_start + 8 * self.loaded.start), 8 * len(self.loaded)),
        ]

    @staticmethod
    def _pitches(extents: Sequence[int]) -> tuple[int, ...]:
        images, _, _, rows, columns = extents
        row = _odd_pitch(columns)
        return rows * row, _odd_pitch(images * rows * row), 0, row, 1

    @cached_property
    def boxes(self) -> dict[str, Box]:
        pairs = {"SourceBox": (self.shape.source, self.source_extents), "OutBox": (self.shape.out, self.tile)}
        return {name: self.box(tensor, extents, self._pitches(extents)) for name, (tensor, extents) in pairs.items()}

    @property
    def _skew(self) -> int:
        """How many elements further the planes are offset after every 8 channels, to avoid bank conflicts."""
        return 32 if self.tile[1] <= 16 else 16

    @cached_property
    def _layout(self) -> dict[str, int]:
        shape, (_, h, w), slab = self.shape, self.axes, self.tile[1]
        source_at = 16 * max(len(self.loaded), self.fragments)
        skews = slab // 8 * self._skew
        out_at = source_at + 2 * (slab * self._pitches(self.source_extents)[1] + skews)
        filters_at = round_up(out_at + shape.out_bytes * (slab * self._pitches(self.tile)[1] + skews), 16)
        scratch = self.warps * 16 * ceil(self.band / 2) * 9
        rest = 4 * (slab * h.taps * w.taps + scratch) if shape.is_wgrad else 16 * slab * h.taps * (self.band + 1)
        return {"source_at": source_at, "out_at": out_at, "filters_at": filters_at, "end": filters_at + rest}

    @property
    def shared_bytes(self) -> int:
        return self._layout["end"]

    @property
    def registers(self) -> int:
        multiplying = 4 * self.fragments + 4 * len(self.loaded) + 2 * self.band + 24 + 16 * self.shape.is_wgrad
        return round_up(max(multiplying, 112 * self.shape.channels_last), 8)

    def headers(self) -> dict[str, str]:
        values = self._layout | {"band": self.band, "skew": self._skew}
        values |= {"first_fragment": self.loaded.start, "end_fragment": self.loaded.stop}
        return self.headers_with(values, (self._pitches(self.source_extents), self._pitches(self.tile)))

    def tile_work(self) -> TileWork:
        shape, taps, slab = self.shape, self.axes[1].taps, self.tile[1]
        steps = slab * taps * ceil(self.tile[0] * self.tile[3] / 16)
        products = sum(j + i in self.loaded for j in range(self.fragments) for i in range(self.band))
        others = 2 * self.fragments if shape.is_wgrad else 2 * self.band
        instructions = steps * (1.5 * products + len(self.loaded) / 2 + others + 12)
        instructions += slab * taps * (40 if shape.is_wgrad else 5 * self.band)
        instructions += steps / taps * (4 * self.fragments + 40)
        shared = steps * (2 * len(self.loaded) + others) + (prod(self.source_extents) + prod(self.tile)) / 32
        # A slab that fills only part of a 32-byte sector still fetches all of it.
        sectors = 32 / gcd(32, 2 * slab) if shape.channels_last else 1
        mma_clocks = steps * products / 2 * self.costs.mma_clocks
        source_bytes = 2 * prod(self.source_extents) * sectors**0.5
        return TileWork(instructions, shared, mma_clocks, source_bytes, self.costs.latency_clocks)

    def with_overheads(self, clocks: float, work: TileWork) -> float:
        return clocks * self.costs.band_slowdown
