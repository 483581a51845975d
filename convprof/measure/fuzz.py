"""Checks kernels on drawn problems, and shrinks each failure to a minimal problem."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from random import Random
from typing import TypeVar

from convprof.kernel.contract import Choice
from convprof.measure.crew import Crew
from convprof.measure.messages import Job, Offered
from convprof.measure.supervisor import Supervisor
from convprof.problems.functions import UserFunctions, with_functions
from convprof.problems.fuzzing import Drawer, oddities, simpler
from convprof.problems.problem import Problem
from convprof.store.case import Case, Config, Status
from convprof.store.header import Settings

_MOST_FLOPS = {"cpu": 2e6, "cuda": 2e9}
_MOST_ELEMENTS = {"cpu": 20_000, "cuda": 4_000_000}
_DRAWS_AHEAD = {"cpu": 4, "cuda": 24}  # a GPU's workers wait for compilers, some much longer than others
_OTHER_CONFIGS = 2
_EXAMPLES = 500
_WHOLE_CHECK_EVERY = 8  # the other problems get only the check's first rounds, which are many times faster
_LEAST_SHRINKING_S = 30.0
_LOOKALIKES_SHARE = 0.25  # of the time so far, for shrinking failures that may be known ones
_FATAL = (Status.CRASHED, Status.TIMEOUT)

_Item = TypeVar("_Item")
_Pick = Callable[[Sequence[Choice]], list[Choice]]


@dataclass(slots=True)
class Counts:
    """Of one kernel's problems."""

    tried: int = 0
    declined: int = 0
    failed: int = 0
    cases: int = 0
    unshrunk: int = 0  # failures that resemble one that was shrunk


@dataclass(frozen=True, slots=True)
class Failure:
    case: Case
    is_minimal: bool  # False if time ran out while it was shrunk


@dataclass(slots=True)
class _Subject:
    name: str
    drawer: Drawer
    counts: Counts = field(default_factory=Counts)


@dataclass(frozen=True, slots=True)
class _Draw:
    subject: _Subject
    problem: Problem
    screens: bool
    cases: Future[list[Case]]


class Fuzzer:
    """Results are taken in the order of the draws, so they do not depend on the number of workers."""

    def __init__(
        self,
        supervisor: Supervisor,
        settings: Settings,
        overrides: Sequence[str],
        functions: UserFunctions | None,
        found: Callable[[Failure], None],
    ) -> None:
        self._kind, self._settings, self._overrides, self._found = supervisor.target.kind, settings, overrides, found
        self._functions = functions
        self._subjects = [_Subject(name, self._drawer()) for name in supervisor.kernels]
        self.counts = {subject.name: subject.counts for subject in self._subjects}
        self.failures: list[Failure] = []
        self._began, self._end, self._lookalikes_s = 0.0, 0.0, 0.0

    def examples(self) -> Iterator[Problem]:
        """Enough problems to learn the keys of the kernels' configs."""
        drawer = self._drawer()
        return islice(iter(drawer.draw, None), _EXAMPLES)

    def _drawer(self) -> Drawer:
        return Drawer(self._settings.seed, self._overrides, _MOST_FLOPS[self._kind], _MOST_ELEMENTS[self._kind])

    def run(self, crew: Crew, budget_s: float, most_problems: int | None, most_failures: int) -> None:
        """A failure that is found late may be shrunk past the budget."""
        self._began = time.monotonic()
        self._end = self._began + budget_s
        for draw in _ahead(self._draws(crew, most_problems), _DRAWS_AHEAD[self._kind]):
            self._count(crew, draw)
            if time.monotonic() >= self._end or len(self.failures) >= most_failures:
                return

    def _draws(self, crew: Crew, most_problems: int | None) -> Iterator[_Draw]:
        """The kernels take turns."""
        subjects = list(self._subjects)
        for turn in count() if most_problems is None else range(most_problems):
            for subject in list(subjects):
                if problem := subject.drawer.draw():
                    screens, sample = turn % _WHOLE_CHECK_EVERY > 0, _sampled(f"{self._settings.seed} {problem.id}")
                    check = partial(self._check, subject.name, problem, sample, screens)
                    yield _Draw(subject, problem, screens, crew.submit(check))
                else:
                    subjects.remove(subject)
            if not subjects:
                return

    def _count(self, crew: Crew, draw: _Draw) -> None:
        counts, cases = draw.subject.counts, draw.cases.result()
        counts.tried, counts.cases = counts.tried + 1, counts.cases + len(cases)
        if not cases:
            counts.declined += 1
            draw.subject.drawer.decline(draw.problem)
        elif failed := next((case for case in cases if case.status.failed), None):
            counts.failed += 1
            self._follow_up(crew, failed, counts, draw.screens)
        else:
            draw.subject.drawer.accept(draw.problem)

    def _check(self, kernel: str, problem: Problem, pick: _Pick, screens: bool, supervisor: Supervisor) -> list[Case]:
        """The cases of the picked configs, less those that the kernel declines."""
        problem = with_functions(problem, self._functions)
        *_, offer = None, *supervisor.offers(problem, [kernel], self._settings)
        cases = [offer] if isinstance(offer, Case) else []
        if isinstance(offer, Offered):
            frozen = {kernel: tuple(pick(offer.choices))}
            for case in supervisor.measure(Job(problem, (kernel,), self._settings, frozen=frozen, screens=screens)):
                cases.append(case)
                if case.status.failed and not supervisor.has_worker:  # the other configs are not worth a new one
                    break
        return [case for case in cases if case.status is not Status.UNSUPPORTED]

    def _follow_up(self, crew: Crew, case: Case, counts: Counts, screens: bool) -> None:
        """A common bug must not use up the time for finding rare ones."""
        began, odd = time.monotonic(), oddities(case.problem)
        alike = [oddities(each.case.problem) for each in self.failures if _kind(each.case) == _kind(case)]
        may_be_known = any(each <= odd for each in alike)
        if may_be_known and self._lookalikes_s > _LOOKALIKES_SHARE * (began - self._began):
            counts.unshrunk += 1
            return
        failure = self._shrunk(crew, case, screens, max(self._end, began + _LEAST_SHRINKING_S))
        if oddities(failure.case.problem) in alike:
            self._lookalikes_s += time.monotonic() - began
        else:
            self.failures.append(failure)
            self._found(failure)

    def _shrunk(self, crew: Crew, case: Case, screens: bool, deadline: float) -> Failure:
        """Takes the first simpler problem that fails in the same way, until none does."""
        passed: set[str] = set()
        has_shrunk, resume_at = True, 0
        while has_shrunk:
            # After a success, the steps that have just failed are the least likely to work, so they come last.
            has_shrunk, pick = False, _nearest(case.config)
            steps = (
                (step, problem, crew.submit(partial(self._check, case.kernel, problem, pick, screens), is_urgent=True))
                for step, problem in simpler(case.problem, self._overrides, resume_at)
                if problem.id not in passed
            )
            # A crash costs each worker that meets it a restart, so those steps are tried few at a time.
            for step, problem, cases in _ahead(steps, crew.size // (4 if case.status in _FATAL else 1) - 1):
                if again := next((each for each in cases.result() if _kind(each) == _kind(case)), None):
                    case, has_shrunk, resume_at = again, True, step
                if time.monotonic() >= deadline:
                    return Failure(case, is_minimal=False)
                if again:
                    break
                passed.add(problem.id)
        return Failure(case, is_minimal=True)


def _ahead(items: Iterator[_Item], lead: int) -> Iterator[_Item]:
    """Each item, once so many of those after it have been made."""
    made = deque(islice(items, max(0, lead)))
    for item in items:
        made.append(item)
        yield made.popleft()
    yield from made


def _kind(case: Case) -> tuple[str, Status]:
    return case.kernel, case.status


def _sampled(seed: str) -> _Pick:
    """Picks the default config, and others at random."""
    return lambda choices: [choices[0], *Random(seed).sample(choices[1:], min(_OTHER_CONFIGS, len(choices) - 1))]


def _nearest(config: Config) -> _Pick:
    """Picks this config, or the one most like it where a simpler problem does not have it."""
    return lambda choices: [max(choices, key=lambda each: sum(config.get(k) == v for k, v in each.config.items()))]
