"""The problems near a given one that a model could use in its place, and which of them are worth the change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median, quantiles

from convprof.errors import InputError
from convprof.problems.elements import ELEMENTS
from convprof.problems.functions import functions_of
from convprof.problems.inline import to_inline
from convprof.problems.problem import CHANNELS_FIRST, CHANNELS_LAST, Problem
from convprof.problems.sources import Selection
from convprof.store.case import Case

_NEAR_TYPES = {
    "fp64": ("fp32",),
    "fp32": ("tf32", "fp16", "bf16"),
    "tf32": ("fp16", "bf16"),
    "fp16": ("bf16",),
    "bf16": ("fp16",),
    "fp8_e4m3": ("fp8_e5m2",),
    "fp8_e5m2": ("fp8_e4m3",),
}
_CHANNEL_MULTIPLE = 8


@dataclass(frozen=True, slots=True)
class Change:
    kind: str  # "layout", "type" or "channels"
    settings: tuple[str, ...]  # as --set takes them
    cost: str  # what the measured time does not show


def near_changes(problem: Problem, has_tf32: bool) -> list[Change]:
    """A view keeps its layout and channels, which are those of the tensor around it."""
    dtypes = [dtype for dtype in _NEAR_TYPES.get(problem.dtype, ()) if has_tf32 or dtype != "tf32"]
    changes = [_type_change(problem, dtype) for dtype in dtypes]
    if not problem.view:
        layout = (CHANNELS_FIRST if problem.channels_last else CHANNELS_LAST)[problem.rank - 1]
        changes.insert(0, Change("layout", (f"layout={layout}",), "the layers around it must use that layout too"))
        if padded := _padded_channels(problem):
            changes.append(Change("channels", padded, "the tensors must be stored padded, with zero filters"))
    return [change for change in changes if changed(problem, [change])]


def changed(problem: Problem, changes: Sequence[Change]) -> Problem | None:
    """Returns the problem with the changes made, or None if they make it invalid."""
    settings = [setting for change in changes for setting in change.settings]
    try:
        (other,) = Selection([to_inline(problem)], settings, functions=functions_of(problem)).problems()
    except InputError:
        return None
    return replace(other, name="/".join([problem.name, *settings]), count=problem.count)


def _type_change(problem: Problem, dtype: str) -> Change:
    old, new = ELEMENTS[problem.dtype], ELEMENTS[dtype]
    losses = ["precision"] if dtype == "tf32" or new.precision_bits < old.precision_bits else []
    if problem.dtype == "tf32" and dtype == "fp16":
        losses = []  # both multiply 11 bits
    if new.min_exponent > old.min_exponent:
        losses.append("range")
    return Change("type", (f"dtype={dtype}",), f"{dtype} has less {' and '.join(losses)}")


def _padded_channels(p: Problem) -> tuple[str, ...]:
    """Depthwise layers get more groups, and the others wider ones."""
    if p.groups == p.c > 1:
        groups = _rounded_up(p.c, _CHANNEL_MULTIPLE)
        padded = {"c": groups, "k": p.k // p.c * groups, "groups": groups}
    else:
        padded = {field: _rounded_up(getattr(p, field), _CHANNEL_MULTIPLE * p.groups) for field in "ck"}
    return tuple(f"{field}={value}" for field, value in padded.items() if value != getattr(p, field))


def _rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True, slots=True)
class Option:
    """One way to compute a layer. With no changes and no other kernel, it is the layer as given."""

    changes: tuple[Change, ...]
    other_kernel: bool  # or another config
    case: Case  # with the samples of every round

    @property
    def time_us(self) -> float:
        return median(self.case.samples_us)

    @property
    def is_given(self) -> bool:
        return not (self.changes or self.other_kernel)

    def is_part_of(self, other: "Option") -> bool:
        return self is not other and set(self.changes) <= set(other.changes) and self.other_kernel <= other.other_kernel


@dataclass(frozen=True, slots=True)
class Explanation:
    cases: tuple[Case, ...]  # all that were tried; the first is of the problem as given
    given: Option | None = None  # None if the base kernel has no time for it
    advised: tuple[Option, ...] = ()  # the greatest saving first
    others: tuple[Option, ...] = ()  # in the same order
    untimed: tuple[Change, ...] = ()  # no kernel has a time for these


def is_clearly_faster(option: Option, than: Option, threshold_percent: float) -> bool:
    """Whether it is faster by the threshold, and the interquartile ranges of the samples do not overlap."""
    if option.time_us > than.time_us * (1 - threshold_percent / 100):
        return False
    return _quartiles(option)[2] < _quartiles(than)[0]


def pays(option: Option, among: Sequence[Option], threshold_percent: float) -> bool:
    """Whether it beats every option that makes only some of its changes, or none."""
    return all(is_clearly_faster(option, part, threshold_percent) for part in among if part.is_part_of(option))


def ranked(options: Sequence[Option], threshold_percent: float) -> tuple[tuple[Option, ...], tuple[Option, ...]]:
    """The alternatives that pay, and the rest, each from the fastest."""
    alternatives = sorted((option for option in options if not option.is_given), key=lambda each: each.time_us)
    advised = tuple(option for option in alternatives if pays(option, options, threshold_percent))
    return advised, tuple(option for option in alternatives if option not in advised)


def _quartiles(option: Option) -> list[float]:
    samples_us = option.case.samples_us
    return quantiles(samples_us, method="inclusive") if len(samples_us) > 1 else [*samples_us] * 3
