"""Plans the `strips` method, which loads each input row once for all filter rows. strips.cu defines the terms."""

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
from .blocks import MOST_SPAN, MOST_THREADS, ConvAxis, DepthwisePlan, Shape, TileWork, shape_of, wavefronts

_LONGEST_BAND = 5
_MOST_PRODUCTS = 900  # in the unrolled mainloop
_FEWEST_DEEP_TAPS = 3  # in a row of a filter that has depth


def _fragment_width(channels_last: bool) -> int:
    return 4 if channels_last else 8


@dataclass(frozen=True)
class StripsPlan(DepthwisePlan):
    post: Sequence[int]  # the rows and columns of a subtile
    block: Sequence[int]  # the tile

    name = "strips"

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        shape = shape_of(problem)
        d, h, w = shape.axes
        is_deep = d.taps > 1 and w.taps >= _FEWEST_DEEP_TAPS and shape.can_use_tensor_cores(hardware)
        if shape.is_wgrad or not (is_deep or shape.suits_tensor_cores(hardware)) or h.reach > MOST_SPAN:
            return
        step, unit = _fragment_width(shape.channels_last), 8 if shape.channels_last else 1
        units = (1, 2, 4) if is_deep else (2, 4, 8) if shape.channels_last else (1, 2, 4, 8)
        slabs = even_shares(ceil(shape.channels / unit), units)
        heights, widths = even_shares(h.out, (1, 2, 4, 7)), even_shares(ceil(w.out / step), (1, 2, 4))
        for rows, fragments in product(sorted(heights), sorted(widths)):
            subtile = (rows, fragments * step)
            for (images, *spatial), slab in product(_block_tiles(shape, subtile), sorted(slabs)):
                plan = cls(problem, hardware, subtile, (images, slab * unit, *spatial))
                is_short = plan.band <= _LONGEST_BAND and plan.products <= _MOST_PRODUCTS
                if is_short and plan.threads <= MOST_THREADS and plan.fits():
                    yield plan

    @property
    def kind(self) -> Hashable:
        return self.post

    @property
    def load_words(self) -> int:
        """How many 32-bit words a lane loads at once."""
        return 4 if self.shape.channels_last else 1

    @property
    def _fragment_columns(self) -> int:
        return _fragment_width(self.shape.channels_last)

    @property
    def fragments(self) -> int:
        """How many fragments a row of a subtile has."""
        return self.post[1] // self._fragment_columns

    @cached_property
    def threads(self) -> int:
        subtiles = self.tile[0] * prod(self.tile[2:]) // prod(self.post)
        return 32 * ceil(subtiles / 16) * self.tile[1] // (8 if self.shape.channels_last else 1)

    @cached_property
    def _band(self) -> range:
        return self.shape.axes[2].band(self._fragment_columns, self._fragment_columns // 4)

    @property
    def band(self) -> int:
        return len(self._band)

    @cached_property
    def read_fragments(self) -> int:
        """How many fragments of an input row a subtile loads. Those that are all padding are skipped."""
        w, step = self.shape.axes[2], self._fragment_columns
        lefts = range(self._band.start, self._band.stop + (self.fragments - 1) * step, step)
        return sum(w.may_exceed(self.post[1]) or -step < left < w.size for left in lefts)

    @property
    def read_rows(self) -> int:
        h, rows = self.shape.axes[1], self.post[0]
        return min(rows + h.reach, rows * h.taps)

    @property
    def products(self) -> int:
        """How many mma instructions a warp issues for each depth tap."""
        return self.post[0] * self.shape.axes[1].taps * self.fragments * ceil(self.band / 2) * self.load_words

    @cached_property
    def patch(self) -> list[tuple[ConvAxis, int]]:
        shape, word = self.shape, self._fragment_columns // 4
        d, h, w = (axis.in_tiles_of(tile) for axis, tile in zip(shape.axes, self.tile[2:], strict=True))
        run = 1 if shape.channels_last else max(2, gcd(8, shape.alignments[shape.source]))
        lead = self._band.start // run * run
        columns = round_up(self._band[-1] - lead + w.tile, run)
        return [
            (replace(d, lead=d.origin), d.tile + d.reach),
            (h, h.size) if h.is_one_tile else (replace(h, lead=h.origin), h.tile + h.reach),
            (w, round_up(w.size, word)) if w.is_one_tile else (replace(w, lead=lead), columns),
        ]

    @cached_property
    def _out_extents(self) -> tuple[int, ...]:
        _, h, w = self.axes
        return *self.tile[:3], h.filled, round_up(w.filled, self._fragment_columns // 4)

    def _wavefronts(self, pitches: Sequence[int]) -> float:
        """How many wavefronts a warp takes to access one fragment in each of 8 subtiles."""
        (rows, columns), (image, _, plane, row, column) = self.post, pitches
        counts = (4, self.tile[2], self.tile[0], self.tile[3] // rows, self.tile[4] // columns)
        steps = (self._fragment_columns // 4 * column, plane, image, rows * row, columns * column)
        digits = tuple((count, 2 * step % 4096) for count, step in zip(counts, steps, strict=True))
        return wavefronts(4 * self.load_words, digits)

    def _pitches(self, extents: Sequence[int]) -> tuple[int, ...]:
        """Planes, or else images, or else rows, are padded so that a warp's subtiles have the fewest bank conflicts."""
        return min((self._padded_pitches(extents, pad) for pad in range(0, 64, 8)), key=self._wavefronts)

    def _padded_pitches(self, extents: Sequence[int], pad: int) -> tuple[int, ...]:
        images, slab, depth, rows, columns = extents
        pads_planes = self.tile[2] > 1
        if not self.shape.channels_last:
            plane = round_up(rows * columns, 8) + pad if pads_planes else rows * columns
            image = round_up(slab * depth * plane, 8) + pad * (not pads_planes)
            return image, depth * plane, plane * (depth > 1), columns, 1
        pads_images = not pads_planes and images > 1
        pixel = slab + 8 * (slab % 32 == 0)
        row = columns * pixel + pad * (not pads_planes and not pads_images)
        plane = rows * row + pad * pads_planes
        return depth * plane + pad * pads_images, 1, plane * (depth > 1), row, pixel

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
        d, h, w = self.shape.axes
        slots = self.tile[1] * d.taps * h.taps * (w.reach + 1 + self._fragment_columns // 4)
        return max(outputs, self._weights_at + 4 * slots)

    @property
    def registers(self) -> int:
        rows = self.post[0]
        bands = min(rows, self.shape.axes[1].taps) * self.band
        words = 4 * rows * self.fragments + bands + 2 * min(3, self.read_fragments)
        words += 6 * (self.shape.axes[0].taps > 1)  # a loop holds every accumulator from its start to its end
        return round_up(self.load_words * words + (24 if self.shape.channels_last else 36), 8)

    def headers(self) -> dict[str, str]:
        values = {"rows": self.post[0], "fragments": self.fragments, "weights_at": self._weights_at}
        values |= {"band": self.band, "band_start": self._band.start}
        return self.headers_with(values, (self.source_strides, self.out_strides))

    def tile_work(self) -> TileWork:
        warps, load_words = self.threads // 32, self.load_words
        d, h, _ = self.axes
        loads, stores = 2 * d.taps * self.read_rows * self.read_fragments, 2 * self.post[0] * self.fragments
        weights, products = d.taps * h.taps * self.band, d.taps * self.products
        instructions = products + loads * (3 + load_words) + weights + stores * (2 + load_words) + 200
        shared = loads * self._wavefronts(self.source_strides) + stores * self._wavefronts(self.out_strides)
        shared += weights * load_words
        copied = (prod(self.source_extents) + 2 * prod(self.tile)) / 64
        mma_clocks = warps * products * self.costs.strip_mma_clocks
        source_bytes, wait_clocks = 2 * prod(self.source_extents), self.costs.latency_clocks
        return TileWork(warps * instructions, warps * shared + copied, mma_clocks, source_bytes, wait_clocks)

    def with_overheads(self, clocks: float, work: TileWork) -> float:
        code = work.instructions / ceil(self.threads / 32) / self.axes[0].taps
        return clocks * self.costs.strip_slowdown + code * self.costs.code_clocks


def _block_tiles(shape: Shape, subtile: tuple[int, int]) -> list[tuple[int, int, int, int]]:
    """The images, planes, rows and columns of the tiles that are worth trying for a subtile."""
    (d, h, w), (rows, columns), found = shape.axes, subtile, set()
    subtiles_h, subtiles_w = ceil(h.out / rows), ceil(w.out / columns)
    if d.taps == 1:
        limits = product((16, 32, 64), (1,), (32, 64) if shape.channels_last else (128,))
    else:  # tiles that are nearer to cubes have less halo
        limits = product((32, 64, 128), even_shares(d.out, (4, 8)), (8, 16) if shape.channels_last else (32, 64))
    for in_tile, depth, widest in limits:
        subtiles = in_tile // depth
        across = even_share(subtiles_w, subtiles if subtiles_h == 1 else min(subtiles, widest // columns))
        down = even_share(subtiles_h, subtiles // across)
        images = even_share(shape.problem.n, subtiles // (down * across))
        found.add((images, depth, down * rows, across * columns))
    return sorted(found)
