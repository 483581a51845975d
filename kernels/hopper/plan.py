"""What a config of hopper.cu means for a problem: the grid, the stages and the layout of shared memory."""

from dataclasses import asdict, dataclass
from enum import IntEnum
from functools import cached_property
from itertools import product as combinations
from math import ceil, prod
from pathlib import Path

from convprof.kernel import ELEMENTS, Binary, Launch, Operands, launcher
from convprof.kernel.gemm import COUNTER_BYTES, round_up

from . import tensor_maps, wgmma
from .ring import BARRIERS_BYTES, MOST_STAGES, SWIZZLE_BYTES, Ring

_SLOT_ROW_BYTES = 128
_SLOT_BYTES = 16 * _SLOT_ROW_BYTES
_PREFETCHED_WIDTH_BYTES = range(256, 1025)
_MOST_FP8_TERMS = 256  # that tensor cores may add by themselves


class Store(IntEnum):
    """As in output.cuh."""

    DIRECTLY = 0
    BY_ENGINE = 1
    BY_ROWS = 2
    BY_COLUMNS = 3


@dataclass(frozen=True, slots=True)
class Tiling:
    """Part of a config. hopper.cu explains the terms."""

    tile_m: int
    tile_n: int
    consumers: int
    pingpong: bool = False
    resident: bool = False
    split: int = 1
    dynamic: bool = False

    @property
    def team(self) -> int:
        return 1 if self.pingpong else self.consumers

    @property
    def sums_per_thread(self) -> int:
        return self.tile_m * self.tile_n // (128 * self.team)


@dataclass(frozen=True)
class Plan(Ring):
    tiling: Tiling

    source = Path(__file__).with_name("hopper.cu")

    @property
    def columns(self) -> int:
        return self.product.columns * (self.product.phases if self.feed.merged else 1)

    @property
    def phases(self) -> int:
        """That a block takes in turn."""
        return 1 if self.feed.merged else self.product.phases

    @cached_property
    def steps_by_phase(self) -> list[int]:
        axes = self.product.axes
        taps = [[axis.taps_of(phase) for phase in range(1 if self.feed.merged else axis.phases)] for axis in axes]
        return [prod(each) // self.inner_taps * self.chunks for each in combinations(*taps)]

    @cached_property
    def steps(self) -> int:
        return sum(self.steps_by_phase)

    @property
    def slices(self) -> int:
        """Of 32 bytes, in a row."""
        return ceil(min(self.width_bytes, self.feed.row_bytes) / 32)

    @property
    def promotes(self) -> bool:
        return self.problem.dtype.startswith("fp8") and self.problem.terms > _MOST_FP8_TERMS

    @property
    def registers_for_sums(self) -> int:
        return self.tiling.sums_per_thread + self.promotes * self.tiling.tile_n // 2

    @property
    def tiles_across(self) -> int:
        return self.problem.groups * ceil(self.columns / self.tiling.tile_n)

    @cached_property
    def tiles(self) -> int:
        return ceil(self.product.rows / self.tiling.tile_m) * self.tiles_across

    @cached_property
    def grid(self) -> int:
        if self.tiling.split > 1:
            return self.tiles * self.tiling.split
        multiple = self.tiles_across if self.tiling.resident else 1
        return min(self.tiles, max(1, self.target.sm_count // multiple) * multiple)

    @cached_property
    def rounds(self) -> int:
        return ceil(self.tiles / self.grid)

    @property
    def turns(self) -> int:
        return self.rounds * self.phases

    @property
    def counters(self) -> int:
        return self.tiling.dynamic * (self.tiles_across if self.tiling.resident else 1)

    @property
    def workspace_bytes(self) -> int:
        return self.counters * COUNTER_BYTES

    @property
    def fixed_turns(self) -> int:
        """The first claim waits for its counter to open, and must not hold up the first lap of the ring."""
        return min(self.tiles // self.grid, ceil(self.stages / self.steps) + 2)

    @property
    def prefetches(self) -> bool:
        """The next round's rows. It pays where they serve many steps or tiles, and are few enough to stay in L2."""
        product = self.product
        if self.tiling.dynamic or product.phases > 1 or product.is_planar or self.rounds < 3:
            return False
        overlaps = product.taps > 1 and all(axis.stride == 1 for axis in product.axes)
        is_shared = product.taps == 1 and self.tiles_across >= 4 * self.problem.groups
        return (overlaps or is_shared) and self.width_bytes in _PREFETCHED_WIDTH_BYTES

    @property
    def slot_columns(self) -> int:
        return _SLOT_ROW_BYTES // ELEMENTS[self.problem.out_dtype].bytes

    @cached_property
    def store(self) -> Store:
        product, tile_n, size = self.product, self.tiling.tile_n, ELEMENTS[self.problem.out_dtype].bytes
        if self.tiling.split > 1 or self.feed.merged or size > 4:
            return Store.DIRECTLY
        if not self.problem.channels_last:
            return Store.BY_COLUMNS
        if tile_n * size < 64 or (tile_n < 64 and self.turns <= 2):
            return Store.DIRECTLY
        # The engine cuts a slot off only at the last channel of the tensor.
        is_whole = tile_n % self.slot_columns == 0 and (self.problem.groups == 1 or product.columns % tile_n == 0)
        is_matrix = product.out_is_dense and product.run * size == 16
        return Store.BY_ENGINE if is_matrix and (is_whole or self.tiles_across == 1) else Store.BY_ROWS

    @property
    def box_rows(self) -> int:
        return self.tiling.tile_m + self.halo

    @property
    def x_bytes(self) -> int:
        return round_up(self.box_rows * self.feed.row_bytes, SWIZZLE_BYTES)

    @property
    def w_bytes(self) -> int:
        return self.inner_taps * self.tiling.tile_n * self.feed.row_bytes

    @property
    def stage_bytes(self) -> int:
        return self.x_bytes + (0 if self.tiling.resident else round_up(self.w_bytes, SWIZZLE_BYTES))

    @cached_property
    def stages(self) -> int:
        steps = ceil(self.steps / self.tiling.split)
        fewest_slots = 1 if self.store is Store.BY_ROWS else 2
        room = self.room - self._resident_bytes - self._staging_bytes(fewest_slots) * (not self._staging_reuses_stages)
        # Three tiles ahead is enough; short sums gain more from slots for their output.
        ahead = max(4, 3 * steps) * 128 // self.feed.row_bytes
        return min(MOST_STAGES, room // self.stage_bytes, steps * self.rounds, ahead)

    @cached_property
    def slots(self) -> int:
        """Of each consumer warp, for staged output; 0 without it."""
        if self.store is not Store.BY_ENGINE:
            return {Store.DIRECTLY: 0, Store.BY_ROWS: 1, Store.BY_COLUMNS: 2}[self.store]
        per_tile = self.tiling.tile_m // (64 * self.tiling.team) * ceil(self.tiling.tile_n / self.slot_columns)
        room = self.room - self.staging_at
        return min(per_tile * (1 if self._staging_reuses_stages else 2), room // self._staging_bytes(slots=1))

    @property
    def staging_at(self) -> int:
        return 0 if self._staging_reuses_stages else self._operand_bytes

    @property
    def barriers_at(self) -> int:
        return max(self._operand_bytes, self.staging_at + self._staging_bytes(self.slots))

    @property
    def _resident_bytes(self) -> int:
        return round_up(self.steps * self.w_bytes, SWIZZLE_BYTES) if self.tiling.resident else 0

    @property
    def _operand_bytes(self) -> int:
        return self.stages * self.stage_bytes + self._resident_bytes

    @property
    def _staging_reuses_stages(self) -> bool:
        return self.store is not Store.DIRECTLY and self.turns == 1

    def _staging_bytes(self, slots: int) -> int:
        tiling = self.tiling
        if tiling.split > 1:
            return ceil(tiling.sums_per_thread / 4 / tiling.split) * tiling.split * tiling.consumers * 128 * 16
        return 0 if self.store is Store.DIRECTLY else slots * tiling.consumers * 4 * _SLOT_BYTES

    def headers(self) -> dict[str, str]:
        problem, product, tiling = self.problem, self.product, self.tiling
        own = ("phases", "slices", "promotes", "tiles", "grid", "store", "box_rows", "x_bytes", "stage_bytes", "stages")
        values = {
            name.upper(): getattr(self, name) for name in (*own, "slots", "staging_at", "fixed_turns", "prefetches")
        }
        values |= {"COUNTERS": max(1, self.counters), "POSTS_AT": self.barriers_at + BARRIERS_BYTES}
        values |= {name.upper(): value for name, value in asdict(tiling).items()}
        values |= {"TILES_N": self.tiles_across // problem.groups, "PLANAR": product.is_planar}
        values["X_MOVES"] = problem.view_of(product.source.tensor).device_offset and not product.source.is_copied
        values["Y_MOVES"] = problem.view_of(product.out_tensor).device_offset
        cluster = f"__cluster_dims__({tiling.split})" if tiling.split > 1 else ""
        macros = {"CLUSTER_DIMS": cluster, "MERGED_PHASES": int(self.feed.merged)}
        # ptxas fits each instruction into the registers at launch, and beside three consumers those are only 128.
        halves_apart = 128 * self.feed.row_bytes if (tiling.consumers, tiling.tile_n) == (3, 256) else 0
        return {
            "constants.cuh": self.header(tiling.consumers, self.registers_for_sums, values, macros),
            "wgmma.cuh": wgmma.header(problem.dtype, tiling.tile_n, (product.is_planar, False), halves_apart),
        }

    def launcher(self, binary: Binary, operands: Operands) -> Launch:
        product, row_bytes, moves = self.product, self.feed.row_bytes, bool(operands.a_offset)
        if product.is_planar:
            x = tensor_maps.planes(operands.a, row_bytes // 2)
        elif product.is_pointwise:
            x = tensor_maps.pixel_rows(operands.a, moves, self.box_rows, row_bytes)
        else:
            x = tensor_maps.im2col(operands.a, product.axes, moves, self.box_rows, row_bytes)
        w = tensor_maps.filter_rows(operands.b, product, self.tiling.tile_n, row_bytes, self.inner_taps)
        y = tensor_maps.UNUSED
        if self.store is Store.BY_ENGINE:
            y = tensor_maps.pixel_rows(operands.out, bool(operands.out_offset), 16)
        arguments = [x, w, y, operands.pointers("out", "bias", "residual", "out_offset", "a_offset", "workspace")]
        threads = (self.tiling.consumers + 1) * 128
        return launcher(
            binary, self.function, self.grid, threads, arguments, self.shared_bytes, self.target.starts_early
        )
