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


@dataclass(frozen=True, slots=True)
class Tiling:
    """A config. hopper.cu explains the terms."""

    tile_m: int
    tile_n: int
    consumers: int
    pingpong: bool = False
    cluster_m: int = 1
    cluster_n: int = 1
    split: int = 1

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split

    @property
    def team(self) -> int:
        return 1 if self.pingpong else self.consumers

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * ROW_BYTES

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

    @cached_property
    def jobs(self) -> int:
        """A job is one tile for each block of a cluster, or one tile split among them."""
        tiling = self.tiling
        across = ceil(self.problem.k / (tiling.tile_n * tiling.cluster_n))
        return ceil(self.pixels / (tiling.tile_m * tiling.cluster_m)) * across

    @cached_property
    def grid(self) -> int:
        resident = self.jobs if self.tiling.split > 1 else min(self.jobs, self.target.sm_count // self.tiling.cluster)
        return resident * self.tiling.cluster

    @cached_property
    def turns(self) -> int:
        return ceil(self.jobs * self.tiling.cluster / self.grid)

    @property
    def is_pointwise(self) -> bool:
        """Then x is already the matrix."""
        problem = self.problem
        return problem.taps == 1 and problem.stride == (1, 1) and problem.pad == ((0, 0), (0, 0))

    @cached_property
    def is_staged(self) -> bool:
        return self.tiling.split == 1 and self.tiling.tile_n % 64 == 0 and ELEMENTS[self.problem.out_dtype].bytes == 2

    @cached_property
    def stages(self) -> int:
        steps = ceil(self.steps / self.tiling.split)
        room = (
            self._room - self._staging_bytes(slots=2) * (not self._staging_reuses_stages)
        ) // self.tiling.stage_bytes
        # Three tiles ahead is enough; short sums gain more from slots for their output.
        return min(_MOST_STAGES, room, steps * self.turns, max(4, 3 * steps))

    @cached_property
    def slots(self) -> int:
        """Of each consumer warp, for staged output; 0 without it."""
        if not self.is_staged:
            return 0
        per_tile = self.tiling.sums_per_thread // 32
        if self._staging_reuses_stages:
            return per_tile
        return min(2 * per_tile, (self._room - self.stages * self.tiling.stage_bytes) // self._staging_bytes(slots=1))

    @property
    def staging_at(self) -> int:
        return 0 if self._staging_reuses_stages else self.stages * self.tiling.stage_bytes

    @property
    def barriers_at(self) -> int:
        return max(self.stages * self.tiling.stage_bytes, self.staging_at + self._staging_bytes(self.slots))

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + _BARRIER_BYTES + _ALIGNMENT_BYTES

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
