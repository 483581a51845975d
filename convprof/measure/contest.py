"""The old and new code of one kernel on one problem, from tuning to verdict."""

from collections.abc import Sequence
from dataclasses import replace

from convprof.kernel.choice import Choice
from convprof.measure.baselines import base_name
from convprof.problems.problem import Problem
from convprof.results.case import Case, Status, config_key
from convprof.results.entries import Entry, entry_of
from convprof.results.gate_rule import GateRule, fastest
from convprof.results.measurement import KernelResult, kernel_results
from convprof.results.verdicts import Judgement, Verdict, by_status, takes_part, why_times_differ_in_kind

TUNING = 0  # the `repeat` of the process that tunes. Its times chose the winners, so they are no evidence


class Contest:
    def __init__(self, problem: Problem, label: str, kernel: str, tuned: Sequence[Case]) -> None:
        self.problem, self._label = problem, label
        self.sides = (base_name(kernel), kernel)
        self._cases = [case for case in tuned if case.kernel in self.sides]
        self.frozen: dict[str, tuple[Choice, ...]] = {}
        self.judgement: Judgement | None = None
        base, new = self._entries()
        self.takes_part = takes_part(base) or takes_part(new)
        if self.takes_part:
            self.judgement = by_status(base, new)
        if self.is_open:
            assert base and new
            # Noise decides between near-equal configs, so each side gets both winners where it offers them.
            winners = dict.fromkeys(config_key(entry.config) for entry in (base, new))
            self.frozen = {side: self._offered(side, list(winners)) for side in self.sides}

    @property
    def is_open(self) -> bool:
        return self.takes_part and self.judgement is None

    def needs_check(self) -> bool:
        """Whether a frozen config has yet to pass: a search may prune one unchecked."""
        passed = {(case.kernel, config_key(case.config)) for case in self._cases if case.status is Status.OK}
        return any((side, config_key(each.config)) not in passed for side in self.sides for each in self.frozen[side])

    def record(self, cases: Sequence[Case]) -> None:
        """Take in what one process measured."""
        own = [case for case in cases if case.kernel in self.sides]
        self._cases += own
        if lost := [case for case in own if case.status is not Status.OK]:
            for case in lost:
                # A failure with no config is the whole kernel's.
                kept = (each for each in self.frozen[case.kernel] if case.config and each.config != case.config)
                self.frozen[case.kernel] = tuple(kept)
            self.judgement = by_status(*self._entries())
            if not self.judgement and not all(self.frozen.values()):
                reason = f"{lost[0].kernel} was {lost[0].status} in a later process: {lost[0].reason}"
                self.judgement = Judgement(*self._entries(), Verdict.NOT_COMPARABLE, reason)

    def look(self, rule: GateRule, is_last: bool) -> None:
        judgement = self._by_time(rule)
        if is_last or judgement.verdict is not Verdict.INCONCLUSIVE:
            self.judgement = judgement

    def _by_time(self, rule: GateRule) -> Judgement:
        base, new = self._entries()
        assert base and new
        timed = {
            (case.kernel, config_key(case.config), case.repeat): case
            for case in self._cases
            if case.repeat != TUNING and case.time_us
        }
        keys = {side: [config_key(choice.config) for choice in self.frozen[side]] for side in self.sides}
        repeats = [
            repeat
            for repeat in sorted({repeat for *_, repeat in timed})
            if all((side, key, repeat) in timed for side in self.sides for key in keys[side])
        ]
        if not repeats:
            return Judgement(base, new, Verdict.INCONCLUSIVE, "tuned, but not yet timed in a fresh process")
        entries, times_us = [], []
        for side, entry in zip(self.sides, (base, new), strict=True):
            by_config = {key: [timed[side, key, repeat].time_us or 0.0 for repeat in repeats] for key in keys[side]}
            winner = fastest(by_config)
            last = timed[side, winner, repeats[-1]]
            entries.append(entry._replace(config=last.config, timer=last.timer))
            times_us.append(by_config[winner])
        verdict, estimate = rule.judge(*times_us)
        judgement = Judgement(entries[0], entries[1], verdict, None, estimate, rule.threshold_percent, len(repeats))
        reason = why_times_differ_in_kind(*entries)
        return replace(judgement, verdict=Verdict.NOT_COMPARABLE, reason=reason) if reason else judgement

    def _entries(self) -> tuple[Entry | None, Entry | None]:
        results: dict[str, KernelResult] = {result.best.case.kernel: result for result in kernel_results(self._cases)}
        base, new = (entry_of(results[side], self._label) if side in results else None for side in self.sides)
        return base, new

    def _offered(self, side: str, keys: Sequence[str]) -> tuple[Choice, ...]:
        usable = {
            config_key(case.config): Choice(case.config, case.default)
            for case in self._cases
            if case.kernel == side and case.status in (Status.OK, Status.PRUNED)
        }
        return tuple(usable[key] for key in keys if key in usable)
