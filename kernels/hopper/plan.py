"""What a config means for a problem: the grid, the stages and the layout of shared memory."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod

from convprof.kernel import ELEMENTS, Problem, Target

ROW_BYTES = 128
_SLOT_BYTES = 16 * ROW_BYTES
_MOST_STAGES = 12
_ALIGNMENT_BYTES = 1024
_BARRIER_BYTES = 16 * _MOST_STAGES


def is_pointwise(problem: Problem) -> bool:
    plain_window = problem.taps == 1 and problem.stride == (1, 1) and problem.pad == ((0, 0), (0, 0))
    return plain_window and not problem.view_of("x").row_pitch


def is_aligned(problem: Problem, tensor: str, elements: int) -> bool:
    """Whether every pixel of "x" or "y" starts at a multiple of so many elements."""
    _, _, row, pixel = problem.strides(tensor)
    return not any(each % elements for each in (row, pixel, problem.view_of(tensor).channel_offset))


@dataclass(frozen=True, slots=True)
class Tiling:
    """A config. hopper.cu explains the terms."""

    tile_m: int
    tile_n: int
    consumers: int
    pingpong: bool = False
    resident: bool = False
    split: int = 1

    @property
    def team(self) -> int:
        return 1 if self.pingpong else self.consumers

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + (0 if self.resident else self.tile_n)) * ROW_BYTES

    @property
    def sums_per_thread(self) -> int:
        return self.tile_m * self.tile_n // (128 * self.team)


@dataclass(frozen=True)
class Plan:
    problem: Problem
    tiling: Tiling
    target: Target

    @cached_property
    def pixels(self) -> int:
        return self.problem.n * prod(self.problem.out_size)

    @cached_property
    def steps(self) -> int:
        return self.problem.taps * ceil(self.problem.c * ELEMENTS[self.problem.dtype].bytes / ROW_BYTES)

    @property
    def tiles_across(self) -> int:
        return ceil(self.problem.k / self.tiling.tile_n)

    @property
    def tiles(self) -> int:
        return ceil(self.pixels / self.tiling.tile_m) * self.tiles_across

    @cached_property
    def grid(self) -> int:
        if self.tiling.split > 1:
            return self.tiles * self.tiling.split
        multiple = self.tiles_across if self.tiling.resident else 1
        return min(self.tiles, max(1, self.target.sm_count // multiple) * multiple)

    @cached_property
    def turns(self) -> int:
        return ceil(self.tiles / self.grid)

    @property
    def is_pointwise(self) -> bool:
        """Then x is already the matrix."""
        return is_pointwise(self.problem)

    @cached_property
    def is_staged(self) -> bool:
        problem = self.problem
        is_matrix = not problem.view_of("y").row_pitch and is_aligned(problem, "y", 8)
        fits = self.tiling.split == 1 and self.tiling.tile_n % 64 == 0
        return fits and is_matrix and ELEMENTS[problem.out_dtype].bytes == 2

    @property
    def is_light(self) -> bool:
        """Whether storing takes few registers."""
        return self.is_staged and not self.problem.uses("residual")

    @cached_property
    def stages(self) -> int:
        steps = ceil(self.steps / self.tiling.split)
        room = self._room - self._resident_bytes - self._staging_bytes(slots=2) * (not self._staging_reuses_stages)
        # Three tiles ahead is enough; short sums gain more from slots for their output.
        return min(_MOST_STAGES, room // self.tiling.stage_bytes, steps * self.turns, max(4, 3 * steps))

    @cached_property
    def slots(self) -> int:
        """Of each consumer warp, for staged output; 0 without it."""
        if not self.is_staged:
            return 0
        per_tile = self.tiling.sums_per_thread // 32
        if self._staging_reuses_stages:
            return per_tile
        return min(2 * per_tile, (self._room - self._operand_bytes) // self._staging_bytes(slots=1))

    @property
    def staging_at(self) -> int:
        return 0 if self._staging_reuses_stages else self._operand_bytes

    @property
    def barriers_at(self) -> int:
        return max(self._operand_bytes, self.staging_at + self._staging_bytes(self.slots))

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + _BARRIER_BYTES + _ALIGNMENT_BYTES

    @property
    def _resident_bytes(self) -> int:
        return self.steps * self.tiling.tile_n * ROW_BYTES if self.tiling.resident else 0

    @property
    def _operand_bytes(self) -> int:
        return self.stages * self.tiling.stage_bytes + self._resident_bytes

    @property
    def _room(self) -> int:
        return self.target.shared_bytes - _BARRIER_BYTES - _ALIGNMENT_BYTES

    @property
    def _staging_reuses_stages(self) -> bool:
        return self.is_staged and self.turns == 1

    def _staging_bytes(self, slots: int) -> int:
        tiling = self.tiling
        if tiling.split > 1:
            return ceil(tiling.sums_per_thread / 4 / tiling.split) * tiling.split * tiling.consumers * 128 * 16
        return slots * tiling.consumers * 4 * _SLOT_BYTES if self.is_staged else 0
