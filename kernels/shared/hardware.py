"""The one description of a GPU that every planner is given, and all the constants of their cost models.

The constants are fitted to runs on an H100, and serve for other cards too, since only the ranking of plans rests on
them. `python -m benchmarks.fit_cost_models` fits them again from stored runs. Times are in SM clocks, and a name that
ends in `rate` is in bytes a clock.
"""

from dataclasses import asdict, dataclass, field
from math import ceil
from typing import Self

from convprof.kernel import Target

_H100_SMS = 132
_H100_MEMORY_RATE = 1550  # a copy's 3.0 TB/s
_REGISTERS_PER_PARTITION = 16_384  # an SM has four, and all of a warp's registers lie in one
_RESERVED_BYTES = 1024  # of shared memory, for each block
_MOST_WARPS, _MOST_BLOCKS = 32, 16  # that every architecture's SM holds


@dataclass(frozen=True, slots=True)
class HopperCosts:
    sm_fetch_rate: float = 92  # of TMA, from L2 into one SM
    gpu_fetch_rate: float = 11200  # and into all of them
    row_clocks: float = 1.6  # the least that TMA takes for a row, however short
    fetch_latency_clocks: float = 1330
    wgmma_slowdown: float = 1
    shared_read_slowdown: float = 1.21
    step_clocks: float = 240  # the least for one step of the mainloop
    drain_clocks: float = 136  # of the tensor cores, when no other warpgroup fills the wait
    direct_store_rate: float = 10.3
    tma_store_rate: float = 42.5
    staged_store_rate: float = 29.9
    cluster_split_clocks: float = 673
    copy_rate: float = 984  # of packing an input into the workspace
    launch_clocks: float = 2580
    gather_slowdown: float = 1.1  # of a whole plan, against those that use TMA
    gather_latency_clocks: float = 1090
    word_clocks: float = 22.6  # for each register that a gathering thread fills
    split_clocks: float = 6.47  # for each further bf16 part of it
    scattered_slowdown: float = 3.36  # if the lanes' elements are not neighbours
    fragment_clocks: float = 19.8  # the least for a wgmma that takes a fragment from registers
    register_weight: float = 0.684  # of the time of such a wgmma, among the limits of a step
    lines_slowdown: float = 1.19  # of the shared memory, when fragments are loaded from lines
    wide_copy_clocks: float = 27.3  # for each producer thread to copy 16 bytes of a line
    narrow_copy_clocks: float = 18.2  # or fewer
    find_clocks: float = 40  # for it to find a unit of a line
    lone_slowdown: float = 1.2  # of a step, when no other consumer fills the waits for its loads
    run_store_clocks: float = 3.87  # for a warp to store one run of each thread
    merged_store_clocks: float = 2.38  # or one output, where each column has pixels of its own
    planes_store_rate: float = 82
    planes_staged_rate: float = 44.2
    planes_start_clocks: float = 821
    scheduler_loss: float = 0.742  # of a round, with the tile scheduler
    scheduler_gain: float = 0.98  # the share of the memory's time that is then left
    wgrad_fetch_slowdown: float = 0.974
    wgrad_store_rate: float = 32.8
    wgrad_missed_share: float = 0.468  # of the reads that miss L2 under stream-K
    paired_fetch_slowdown: float = 2  # as neighbouring SMs no longer read the same rows
    exchange_rate: float = 54  # of a tile, between a pair of blocks
    reducer_clocks: float = 6200
    reducer_rate: float = 1300


@dataclass(frozen=True, slots=True)
class MmaCosts:
    mma_clocks: float = 1.5
    fetch_rate: float = 52  # of one SM
    store_rate: float = 20
    latency_clocks: float = 1200
    block_clocks: float = 1300


@dataclass(frozen=True, slots=True)
class StemCosts:
    memory_factor: float = 1.29  # its estimates leave out overheads, so the memory must seem this much faster
    scheduler_gain: float = 0.95  # the share of the time that is left with the tile scheduler
    mma_clocks: float = 1.5
    wait_clocks: float = 3500  # for a patch
    prefetched_wait_clocks: float = 1500
    narrow_tile_slowdown: float = 1.05
    wgmma_wait_clocks: float = 2500
    wgmma_store_clocks: float = 200  # of a square of outputs


@dataclass(frozen=True, slots=True)
class GroupedCosts:
    memory_factor: float = 0.95
    fetch_rate: float = 89.2
    segment_clocks: float = 0.278  # for each run of neighbouring bytes
    latency_clocks: float = 1470
    mma_clocks: float = 0.581
    conversion_clocks: float = 0.25  # for an instruction that rounds or splits a 32-bit input
    lone_mma_clocks: float = 13  # when no other warp hides its latency
    shared_clocks: float = 1.09
    reducer_rate: float = 939
    gather_clocks: float = 2.36  # for a warp to read one element each
    lone_gather_clocks: float = 35.3
    tail_share: float = 0.585  # of the last tiles' work, which nothing overlaps
    launch_clocks: float = 2370  # of a copy


@dataclass(frozen=True, slots=True)
class DepthwiseCosts:
    memory_factor: float = 0.914
    fetch_rate: float = 46.9
    halo_share: float = 0.0364  # of the bytes that are read twice, which cost as much as any
    segment_clocks: float = 0.288  # for each run of neighbouring bytes
    latency_clocks: float = 2260
    in_place_latency_clocks: float = 300  # for each row that is read from global memory
    issue_clocks: float = 0.243  # for an instruction of a warp
    lone_issue_clocks: float = 1.43  # when nothing hides its latency
    shared_clocks: float = 0.834
    access_clocks: float = 5.12  # for a warp to copy one run of a box
    scatter_clocks: float = 2.84
    in_place_slowdown: float = 1.98
    code_clocks: float = 2.05  # for each instruction, the first time that it is fetched
    band_slowdown: float = 1.14
    strip_slowdown: float = 1.07
    slide_slowdown: float = 1.13
    mma_clocks: float = 2.62
    strip_mma_clocks: float = 1.26
    leaving_clocks: float = 5.73  # for each accumulator that a warp of wgrad stores
    reducer_rate: float = 300


@dataclass(frozen=True, slots=True)
class SimtCosts:
    """The first five are for one warp, in clocks of its quarter of an SM."""

    read_clocks: float = 2.5  # for a vector of shared memory
    load_clocks: float = 4  # from global memory
    bundle_clocks: float = 10  # to find it and to put it in shared memory
    step_clocks: float = 40
    store_clocks: float = 24
    lone_slowdown: float = 1.25  # when no other warp hides a warp's latencies
    latency_clocks: float = 700
    block_clocks: float = 2500
    reducer_clocks: float = 3000
    reducer_rate: float = 700


@dataclass(frozen=True, slots=True)
class Costs:
    hopper: HopperCosts = HopperCosts()
    mma: MmaCosts = MmaCosts()
    stem: StemCosts = StemCosts()
    grouped: GroupedCosts = GroupedCosts()
    depthwise: DepthwiseCosts = DepthwiseCosts()
    simt: SimtCosts = SimtCosts()


@dataclass(frozen=True, slots=True)
class Hardware(Target):
    """The SMs and the shared memory of the `Target`, with the rates that go with them."""

    costs: Costs = field(default=Costs(), hash=False)
    l2_bytes: int = 24 << 20  # the part of L2 that holds what every SM reads
    shared_rate: int = 128  # of one SM's shared memory

    @classmethod
    def of(cls, target: Target) -> Self:
        return cls(**asdict(target))

    @property
    def memory_rate(self) -> float:
        """Of device memory. Cards with more SMs have about that much more bandwidth."""
        return _H100_MEMORY_RATE * self.sm_count / _H100_SMS

    def blocks_per_sm(self, threads: int, registers: int, shared_bytes: int) -> int:
        warps = min(_MOST_WARPS, 4 * (_REGISTERS_PER_PARTITION // (32 * registers)))
        by_memory = (self.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)
        return max(1, min(warps // ceil(threads / 32), by_memory, _MOST_BLOCKS))

    def fits_an_sm(self, threads: int, registers: int, shared_bytes: int) -> bool:
        return ceil(threads / 128) * 32 * registers <= _REGISTERS_PER_PARTITION and shared_bytes <= self.shared_bytes
