"""The problems that the devices of one model have yet to finish."""

from collections import Counter, deque
from collections.abc import Iterable
from threading import Condition, Event

from convprof.measure.fleet.hosts import POLL_S, Stopped
from convprof.measure.runner import Plan
from convprof.problems.problem import Problem

MOST_LOSSES = 2  # of hosts at work on one problem. The first may be chance; each further try may cost a node


class Backlog:
    """A problem is with one device at a time, and goes back to the one that began it if that is there."""

    def __init__(self, model: str, plan: Plan, gpus: Iterable[str], stop: Event) -> None:
        self.model, self.plan, self._stop = model, plan, stop
        self.unfinished = len(plan.problems)
        self._untouched = iter(plan.problems)
        self._returned: deque[Problem] = deque()
        self._reserved: dict[str, deque[Problem]] = {gpu: deque() for gpu in gpus}
        self._losses: Counter[str] = Counter()
        self._changed = Condition()

    def take(self, gpu: str, wait: bool) -> Problem | None:
        """With `wait`, None means that all is finished: until then, another device may yet give some back."""
        with self._changed:
            own = self._reserved.setdefault(gpu, deque())
            while not self._stop.is_set():
                while not own and (problem := self._next()):
                    self._reserved.get(self._begun_on(problem) or gpu, own).append(problem)
                if own:
                    return own.popleft()
                if not (wait and self.unfinished):
                    return None
                self._changed.wait(POLL_S)
        raise Stopped

    def finish(self, count: int) -> None:
        with self._changed:
            self.unfinished -= count
            self._changed.notify_all()

    def leave(self, gpu: str, unfinished: Iterable[Problem]) -> None:
        with self._changed:
            self._returned.extendleft(reversed([*unfinished, *self._reserved.pop(gpu, ())]))
            self._changed.notify_all()

    def blame(self, problem: Problem) -> bool:
        """Note that a host was lost while on this problem, and say whether that is once too often."""
        with self._changed:
            self._losses[problem.id] += 1
            return self._losses[problem.id] >= MOST_LOSSES

    def _next(self) -> Problem | None:
        return self._returned.popleft() if self._returned else next(self._untouched, None)

    def _begun_on(self, problem: Problem) -> str | None:
        cases = self.plan.ledger.cases(self.model, problem.id)
        telling = [case for case in cases if case.samples_us] or cases
        return telling[-1].gpu if telling else None
