"""The verdict on one pair of cases, and the exit status that follows from many."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from convprof.errors import Exit
from convprof.results.case import Status
from convprof.results.entries import Entry
from convprof.results.intervals import Estimate


class Verdict(StrEnum):
    """From the worst."""

    BROKEN = "broken"
    MISSING = "missing"
    REGRESSED = "regressed"
    INCONCLUSIVE = "inconclusive"
    NOT_COMPARABLE = "not_comparable"
    IMPROVED = "improved"
    ADDED = "added"
    UNCHANGED = "unchanged"


_ORDER = {verdict: index for index, verdict in enumerate(Verdict)}
_DECIDED = (Verdict.IMPROVED, Verdict.UNCHANGED)


@dataclass(frozen=True, slots=True)
class Judgement:
    base: Entry | None
    new: Entry | None
    verdict: Verdict
    reason: str | None = None
    estimate: Estimate | None = None
    threshold_percent: float | None = None
    processes: int | None = None  # on the side that has fewer
    detail: str | None = None  # of a failure

    @property
    def subject(self) -> Entry:
        entry = self.new or self.base
        assert entry
        return entry


@dataclass(frozen=True, slots=True)
class Comparison:
    judgements: tuple[Judgement, ...]  # worst first
    unlike: tuple[str, ...] = ()  # the differences of device or timing mode that keep it from being a check
    differences: tuple[str, ...] = ()  # others, which may explain a change
    notes: tuple[str, ...] = ()  # how it was judged
    finished: bool = True

    def fails(self, verdict: Verdict, strict: bool) -> bool:
        if verdict is Verdict.BROKEN:
            return True
        failing = verdict in (Verdict.MISSING, Verdict.REGRESSED) or (strict and verdict is Verdict.INCONCLUSIVE)
        return failing and not self.unlike

    def outcome(self, strict: bool) -> tuple[Exit, str]:
        """The exit status, and a few words for it."""
        seen = {judgement.verdict for judgement in self.judgements}
        if any(self.fails(verdict, strict) for verdict in seen):
            return Exit.FAILED, "failed"
        if not self.finished:
            return Exit.NOTHING_RAN, "unfinished"
        if self.unlike and Verdict.NOT_COMPARABLE in seen:
            return Exit.NOTHING_RAN if strict else Exit.OK, "not a check"
        if seen.isdisjoint(_DECIDED):
            return Exit.NOTHING_RAN, "nothing was decided"
        if strict and Verdict.NOT_COMPARABLE in seen:
            return Exit.NOTHING_RAN, "not all could be checked"
        return Exit.OK, "passed"


def worst_first(judgements: Iterable[Judgement]) -> tuple[Judgement, ...]:
    return tuple(
        sorted(judgements, key=lambda each: (_ORDER[each.verdict], -each.estimate.ratio if each.estimate else 0.0))
    )


def by_interval(ratio: float, low: float, high: float, threshold_percent: float) -> Verdict:
    """A regression must be shown to pass the threshold, and a pass must rule that out."""
    limit = 1 + threshold_percent / 100
    if low > limit:
        return Verdict.REGRESSED
    if ratio < 1 / limit:
        return Verdict.IMPROVED if high < 1 else Verdict.INCONCLUSIVE
    return Verdict.UNCHANGED if high <= limit else Verdict.INCONCLUSIVE


def takes_part(entry: Entry | None) -> bool:
    return entry is not None and (entry.status is Status.OK or entry.status.failed)


def by_status(base: Entry | None, new: Entry | None) -> Judgement | None:
    """None when both are ok, which leaves it to their times. At least one of them takes part."""
    if new and new.failures:
        known = {(each.config, each.gave_bad_answer) for each in base.failures} if base else set()
        for failure in new.failures:
            if (failure.config, failure.gave_bad_answer) not in known:
                which = f"config {failure.config} is " if new.status is Status.OK and failure.config != "{}" else ""
                reason = f"{'' if takes_part(base) else 'new, and '}{which}{failure.text}"
                return Judgement(base, new, Verdict.BROKEN, reason, detail=failure.detail)
    base_ok = base is not None and base.status is Status.OK
    if new and new.status is Status.OK:
        return None if base_ok else Judgement(base, new, Verdict.ADDED, f"base: {_state(base)}")
    if not base_ok:
        return Judgement(base, new, Verdict.NOT_COMPARABLE, f"base: {_state(base)}; new: {_state(new)}")
    return Judgement(base, new, Verdict.BROKEN if takes_part(new) else Verdict.MISSING, f"new: {_state(new)}")


def why_times_differ_in_kind(base: Entry, new: Entry) -> str | None:
    if base.timer != new.timer and base.timer and new.timer:
        return f"timed by {base.timer} in base and by {new.timer} in new"
    return None


def _state(entry: Entry | None) -> str:
    if entry is None:
        return "not run"
    return f"{entry.status} ({entry.reason})" if entry.reason else entry.status.value
