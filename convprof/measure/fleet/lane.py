"""The thread that keeps one device at work, and takes it up again when it is lost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from threading import Event, Lock, Thread

from convprof.errors import InputError
from convprof.kernel.catalog import KernelRef
from convprof.measure.fleet.backlog import MOST_LOSSES, Backlog
from convprof.measure.fleet.hosts import POLL_S, Host, HostLost, Seat, Stopped
from convprof.measure.ledger import Unwritable
from convprof.measure.runner import Runner
from convprof.measure.supervisor import Supervisor
from convprof.problems.problem import Problem
from convprof.text import notice

# A device stays with these through their slow builds and repeats. More would mean fewer fresh processes, but more to
# time again when it is lost.
_BATCH_PROBLEMS = 64


@dataclass(frozen=True, slots=True)
class Assignment:
    backlog: Backlog
    builds_ahead: bool  # for every device of this model on its node
    slow_builds: Lock  # one for each node, as a single pool of compilers takes all its cores


class Lane(Thread):
    """Its workers are started by this thread and stopped before it ends, as they would not outlive it."""

    def __init__(self, seat: Seat, refs: Sequence[KernelRef], timeout_s: float, stop: Event, changed: Event) -> None:
        super().__init__(daemon=True)
        self._seat, self._refs, self._timeout_s = seat, refs, timeout_s
        self._stopped, self._changed = stop, changed
        self._assigned = Event()
        self.assignment: Assignment | None = None
        self.opened: tuple[Host, Supervisor] | None = None  # as they first were
        self.error: BaseException | None = None  # one that ends the whole run
        self.ended = False

    def assign(self, assignment: Assignment | None) -> None:
        """None lets the device go."""
        self.assignment = assignment
        self._assigned.set()

    def run(self) -> None:
        try:
            while self._hold_and_work():
                pass
        except Stopped:
            pass
        except HostLost as error:
            notice(f"{error}; going on without it")
        except InputError as error:
            if self.opened and not isinstance(error, Unwritable):
                notice(f"{self.opened[0].name}: {error}; going on without it")
            else:
                self.error = error
        except BaseException as error:
            self.error = error
        finally:
            self.ended = True
            self._changed.set()

    def _hold_and_work(self) -> bool:
        """Whether the host was lost, and is to be tried again."""
        with self._seat(self._stopped) as host:
            try:
                with Supervisor(host.device, self._refs, self._timeout_s, spawn=host.spawn) as supervisor:
                    self._announce(host, supervisor)
                    return bool(self.assignment and self._work(host, supervisor, self.assignment))
            except InputError as error:
                raise error if self.opened else InputError(f"{host.name}: {error}") from None

    def _announce(self, host: Host, supervisor: Supervisor) -> None:
        _, first = self.opened = self.opened or (host, supervisor)
        if (first.machine.device, first.kernels) != (supervisor.machine.device, supervisor.kernels):
            raise InputError("it came back with another device or other kernels")
        self._changed.set()
        while not self._assigned.wait(POLL_S):
            if self._stopped.is_set():
                raise Stopped

    def _work(self, host: Host, supervisor: Supervisor, assignment: Assignment) -> bool:
        backlog, plan = assignment.backlog, assignment.backlog.plan
        runner = Runner(supervisor, plan, host.gpu)
        batch: list[Problem] = []

        def feed() -> Iterator[Problem]:
            yield batch[0]
            while len(batch) < _BATCH_PROBLEMS and (plan.repeats > 1 or supervisor.deferred):
                if not (problem := backlog.take(host.gpu, wait=False)):
                    return
                batch.append(problem)
                yield problem

        try:
            if assignment.builds_ahead:
                supervisor.start_fast_builds(plan.problems, plan.settings)
            while first := backlog.take(host.gpu, wait=True):
                batch.append(first)
                runner.run(
                    lambda repeat: batch if repeat else feed(), partial(_await_slow_builds, supervisor, assignment)
                )
                backlog.finish(len(batch))
                batch.clear()
        except HostLost as error:
            notice(f"{error}; its unfinished problems go to the next free device")
            if error.at_work and runner.job and runner.job.problem in batch and backlog.blame(runner.job.problem):
                runner.give_up(f"{MOST_LOSSES} workers were lost while running it")
                batch.remove(runner.job.problem)
                backlog.finish(1)
            return True
        finally:
            backlog.leave(host.gpu, batch)
        return False


def _await_slow_builds(supervisor: Supervisor, assignment: Assignment) -> None:
    with assignment.slow_builds:
        problems = dict.fromkeys(job.problem for job in supervisor.deferred)
        supervisor.request_slow_builds(list(problems), assignment.backlog.plan.settings)
        supervisor.await_slow_builds()
