"""Opens every device, decides which take part, and waits while they work through the problems."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf
from threading import Event, Lock
from typing import NamedTuple, Self

from convprof.errors import InputError
from convprof.kernel.catalog import KernelRef
from convprof.measure.fleet.backlog import Backlog
from convprof.measure.fleet.hosts import POLL_S, Host, Seat
from convprof.measure.fleet.lane import Assignment, Lane
from convprof.measure.runner import Plan
from convprof.measure.supervisor import BudgetSpent, Supervisor
from convprof.results.agreement import machine_changes
from convprof.text import notice


class DevicesLost(Exception):
    """Problems are left, and no device of their model. The message names it."""


class _Member(NamedTuple):
    lane: Lane
    host: Host
    supervisor: Supervisor


class Fleet:
    """Opens the devices as it is entered."""

    def __init__(
        self, seats: Sequence[Seat], refs: Sequence[KernelRef], timeout_s: float, budget_s: float | None
    ) -> None:
        self._stop, self._changed = Event(), Event()
        self._lanes = [Lane(seat, refs, timeout_s, self._stop, self._changed) for seat in seats]
        self._budget_end = time.monotonic() + budget_s if budget_s else inf
        self._models: dict[str, list[_Member]] = {}

    def __enter__(self) -> Self:
        try:
            for lane in self._lanes:
                lane.start()
            self._wait_until(lambda: all(lane.opened or lane.ended for lane in self._lanes))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        for lane in self._lanes:
            if lane.is_alive():
                lane.join()

    def choose(self, each_model: bool, resumed: Sequence[str] = ()) -> list[Supervisor]:
        """Settle which devices take part, and give a supervisor that speaks for each of their models."""
        members = [_Member(lane, *lane.opened) for lane in self._lanes if lane.opened]
        if not members:
            raise InputError("no device could be held; see whether other jobs have them, with ray status")
        _require_same_sources(members)
        counts = Counter(member.supervisor.machine.device for member in members)
        chosen = max(counts, key=lambda model: (model in resumed, counts[model]))
        for member in members:
            model = member.supervisor.machine.device
            if each_model or model == chosen:
                reason = _why_unlike(member, self._models.setdefault(model, []))
            else:
                reason = f"it is a {model}; --each-gpu-model runs every problem on every model"
            if reason:
                notice(f"{member.host.name} is left out: {reason}")
                member.lane.assign(None)
            else:
                self._models[model].append(member)
        notice("running on " + ", ".join(f"{len(group)} × {model}" for model, group in self._models.items()))
        return [group[0].supervisor for group in self._models.values()]

    def run(self, plan: Plan) -> None:
        plan = replace(plan, starting=_in_turn(plan.starting, len(plan.problems) * plan.repeats * len(self._models)))
        slow_builds: dict[str, Lock] = defaultdict(Lock)
        backlogs = [
            Backlog(model, plan, (member.host.gpu for member in group), self._stop)
            for model, group in self._models.items()
        ]

        def is_settled(backlog: Backlog) -> bool:
            return not backlog.unfinished or all(member.lane.ended for member in self._models[backlog.model])

        try:
            for backlog in backlogs:
                builders = {member.host.node: member.lane for member in self._models[backlog.model]}
                for lane, host, _ in self._models[backlog.model]:
                    lane.assign(Assignment(backlog, builders[host.node] is lane, slow_builds[host.node]))
            self._wait_until(lambda: all(map(is_settled, backlogs)), self._budget_end)
        finally:
            self.__exit__()  # nothing may write once the caller has closed the run
        if lacking := [backlog.model for backlog in backlogs if backlog.unfinished]:
            raise DevicesLost(", ".join(lacking))

    def _wait_until(self, condition: Callable[[], bool], deadline: float = inf) -> None:
        while True:
            self._changed.clear()
            met = condition()
            for lane in self._lanes:
                if lane.error:
                    raise lane.error
            if met:
                return
            if time.monotonic() >= deadline:
                raise BudgetSpent
            self._changed.wait(POLL_S)


def _in_turn(starting: Callable[[str], None], total: int) -> Callable[[str], None]:
    """For several threads. A problem that moves starts twice, and must not take the count past its end."""
    lock, steps = Lock(), iter(range(total))

    def start(name: str) -> None:
        with lock:
            if next(steps, None) is not None:
                starting(name)

    return start


def _require_same_sources(members: Sequence[_Member]) -> None:
    seen: dict[str, tuple[str, str]] = {}
    for _, host, supervisor in members:
        for name, kernel in supervisor.kernels.items():
            source_hash, where = seen.setdefault(name, (kernel.source_hash, host.name))
            if source_hash != kernel.source_hash:
                raise InputError(f"kernel {name} differs between {where} and {host.name}; install one convprof on both")


def _why_unlike(member: _Member, group: Sequence[_Member]) -> str | None:
    """The header has one machine for each model, and which device gets a problem must not decide its cases."""
    if not group:
        return None
    if twin := next((other for other in group if other.host.gpu == member.host.gpu), None):
        return f"it is the same GPU as {twin.host.name}"
    first, own = group[0].supervisor, member.supervisor
    changes = machine_changes(first.machine, own.machine)
    changes += [
        f"kernel {name} or its libraries differ"
        for name in {**first.kernels, **own.kernels}
        if first.kernels.get(name) != own.kernels.get(name)
    ]
    return f"against {group[0].host.name}, {'; '.join(changes)}" if changes else None
