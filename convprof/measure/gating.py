"""The gate's loop: tune both sides once, then time them together in fresh processes until each case is decided."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from convprof.measure.baselines import base_name
from convprof.measure.contest import TUNING, Contest
from convprof.measure.messages import Job
from convprof.measure.supervisor import BudgetSpent, Supervisor
from convprof.problems.problem import Problem
from convprof.results.case import Case
from convprof.results.gate_rule import GateRule
from convprof.results.header import Settings
from convprof.results.verdicts import Comparison, Verdict, worst_first

Progress = Callable[[int], AbstractContextManager[Callable[[str], None]]]

_MOST_SPARES = 8


class Gate:
    def __init__(
        self, supervisor: Supervisor, settings: Settings, save: Callable[[Case], None], progress: Progress
    ) -> None:
        self._supervisor, self._settings, self._save, self._progress = supervisor, settings, save, progress
        self._contests: list[Contest] = []

    def run(
        self, problems: Sequence[Problem], labels: Mapping[str, str], threshold_percent: float, first_look: int
    ) -> Comparison:
        rule, untuned, finished = GateRule(1, threshold_percent, first_look), len(problems), True
        try:
            self._supervisor.build_ahead(problems, self._settings)
            self._start_spares(first_look)
            self._supervisor.await_slow_builds()
            with self._progress(len(problems)) as starting:
                for problem in problems:
                    starting(f"tuning {labels[problem.id]}")
                    self._tune(problem, labels[problem.id])
                    untuned -= 1
            rule = replace(rule, cases=len(self._open()))
            for done, look in zip((0, *rule.looks), rule.looks, strict=False):
                self._time(range(done + 1, look + 1))
                for contest in self._open():
                    contest.look(rule, is_last=look == rule.looks[-1])
        except BudgetSpent:
            finished = False
            for contest in self._open():
                contest.look(rule, is_last=True)
        judgements = worst_first(contest.judgement for contest in self._contests if contest.judgement)
        notes = [f"Threshold {threshold_percent:g}%, with old and new code interleaved in each process."]
        if not finished:
            left = f" with {untuned:,} of {len(problems):,} problems still to tune" if untuned else ""
            notes.append(f"The budget ran out{left}.")
        elif any(judgement.verdict is Verdict.INCONCLUSIVE for judgement in judgements):
            notes.append("An inconclusive case is noisy or close to the threshold; a larger --repeat may settle it.")
        return Comparison(judgements, notes=tuple(notes), finished=finished)

    def _open(self) -> list[Contest]:
        return [contest for contest in self._contests if contest.is_open]

    def _tune(self, problem: Problem, label: str) -> None:
        names = tuple(self._supervisor.kernels)
        cases = list(self._measure(Job(problem, names, self._settings, repeat=TUNING)))
        olds = set(map(base_name, names))
        self._contests += [Contest(problem, label, name, cases) for name in names if name not in olds]

    def _time(self, repeats: range) -> None:
        by_problem: dict[str, list[Contest]] = defaultdict(list)
        for contest in self._open():
            by_problem[contest.problem.id].append(contest)
        with self._progress(len(repeats) * len(by_problem)) as starting:
            for repeat in repeats:
                if not self._open():
                    return
                self._supervisor.retire_worker()
                self._start_spares(repeats.stop - repeat)
                for contests in by_problem.values():
                    starting(f"process {repeat} of {repeats[-1]}")
                    if still_open := [contest for contest in contests if contest.is_open]:
                        self._time_once(still_open, repeat)

    def _time_once(self, contests: Sequence[Contest], repeat: int) -> None:
        # Whichever is bound first gets other addresses, so the sides take turns.
        order = 1 if repeat % 2 else -1
        frozen = {side: contest.frozen[side] for contest in contests for side in contest.sides[::order]}
        check = any(contest.needs_check() for contest in contests)
        job = Job(contests[0].problem, tuple(frozen), self._settings, frozen=frozen, repeat=repeat, check=check)
        cases = list(self._measure(job))
        for contest in contests:
            contest.record(cases)

    def _measure(self, job: Job) -> Iterator[Case]:
        for case in self._supervisor.measure(job):
            self._save(case)
            yield case

    def _start_spares(self, wanted: int) -> None:
        self._supervisor.start_spares(min(wanted, _MOST_SPARES, (os.cpu_count() or 1) // 2))
