"""What a profile holds, and which one thing limits its case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil

from convprof.store.case import Case

_SATURATED = 0.7  # of a unit's peak, beyond which nothing else can gain much
_BUSY = 0.5
_NOTABLE = 0.25  # of the SMs' time, or of the accesses to shared memory
_SHORT_US = 5.0  # a launch of an H100 takes about half of this to start and to drain
_MAIN_SHARE = 0.9  # of a call, for its longest launch to stand for it unnamed

# What ncu calls a stall, in plain words.
_STALLS = {
    "long_scoreboard": "global memory",
    "lg_throttle": "room in the queue of global loads and stores",
    "short_scoreboard": "shared memory",
    "mio_throttle": "room in the queue of shared loads and stores",
    "math_pipe_throttle": "a busy arithmetic pipe",
    "barrier": "a barrier",
    "gmma": "wgmma",
    "wait": "the result of an earlier instruction",
    "no_instruction": "the instruction cache",
}


@dataclass(frozen=True, slots=True)
class Counters:
    """Of one launch. A unit's activity is a share of its peak over the whole launch."""

    tensor_pipe: float | None = None
    dram: float | None = None
    l2: float | None = None
    l1: float | None = None  # shared memory is part of it
    shared: float | None = None
    issue: float | None = None  # of the slots in which an instruction can start
    fp64_pipe: float | None = None
    dram_bytes: float | None = None
    l2_bytes: float | None = None
    occupancy: float | None = None
    possible_occupancy: float | None = None
    waves: float | None = None
    idle_sms: float | None = None  # of the time for which the busiest SM works, on average over the SMs
    bank_conflicts: float | None = None  # of the cycles of shared memory
    stalls: Mapping[str, float] = field(default_factory=dict)  # of the warps' time, the largest first


@dataclass(frozen=True, slots=True)
class Span:
    """One launch of a call."""

    name: str
    time_us: float | None
    overlap_us: float = 0.0  # for how much of that an earlier launch of the call was still running
    counters: Counters | None = None

    @property
    def own_us(self) -> float:
        return (self.time_us or 0.0) - self.overlap_us


@dataclass(frozen=True, slots=True)
class Profile:
    case: Case
    spans: tuple[Span, ...] = ()
    missing: tuple[str, ...] = ()  # what could not be measured, and why

    @property
    def launches_us(self) -> float | None:
        return sum(span.own_us for span in self.spans) or None

    @property
    def main(self) -> Span | None:
        return max(self.spans, key=lambda span: span.own_us, default=None)

    def traffic_bytes(self, name: str) -> float | None:
        """`dram_bytes` or `l2_bytes`, over all the launches."""
        counted = [getattr(span.counters, name) for span in self.spans if span.counters]
        return sum(counted) if counted and None not in counted else None


@dataclass(frozen=True, slots=True)
class Bottleneck:
    kind: str
    text: str  # follows "is limited by"


def bottleneck(profile: Profile) -> Bottleneck | None:
    """What limits the longest launch. None without counters."""
    if not (main := profile.main) or not main.counters:
        return None
    found, share = _of_launch(profile, main, main.counters), main.own_us / (profile.launches_us or 1.0)
    if share >= _MAIN_SHARE or not share:
        return found
    place = f"launch {profile.spans.index(main) + 1} of {len(profile.spans)} ({share:.0%} of the call)"
    return Bottleneck(found.kind, f"{found.text}, in {place}")


def _of_launch(profile: Profile, main: Span, counters: Counters) -> Bottleneck:
    share, unit = max(_units(profile, counters), key=lambda each: each[0])
    if share >= _SATURATED:
        return unit
    if main.time_us and main.own_us < _SHORT_US:
        return Bottleneck("launch", f"the cost of a launch, as it has only {main.own_us:.1f} µs of work")
    if unfilled := _unfilled(counters, is_busy=share >= _BUSY):
        return unfilled
    if share >= _BUSY:
        return unit
    text = f"latency: no unit is over {share:.0%} busy"
    if counters.occupancy is not None:
        text += f" at {counters.occupancy:.0%} occupancy"
    for stall, waiting in list(counters.stalls.items())[:1]:
        text += f", and warps spend {waiting:.0%} of their time waiting for {_STALLS.get(stall, stall)}"
    return Bottleneck("latency", text)


def _units(profile: Profile, counters: Counters) -> list[tuple[float, Bottleneck]]:
    case, dram, conflicts = profile.case, counters.dram or 0.0, counters.bank_conflicts or 0.0
    # ncu runs a launch alone, and so misses the writes that are still in L2 at its end.
    if case.limit == "memory" and case.cache == "cold" and case.floor_us and case.time_us:
        dram = max(dram, case.floor_us / case.time_us)
    # All that DRAM delivers passes through L2, so L2 is only to blame while DRAM has room.
    units = [
        (dram, "memory", "memory bandwidth, at {:.0%} of DRAM's peak"),
        (counters.tensor_pipe, "tensor cores", "the tensor cores, which are busy {:.0%} of the time"),
        (counters.l2 if dram < _SATURATED else None, "L2", "the L2 cache, at {:.0%} of its peak"),
        (counters.fp64_pipe, "CUDA cores", "the fp64 pipe, which is busy {:.0%} of the time"),
        (counters.issue, "instructions", "its instructions, which fill {:.0%} of the issue slots"),
    ]
    if conflicts >= _NOTABLE and (counters.shared or 0.0) >= _BUSY * (counters.l1 or 0.0):
        text = (
            f"bank conflicts, which take {100 * conflicts:.0f}% of the cycles of shared memory, at {{:.0%}} of its peak"
        )
        units.append((counters.l1, "bank conflicts", text))
    else:
        units.append((counters.l1, "L1", "the L1 cache and shared memory, at {:.0%} of their peak"))
    return [(share or 0.0, Bottleneck(kind, text.format(share or 0.0))) for share, kind, text in units]


def _unfilled(counters: Counters, is_busy: bool) -> Bottleneck | None:
    idle, waves = counters.idle_sms or 0.0, counters.waves or 0.0
    if idle >= _NOTABLE and waves < 1:
        return Bottleneck("idle SMs", f"too few blocks, or uneven ones: the SMs are idle {idle:.0%} of the time")
    if idle >= _NOTABLE:
        return Bottleneck("tail wave", f"a tail wave: in {waves:.2f} waves, the SMs are idle {idle:.0%} of the time")
    # A last wave that is spread over all the SMs leaves none idle, but with too few warps to hide any latency.
    if waves > 1 and 1 - waves / ceil(waves) >= _NOTABLE and not is_busy:
        return Bottleneck("tail wave", f"a tail wave: the last of {ceil(waves)} is only {waves % 1:.0%} full")
    return None
