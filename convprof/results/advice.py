"""Which alternatives to a problem are worth their changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, quantiles

from convprof.problems.alternatives import Change
from convprof.results.case import Case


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
    others: tuple[Option, ...] = ()  # likewise
    untimed: tuple[Change, ...] = ()  # no kernel has a time for these


def is_clearly_faster(option: Option, than: Option, threshold_percent: float) -> bool:
    """By the threshold, and with the middle halves of their samples apart."""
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
