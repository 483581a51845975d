"""What a config of the kernels on CUDA cores means for a problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil, gcd, prod
from typing import NamedTuple

from convprof.kernel import strides_of
from convprof.kernel.gemm import Box, round_up

from .blocks import Blocks, Shape, Walk

_LONGEST_CHUNK = 16  # taps
_LONGEST_REACH = 64  # of a chunk
_MOST_WEIGHTS = 100  # of a thread at a time


@dataclass(frozen=True, slots=True)
class Cores:
    """A config."""

    thread: Sequence[int]  # its channels, rows and columns
    block: Sequence[int]  # its images, channels, and outputs on the three axes
    stages: int  # in shared memory; with 0, tensors are read in place


class Work(NamedTuple):
    """Of one thread, for one chunk of taps."""

    chunk_h: int
    chunk_w: int
    products: int  # for each channel
    rows: int  # that it reads
    columns: int
    width: int  # from the first column that it reads to the last


@lru_cache(maxsize=1024)
def work_of(shape: Shape, vector: int, rows: int, columns: int) -> Work:
    _, h, w = shape.walks
    chunk_w = _chunk(w, columns, _LONGEST_CHUNK)
    chunk_h = _chunk(h, rows, _LONGEST_CHUNK if h.taps * chunk_w * vector <= _MOST_WEIGHTS else 1 + 2 * shape.is_wgrad)
    down, across = _offsets(h, rows, chunk_h), _offsets(w, columns, chunk_w)
    width = max(across, default=0) - min(across, default=0) + 1
    return Work(chunk_h, chunk_w, len(down) * len(across), len(set(down)), len(set(across)), width)


def _chunk(walk: Walk, count: int, most: int) -> int:
    if count % walk.divisor:
        return 1
    most = max(1, min(most, 1 + _LONGEST_REACH // walk.dilation))
    chunks = ceil(walk.taps / most)
    even = ceil(walk.taps / chunks)
    return walk.taps if chunks == 1 else min(walk.taps, round_up(even, walk.divisor * (4 if even > 8 else 1)))


def _offsets(walk: Walk, count: int, chunk: int) -> list[int]:
    """The input of each pair of an output and a tap that meet."""
    if count % walk.divisor:
        return [0]
    spots = [
        output * walk.stride + tap * walk.dilation + walk.origin for output in range(count) for tap in range(chunk)
    ]
    is_whole = count >= walk.out and chunk == walk.taps
    found = (spot // walk.divisor for spot in spots if spot % walk.divisor == 0)
    return [offset for offset in found if not is_whole or 0 <= offset < walk.size]


@dataclass(frozen=True)
class CoresPlan(Blocks):
    config: Cores

    name = "cores"

    @property
    def tile(self) -> Sequence[int]:
        return self.config.block

    @cached_property
    def work(self) -> Work:
        return work_of(self.shape, *self.config.thread)

    @cached_property
    def threads(self) -> int:
        return prod(self.tile) // prod(self.config.thread)

    @cached_property
    def _padded_taps(self) -> tuple[int, int, int]:
        d, h, w = self.shape.walks
        return d.taps, round_up(h.taps, self.work.chunk_h), round_up(w.taps, self.work.chunk_w)

    @cached_property
    def chunks(self) -> int:
        return prod(self._padded_taps) // (self.work.chunk_h * self.work.chunk_w)

    @cached_property
    def _patch(self) -> list[tuple[Walk, int]]:
        """Each axis with its extent."""
        shape, found = self.shape, []
        for axis, (walk, tile, taps) in enumerate(zip(shape.walks, self.tile[2:], self._padded_taps, strict=True)):
            walk = walk.in_tiles_of(tile)
            if walk.tiles == 1 or not self.config.stages:
                found.append((walk, walk.size))
                continue
            is_row = axis == 2 and not shape.channels_last
            run = gcd(16 // shape.source_bytes, shape.alignments[shape.source], walk.step) if is_row else 1
            lead = walk.origin // walk.divisor // run * run
            last = ((tile - 1) * walk.stride + (taps - 1) * walk.dilation + walk.origin) // walk.divisor
            found.append((walk._replace(lead=lead), round_up(last - lead + 1, run)))
        return found

    @cached_property
    def walks(self) -> Sequence[Walk]:
        return [walk for walk, _ in self._patch]

    @cached_property
    def source_extents(self) -> tuple[int, ...]:
        return *self.tile[:2], *(extent for _, extent in self._patch)

    @cached_property
    def out_extents(self) -> tuple[int, ...]:
        return *self.tile[:2], *(min(walk.tile, walk.out) for walk in self.walks)

    @cached_property
    def stages_out(self) -> bool:
        """Channels first, threads store directly only if together they write whole rows at once."""
        shape, columns = self.shape, self.config.thread[2]
        is_one_store = 16 % (columns * shape.out_bytes) == 0 and shape.alignments[shape.out] % columns == 0
        return self.config.stages > 0 and (shape.is_wgrad or not (shape.channels_last or is_one_store))

    @cached_property
    def source_strides(self) -> tuple[int, ...]:
        shape = self.shape
        return (
            strides_of(self.source_extents, shape.channels_last) if self.config.stages else shape.strides[shape.source]
        )

    @cached_property
    def out_strides(self) -> tuple[int, ...]:
        shape = self.shape
        return strides_of(self.out_extents, shape.channels_last) if self.stages_out else shape.strides[shape.out]

    @cached_property
    def source_run(self) -> int:
        shape, w, columns = self.shape, self.walks[2], self.config.thread[2]
        if shape.channels_last or columns % w.divisor:
            return 1
        rows = self.source_extents[4] if self.config.stages else shape.alignments[shape.source]
        threads = columns * w.stride // w.divisor * (w.out > columns)
        chunks = self.work.chunk_w * w.dilation // w.divisor * (w.taps > self.work.chunk_w)
        return gcd(16 // shape.source_bytes, rows, threads, chunks)

    @cached_property
    def out_run(self) -> int:
        shape = self.shape
        rows = gcd(self.out_extents[4], self.walks[2].out) if self.stages_out else shape.alignments[shape.out]
        return 1 if shape.channels_last else gcd(16 // shape.out_bytes, self.config.thread[2], rows)

    @cached_property
    def boxes(self) -> dict[str, Box]:
        boxes = {}
        if self.config.stages:
            boxes["SourceBox"] = self.box(self.shape.source, self.source_extents, self.source_strides)
        if self.stages_out:
            boxes["OutBox"] = self.box(self.shape.out, self.out_extents, self.out_strides)
        return boxes

    @cached_property
    def _weight_pitches(self) -> tuple[int, int]:
        """Of a channel, and of a tap."""
        slab, vector = self.tile[1], self.config.thread[0]
        return (
            (1, slab + vector * (slab // vector % 2 == 0))
            if self.shape.channels_last
            else (prod(self._padded_taps) | 1, 1)
        )

    @cached_property
    def _out_at(self) -> int:
        return round_up(bool(self.config.stages) * prod(self.source_extents) * self.shape.source_bytes, 16)

    @cached_property
    def _stage_bytes(self) -> int:
        return self._out_at + round_up(self.stages_out * prod(self.out_extents) * self.shape.out_bytes, 16)

    @cached_property
    def shared_bytes(self) -> int:
        slab, stages = self.tile[1], self.config.stages
        if self.shape.is_wgrad:
            sharers = self.threads * self.config.thread[0] // slab
            return max(stages * self._stage_bytes, 4 * slab * self.work.chunk_w * (sharers | 1))
        channel, tap = self._weight_pitches
        return stages and self._stage_bytes + 4 * (slab * channel + prod(self._padded_taps) * tap)

    @cached_property
    def registers(self) -> int:
        (vector, rows, columns), work = self.config.thread, self.work
        weights = work.chunk_w * (work.chunk_h if self.shape.is_wgrad else min(work.chunk_h, rows))
        held = vector * (rows * columns + weights + min(work.columns, columns + 4))
        return round_up(held + (48 if self.shape.is_wgrad or not self.config.stages else 24), 8)

    def header(self) -> str:
        values = dict(zip(("vector", "rows", "columns"), self.config.thread, strict=True))
        values |= dict(zip(("weight_channel_pitch", "weight_tap_pitch"), self._weight_pitches, strict=True))
        values |= {"chunk_h": self.work.chunk_h, "chunk_w": self.work.chunk_w, "source_run": self.source_run}
        values |= {"out_run": self.out_run, "out_at": self._out_at}
        values |= dict.fromkeys(("stage_bytes", "weights_at"), self._stage_bytes)
        flags = f"#define STAGED {self.config.stages}\n#define STAGES_OUT {int(self.stages_out)}\n"
        return flags + self.header_with(values, (self.source_strides, self.out_strides), self.boxes)
