"""Plans grouped.cu, for fprop and dgrad, and wgrad.cu. Each of those files defines the terms of its plan."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil, gcd, prod
from pathlib import Path
from typing import Annotated, Self

from convprof.kernel import ELEMENTS, Operands, Problem

from ..shared.gemm import round_up
from ..shared.hardware import Hardware
from ..shared.planning import Arguments, DeviceFunction, Outputs, even_share
from ..shared.split_k import WgradReducer
from ..shared.structs import Pointer, Struct
from .tiles import GroupedPlan, TileWork, gemm_of, group_sides, tiles_for, vectors_used, ways_to_gather

_LONGEST_CODE = 1200  # in mma instructions
_MOST_WARP_TAPS = 9
_SHORTEST_PIPELINED_STRIP = 3


@dataclass(frozen=True, slots=True)
class Pointers(Struct):
    source: Annotated[int, Pointer("const In", "a")]
    filters: Annotated[int, Pointer("const In", "prepared")]
    source_offset: Annotated[int, Pointer("const i64", "a_offset")]
    outputs: Outputs


@dataclass(frozen=True, slots=True)
class FilterPointers(Struct):
    filters: Annotated[int, Pointer("const In", "b")]
    fragments: Annotated[int, Pointer("In", "prepared")]


@dataclass(frozen=True)
class ForwardPlan(GroupedPlan):
    teams: int = 1
    stages: int = 1  # with more, a block takes several tiles

    ops = ("fprop", "dgrad")
    source = Path(__file__).with_name("grouped.cu")
    function = "grouped_gather"
    structs = (Pointers, FilterPointers)

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterable[Self]:
        widths = (8, 32, 64) if ELEMENTS[problem.dtype].bytes == 2 else (8, 16, 32)
        slabs = sorted({min(slab, round_up(gemm_of(problem).columns, 8)) for slab in widths})
        for tile, slab, gather in product(tiles_for(problem), slabs, ways_to_gather(problem)):
            plan = cls(problem, hardware, *tile, slab, gather=gather)
            yield from filter(cls.fits, [plan, *plan._pipelined()])

    def _pipelined(self) -> Iterator[Self]:
        """A gather waits for its loads, so stages would not overlap them with anything."""
        if self.gather or self.strip < min(_SHORTEST_PIPELINED_STRIP, self.gemm.axes[1].rows):
            return
        for columns in (16, 32):
            for stages in (2, 3) if self.slab % columns == 0 else ():
                plan = replace(self, teams=self.slab // columns, stages=stages)
                if plan.tiles > (stages - 1) * plan.splits:
                    yield plan

    def fits(self) -> bool:
        d, h, _ = self.gemm.axes
        steps = self.k_steps // d.taps if self.element_bytes == 2 else h.taps * self.format.products
        unrolled = steps * self.strip * self.warp_columns // 8
        return super().fits() and unrolled <= _LONGEST_CODE

    def tile_work(self, fetched_bytes: int) -> TileWork:
        block_tiles = ceil(self.tiles / self.splits)
        steps, fetched = self.warps // self.teams * self.k_steps, fetched_bytes + self.slab_filter_bytes / block_tiles
        fragments = self.strip_reads / self.gemm.axes[1].taps * self.slab / self.unit[0]  # for each step
        wavefronts = steps * (2 * self.element_bytes * fragments + self.format.parts * self.slab / 4)
        wavefronts += (fetched + self.element_bytes * prod(self.tile) * self.slab) / 64
        waits = (self.costs.latency_clocks + fetched / self.costs.fetch_rate) / self.stages**2
        return TileWork(steps * self.strip * self.slab // 8, steps * fragments, wavefronts, fetched, waits, block_tiles)

    @property
    def preparing(self) -> Sequence[DeviceFunction]:
        return [_LayOutFilters(self)]

    @property
    def warps(self) -> int:
        return ceil(self.subtiles / 16) * self.teams

    @property
    def warp_columns(self) -> int:
        return self.slab // self.teams

    @property
    def registers(self) -> int:
        filters = self.gemm.axes[1].taps * self.unit[0] // 4
        pipeline = (self.stages > 1) * (24 + min(40, 2 * self.k_steps))
        return round_up(self.strip * self.warp_columns // 2 + self.format.parts * (filters + 12) + 32 + pipeline, 8)

    @cached_property
    def unit(self) -> tuple[int, int]:
        columns = max(8, gcd(group_sides(self.problem)[1], self.warp_columns, 32))
        return columns, vectors_used(self.problem, columns)

    @property
    def k_steps(self) -> int:
        d, h, w = self.gemm.axes
        return d.taps * h.taps * ceil(w.taps * self.unit[1] / 2)

    @property
    def slab_filter_bytes(self) -> int:
        return self.slab * self.k_steps * 32 * self.format.parts

    @property
    def stores_directly(self) -> bool:
        """Whether a warp stores whole sectors from its registers, and has too few columns to gain from staging."""
        is_paired = ELEMENTS[self.problem.out_dtype].bytes == 2 and self.problem.channels_last and self.gemm.run >= 4
        return is_paired and self.warp_columns in (16, 32)

    @property
    def shared_bytes(self) -> int:
        staging = (not self.stores_directly) * self.warps * (2048 + 2048 // ELEMENTS[self.problem.out_dtype].bytes)
        operands = self.stages * self.patch_bytes + self.slab_filter_bytes
        return operands + staging if self.stages > 1 else max(operands, staging)

    @cached_property
    def splits(self) -> int:
        """How many blocks divide the tiles of one slab and phase. With a pipeline, they fill the GPU once."""
        wanted = self.hardware.sm_count * self.blocks_per_sm // (self.slabs * self.gemm.phases)
        return even_share(self.tiles, wanted) if self.stages > 1 else self.tiles

    @property
    def grid(self) -> int:
        return self.splits * self.gemm.phases * self.slabs

    def headers(self) -> dict[str, str]:
        channels, each = group_sides(self.problem)
        values = {"mmas_n": self.unit[0] // 8, "vectors": self.unit[1], "patch_bytes": self.patch_bytes}
        values["is_even"] = self.warp_columns % each == 0 and self.warp_columns // each * channels % 8 == 0
        return self.headers_with(values | self.values_of("teams", "stores_directly"), {})

    def arguments(self, operands: Operands) -> Arguments:
        return [Pointers.pointing_to(operands)]


@dataclass(frozen=True)
class _LayOutFilters(DeviceFunction):
    """Writes the filters as mma fragments. It is the second function of grouped.cu."""

    plan: ForwardPlan

    source, structs = ForwardPlan.source, ForwardPlan.structs
    function = "grouped_filters"
    starts_early = False

    @property
    def threads(self) -> int:
        """A block writes the fragment of one K step and 8 columns."""
        return 256 // self.plan.element_bytes

    @property
    def prepared_bytes(self) -> int:
        return self.plan.gemm.phases * self.plan.slabs * self.plan.slab_filter_bytes

    @property
    def grid(self) -> int:
        return self.prepared_bytes // (256 * self.plan.format.parts)

    def headers(self) -> dict[str, str]:
        return self.plan.headers()

    def arguments(self, operands: Operands) -> Arguments:
        return [FilterPointers.pointing_to(operands)]


@dataclass(frozen=True, slots=True)
class WgradPointers(Struct):
    x: Annotated[int, Pointer("const In", "a")]
    dy: Annotated[int, Pointer("const In", "b")]
    x_offset: Annotated[int, Pointer("const i64", "a_offset")]
    dy_offset: Annotated[int, Pointer("const i64", "b_offset")]
    partials: Annotated[int, Pointer("float", "workspace")]


@dataclass(frozen=True)
class WgradPlan(GroupedPlan):
    teams: int
    stages: int
    together: int = 2  # the most blocks on an SM

    ops = ("wgrad",)
    source = Path(__file__).with_name("wgrad.cu")
    function = "grouped_wgrad"
    structs = (WgradPointers,)

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterable[Self]:
        columns, (d, _, w) = gemm_of(problem).columns, gemm_of(problem).axes
        slabs = sorted({min(slab, round_up(columns, 16)) for slab in (16, 32, 64)})
        teams = sorted({1, min(d.taps * w.taps, 3)})
        plans = (
            cls(problem, hardware, *tile, *rest, gather=gather)
            for gather in ways_to_gather(problem)
            for tile, *rest in product(tiles_for(problem), slabs, teams, (2,) if gather else (2, 3, 4), (1, 2))
        )
        return (plan for plan in plans if plan.together <= plan.blocks_per_sm and plan.fits())

    def tile_work(self, fetched_bytes: int) -> TileWork:
        steps = self.warps * ceil(self.subtiles / 16)
        products = 2 * steps * self.warp_taps * self.gemm.axes[1].taps * self.strip
        fragments = steps * (self.strip + self.warp_taps * self.strip_reads)
        wavefronts = 2 * self.element_bytes * fragments + fetched_bytes / 64
        reducing = 4 * self.splits * prod(self.problem.shape("w")) / self.costs.reducer_rate
        waits, block_tiles = self.costs.latency_clocks / self.stages, ceil(self.tiles / self.splits)
        return TileWork(products, fragments, wavefronts, fetched_bytes, waits, block_tiles, reducing)

    @property
    def after(self) -> Sequence[DeviceFunction]:
        return [WgradReducer.of_slices(self.problem, self.hardware, self.splits)]

    @cached_property
    def unit(self) -> tuple[int, int]:
        return 16, 2 * ceil(vectors_used(self.problem, 16) / 2)

    @property
    def warps(self) -> int:
        return self.slab // 16 * self.unit[1] // 2 * self.teams

    @property
    def _tap_columns(self) -> int:
        return self.gemm.taps // self.gemm.axes[1].taps

    @property
    def chunks(self) -> int:
        return ceil(self._tap_columns / (self.teams * max(1, _MOST_WARP_TAPS // self.gemm.axes[1].taps)))

    @property
    def warp_taps(self) -> int:
        return ceil(self._tap_columns / (self.teams * self.chunks))

    @property
    def registers(self) -> int:
        return round_up(8 * self.warp_taps * self.gemm.axes[1].taps + self.format.parts * (4 * self.strip + 16) + 36, 8)

    @property
    def _gradient(self) -> tuple[int, ...]:
        return self.tile[0], self.slab, 1, *self.tile[1:]

    @property
    def stage_bytes(self) -> int:
        return self.patch_bytes + self.element_bytes * self.tile[0] * self.pitches_of(self._gradient)[0]

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.element_bytes * self.slab

    @cached_property
    def splits(self) -> int:
        """The split-K factor, which fills the GPU once."""
        wanted = self.hardware.sm_count * min(self.together, self.blocks_per_sm) // (self.slabs * self.chunks)
        return even_share(self.tiles, wanted)

    @property
    def grid(self) -> int:
        return self.slabs * self.chunks * self.splits

    def headers(self) -> dict[str, str]:
        values = self.values_of("stage_bytes", "warp_taps")
        values |= {"pairs": self.unit[1] // 2, "gradient_at": self.patch_bytes}
        values["in_pairs"] = self.problem.channels_last and group_sides(self.problem)[0] % 2 == 0
        gradient = self.gemm.gradient, self._gradient, self.pitches_of(self._gradient)
        return self.headers_with(values, {"Gradient": gradient})

    def arguments(self, operands: Operands) -> Arguments:
        return [WgradPointers.pointing_to(operands)]
