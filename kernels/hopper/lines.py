"""How the `planes` kernels lay out a channels-first source in shared memory, and what their plans share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd, prod
from typing import Annotated

from convprof.kernel import ELEMENTS

from ..shared.gemm import VECTOR_BYTES, Axis, round_up
from ..shared.structs import FastDivisor, Strides, Struct
from .pipeline import SWIZZLE_BYTES, PipelinePlan, overlapped

_LEAST_UNIT_BYTES = 4  # of cp.async
_ADDRESS_INSTRUCTIONS = 16  # to find a unit, in copies' worth
_MOST_ITEMS = 8  # units that one thread finds for a stage
_MOST_POSITIONS = 2**30
_REGISTERS = {2: (56, 224), 3: (56, 152)}  # of a producer thread and of a consumer thread, by the consumers


@dataclass(frozen=True, slots=True)
class Lines(Struct):
    """The GEMM's rows are pixels, and so many of them make a sheet: one image or the whole batch. For one channel and
    one tap of the outer axes, the rows of the source that a sheet reads are laid end to end, with zeros for
    padding. A position counts the elements of that. A line is the part that some neighbouring pixels need.
    """

    strides: Strides
    axes: Annotated[Sequence[Axis], 3]
    sheet_rows: int
    group_channels: int
    pitch: FastDivisor  # the positions of a row. Its padding at the end may be that before the next row
    front: int  # the position of a row's first element
    lead: int  # and that of its first pixel's first tap
    alignment: int  # of a line's start
    unit: int  # the elements of one copy
    units: int  # of a line
    bytes: int  # from one line to the next in shared memory
    channels: int  # a stage has lines for so many channels
    taps: int  # and outer taps of each
    overhangs: bool  # whether those may reach past a group's channels
    teams: int  # of threads, which divide the channels

    @property
    def items(self) -> int:
        """The units that a thread finds for a stage. It copies that unit of each of its team's channels."""
        return ceil(self.teams * self.taps * self.units / 128)

    @property
    def copies(self) -> int:
        """Of a thread, for a stage."""
        return self.items * ceil(self.channels / self.teams)


def unit_of(inner: Axis, strides: Strides, size: int) -> int:
    """The most elements that one copy can take, or 0 if cp.async has no copy so small."""
    unit = gcd(VECTOR_BYTES // size, inner.size, strides.n, strides.channel, *strides.axis[:2])
    return unit * (unit * size >= _LEAST_UNIT_BYTES)


class LinesPlan(PipelinePlan):
    """lines.cuh explains the method."""

    copies_lines = True

    @property
    @abstractmethod
    def lines(self) -> Lines: ...

    @property
    def element_bytes(self) -> int:
        return ELEMENTS[self.problem.dtype].bytes

    def lay_out(
        self,
        source: tuple[Strides, Sequence[Axis]],
        images: int,
        pixels: int,
        loaded: int,
        channels: tuple[int, int],
        taps: int,
        skew_bytes: int,
    ) -> Lines:
        """For a sheet of `images`, lines of `pixels`, and consumers that load `loaded` elements at once. `channels` are
        those of a stage and of a group. Lines lie an odd multiple of `skew_bytes` apart, against bank conflicts.
        """
        (strides, axes), size = source, self.element_bytes
        inner, unit = axes[2], unit_of(axes[2], strides, size)
        alignment, lead = max(unit, loaded), inner.origin % unit
        front, window = lead - inner.origin, lead + inner.reach + 1
        last = (inner.rows - 1) * inner.stride
        needed = (min(inner.rows, ceil(inner.out_size / inner.phases)) - 1) * inner.stride + window
        pitch = round_up(max(min(needed, front + inner.size), needed - max(0, front), last + 1), alignment)
        step, gap = gcd(pixels, inner.rows), pitch - inner.rows * inner.stride
        gaps = max(gap * ((first + pixels - 1) // inner.rows) for first in (0, inner.rows - step))
        slack = alignment - gcd(alignment, pitch, step * inner.stride)
        length = round_up(slack + (pixels - 1) * inner.stride + gaps + window, alignment)
        units, line_bytes = length // unit, round_up(length * size - skew_bytes, 2 * skew_bytes) + skew_bytes
        own, whole = channels

        def instructions(teams: int) -> int:
            return ceil(teams * taps * units / 128) * (_ADDRESS_INSTRUCTIONS + ceil(own / teams))

        overhangs = bool(whole % own) or (taps * inner.taps > 1 and self.problem.op == "wgrad")
        places = (pitch, front, lead, alignment, unit, units, line_bytes)
        teams = min(range(1, min(own, 32) + 1), key=instructions)
        rows = images * prod(axis.rows for axis in axes[:2])
        return Lines(strides, axes, rows, whole, *places, own, taps, overhangs, teams)

    @property
    def lines_fit(self) -> bool:
        lines = self.lines
        return lines.items <= _MOST_ITEMS and (lines.sheet_rows + self.tile_m) * lines.pitch < _MOST_POSITIONS

    @cached_property
    def x_bytes(self) -> int:
        return round_up(self.lines.channels * self.lines.taps * self.lines.bytes, SWIZZLE_BYTES)

    @property
    def box_rows(self) -> int:
        return 0

    @property
    def registers(self) -> tuple[int, int]:
        return _REGISTERS.get(self.consumers, (0, 0))

    @property
    def most_accumulators(self) -> int:
        return 96 if self.is_crowded else 160

    @property
    def batch(self) -> int:
        """The fragments that are loaded together. Their instructions must last while the next ones are loaded."""
        return 2 if self.tile_n > 64 else 4

    @property
    def function(self) -> str:
        return f"planes_{self.problem.op}"

    def headers_with(self, values: dict[str, int], macros: dict[str, object], wgmma: str) -> dict[str, str]:
        spare = (self.registers[1] or 255) - self.accumulator_registers
        values = values | {"batch": self.batch, "most_pending": 2 if spare >= 12 * self.batch + 32 else 1}
        return super().headers_with(values, macros | {"LINES": self.lines.constant()}, wgmma)

    def step_clocks(self, instructions: int, loads: float, other_bytes: int, blocks: int) -> float:
        """For a step with so many wgmma instructions, loads of a warp for each, and bytes that TMA brings."""
        lines, costs = self.lines, self.costs
        line_bytes = lines.channels * lines.taps * lines.units * lines.unit * self.element_bytes
        multiply = instructions * max(self.tile_n / 2, costs.fragment_clocks) * costs.register_weight
        shared = instructions * (self.tile_n / 4 + 4 * loads) + (line_bytes + other_bytes) / self.hardware.shared_rate
        is_wide = lines.unit * self.element_bytes == VECTOR_BYTES
        copy = lines.copies * (costs.wide_copy_clocks if is_wide else costs.narrow_copy_clocks)
        copy += lines.items * costs.find_clocks
        fetch = self.fetch_clocks((line_bytes + other_bytes) / 128, 128, blocks)
        refill = costs.fetch_latency_clocks / max(1, self.stages - 1)
        return overlapped(multiply, shared * costs.lines_slowdown, copy, fetch, refill)
