"""A whole run: every problem in turn, then what waited for slow builds, then the same cases in fresh processes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from convprof.kernel.choice import Choice
from convprof.measure.messages import CaseKey, Job
from convprof.measure.supervisor import Supervisor
from convprof.problems.problem import Problem
from convprof.results.case import Case, Status, config_key
from convprof.results.header import Settings


class Runner:
    def __init__(self, supervisor: Supervisor, settings: Settings, repeats: int, stored: Iterable[Case] = ()) -> None:
        self._supervisor, self._settings, self._repeats = supervisor, settings, repeats
        self._recorded: dict[tuple[str, int], set[CaseKey]] = defaultdict(set)
        self._passed: dict[str, dict[str, tuple[Choice, ...]]] = defaultdict(dict)
        for case in stored:
            self._recorded[case.id, case.repeat].add((case.kernel, config_key(case.config)))
            self._note(case)

    def cases(self, problems: Sequence[Problem], starting: Callable[[Problem], None]) -> Iterator[Case]:
        self._supervisor.build_ahead(problems, self._settings)
        for repeat in range(self._repeats):
            if repeat:
                self._supervisor.retire_worker()
            for problem in problems:
                starting(problem)
                yield from self._measure(self._job(problem, repeat))
            while self._supervisor.deferred:
                self._supervisor.await_slow_builds()
                yield from self._measure(self._supervisor.deferred.pop(0))

    def _measure(self, job: Job) -> Iterator[Case]:
        for case in self._supervisor.measure(job):
            self._note(case)
            yield case

    def _job(self, problem: Problem, repeat: int) -> Job:
        frozen = self._passed[problem.id] if repeat else None
        kernels = tuple(name for name in self._supervisor.kernels if frozen is None or name in frozen)
        recorded = frozenset(self._recorded.pop((problem.id, repeat), ()))
        return Job(problem, kernels, self._settings, recorded, frozen, repeat, defers=True)

    def _note(self, case: Case) -> None:
        if self._repeats > 1 and case.status is Status.OK and not case.repeat:
            passed = self._passed[case.id]
            passed[case.kernel] = (*passed.get(case.kernel, ()), Choice(case.config, case.default))
