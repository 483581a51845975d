"""Sends jobs to a worker process, and replaces the worker when it crashes or hangs."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Self

from convprof.backends.cuda.compilers import cache_key
from convprof.errors import InputError
from convprof.files import file_stem, replacing, write_errors
from convprof.kernel.catalog import KernelRef
from convprof.kernel.contract import KernelTraits
from convprof.kernel.pins import require_offered
from convprof.measure.messages import (
    Answer,
    Deferred,
    Done,
    Dump,
    FailedBuilds,
    Job,
    Offered,
    Open,
    Opened,
    Prebuild,
    Probed,
    Recorder,
    Step,
)
from convprof.measure.process import Worker, WorkerEnded, WorkerKilled, WorkerProcess, WorkerUnderTool
from convprof.problems.problem import Problem
from convprof.store.case import Case, Config, Status, config_key
from convprof.store.header import Settings
from convprof.text import notice

_LOADING_S = 60.0  # the least that a kernel gets to import its libraries, whatever the timeout
_WAIT_S = 1.0  # a longer wait is made of several of these


class BudgetSpent(Exception):
    pass


class Supervisor:
    """Entering the context opens the device. `kernels` then holds those that were asked for and can run on it."""

    def __init__(
        self,
        device: str,
        refs: Sequence[KernelRef],
        timeout_s: float,
        budget_s: float | None = None,
        spawn: Callable[[str], Worker] = WorkerProcess,
        traces_faults: bool = True,
    ) -> None:
        self._spawn, self._traces_faults = spawn, traces_faults
        self._device, self.refs, self._timeout_s = device, tuple(refs), timeout_s
        self._budget_s, self._budget_end = budget_s, inf
        self._worker: Worker | None = None
        self._spares: list[Worker] = []
        self._builder: Worker | None = None
        self._slow_request: Prebuild | None = None  # until it is answered
        self._slow_builder: Worker | None = None
        self._failed_builds: FailedBuilds = {}
        self.deferred: list[Job] = []  # jobs that `measure` put off until their slow builds are done
        self.kernels: dict[str, KernelTraits] = {}
        self.left_out: list[KernelTraits] = []  # wanted by a group, but lacking a library

    def __enter__(self) -> Self:
        started = time.monotonic()
        try:
            opened = self._open()
        except BaseException:
            self.close()
            raise
        self.machine, self.target = opened.machine, opened.target
        for ref, kernel in zip(self.refs, opened.kernels, strict=True):
            if ref.groups and not (ref.is_wanted(kernel.group) and self.target.kind in kernel.devices):
                continue
            if ref.groups and kernel.missing:
                self.left_out.append(kernel)
            else:
                self.kernels[ref.name] = kernel
        self.refs = tuple(ref for ref in self.refs if ref.name in self.kernels)
        self._budget_end = started + self._budget_s if self._budget_s else inf
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.retire_worker()
        for process in filter(None, [*self._spares, self._builder, self._slow_builder]):
            process.stop()

    def twin(self) -> "Supervisor":
        """Another for the same device and kernels. It starts its own worker when it needs one, and must be closed."""
        twin = Supervisor(self._device, self.refs, self._timeout_s, None, self._spawn, self._traces_faults)
        twin.machine, twin.target, twin.kernels = self.machine, self.target, self.kernels
        return twin

    def cancel(self) -> None:
        """From any thread: this job and every later one raise BudgetSpent."""
        self._budget_end = -inf

    @contextmanager
    def under_tool(self, kernels: Collection[str], command: Callable[[str], Sequence[str]]) -> Iterator["Supervisor"]:
        """Another supervisor for some of these kernels, with what is left of the budget, whose workers run under a
        tool. A worker that fails is replaced, so `command` is given a name for each one's files, which sort in order.
        """
        workers: list[WorkerUnderTool] = []

        def spawn(device: str) -> WorkerUnderTool:
            workers.append(WorkerUnderTool(command(f"{len(workers):06}"), device))
            return workers[-1]

        refs = [ref for ref in self.refs if ref.name in kernels]
        left_s = max(self._budget_end - time.monotonic(), 1e-9) if self._budget_s else None
        with Supervisor(self._device, refs, self._timeout_s, left_s, spawn, traces_faults=False) as watched:
            yield watched
            workers[-1].finish()

    def drop_kernel(self, name: str) -> None:
        del self.kernels[name]
        self.refs = tuple(ref for ref in self.refs if ref.name != name)

    @property
    def has_worker(self) -> bool:
        return self._worker is not None

    def start_worker(self) -> Worker:
        """The current one, or else a new one that has opened the device."""
        if time.monotonic() >= self._budget_end:
            raise BudgetSpent
        if not self._worker:
            self._open()
        assert self._worker
        return self._worker

    def retire_worker(self) -> None:
        """The next job gets a fresh process."""
        if self._worker:
            self._worker.stop()
            self._worker = None

    def start_spares(self, count: int) -> None:
        """Let workers import their libraries while they wait. Nothing else may run while the CPU is timed."""
        while self.target.kind == "cuda" and len(self._spares) < count:
            self._spares.append(self._spawn(self._device))

    def build_ahead(self, problems: Collection[Problem], settings: Settings) -> None:
        self.request_slow_builds(problems, settings)
        self.start_fast_builds(problems, settings)

    def request_slow_builds(self, problems: Collection[Problem], settings: Settings) -> None:
        if slow := tuple(ref for ref in self.refs if self.kernels[ref.name].slow_builds):
            self._slow_request = Prebuild(self.target, slow, problems, settings, slow=True)
            if self.target.kind == "cuda":
                self._start_slow_builder()

    def start_fast_builds(self, problems: Collection[Problem], settings: Settings, only: Collection[str] = ()) -> None:
        """For all kernels, or `only` some. It ends the builds of an earlier call."""
        fast = {name for name, kernel in self.kernels.items() if kernel.builds_ahead and not kernel.slow_builds}
        refs = tuple(ref for ref in self.refs if ref.name in fast and (ref.name in only or not only))
        if self.target.kind == "cuda" and refs and len(problems) > 1:
            if self._builder:
                self._builder.stop()
            self._builder = self._spawn("cpu")
            self._builder.send(Prebuild(self.target, refs, problems, settings))

    def _start_slow_builder(self) -> Worker:
        if not self._slow_builder:
            self._slow_builder = self._spawn("cpu")
            self._slow_builder.send(self._slow_request)
        return self._slow_builder

    def await_slow_builds(self) -> None:
        """Only the budget limits this wait, because --timeout applies to one case and a binary serves many."""
        if not self._slow_request:
            return
        notice(
            f"waiting for the builds of {', '.join(ref.name for ref in self._slow_request.refs)}, which are then cached"
        )
        builder = self._start_slow_builder()
        try:
            if isinstance(failed := builder.receive(self._budget_end), dict):
                self._failed_builds = {**self._failed_builds, **failed}
        except TimeoutError:
            raise BudgetSpent from None
        except WorkerEnded:
            pass  # the measuring worker builds what is left, and finds the case to blame
        builder.stop()
        self._slow_request = self._slow_builder = None

    def measure(self, job: Job) -> Iterator[Case]:
        """Yields each case of the job once, except those of the kernels that it defers."""
        dump = None
        for message in self._exchange(job):
            if isinstance(message, Case):
                yield _with_dump(message, dump, job.dump) if dump and job.dump else message
            dump = message if isinstance(message, Dump) else None

    def offers(self, problem: Problem, kernels: Iterable[str], settings: Settings) -> list[Offered | Case]:
        """For each kernel, all its configs that meet the pins, or the case that says why it has none."""
        job = Job(problem, tuple(kernels), replace(settings, tune="full"), lists=True)
        return [message for message in self._exchange(job) if isinstance(message, Offered | Case)]

    def probe(self, job: Job) -> list[Probed | Case]:
        """For each frozen config, what the probe found, or the case that says why it failed."""
        return [message for message in self._exchange(job) if isinstance(message, Probed | Case)]

    def _exchange(self, job: Job) -> Iterator[Answer]:
        job = replace(job, failed_builds=self._failed_builds)
        killed_at: set[object] = set()
        while True:
            self.start_worker().send(job)
            step, spent_s = Step("starting", cases=0), 0.0
            try:
                while True:
                    adds_up = bool(step.cases) and not step.apart
                    message, waited_s = self._receive(self._timeout_s * (step.cases or inf) - spent_s * adds_up)
                    spent_s += waited_s * adds_up
                    if isinstance(message, Done):
                        return
                    if isinstance(message, Step):
                        if (message.kernel, message.choice) != (step.kernel, step.choice):
                            spent_s = 0.0
                        step = message
                    elif isinstance(message, Deferred):
                        self.deferred.append(replace(job, kernels=(message.kernel,), defers=False))
                        job = replace(job, kernels=tuple(name for name in job.kernels if name != message.kernel))
                    elif isinstance(message, Case):
                        job = _without(job, message)
                        yield message
                    elif isinstance(message, Probed):
                        job = replace(job, recorded=job.recorded | {message.key})
                        yield message
                    elif isinstance(message, Offered | Dump):
                        yield message
            except (WorkerEnded, TimeoutError) as error:
                self.retire_worker()
                key = step.kernel, config_key(step.choice.config if step.choice else {})
                # A kernel that kills its own process does so again, and a signal from outside does not come again.
                if isinstance(error, WorkerKilled) and (point := (key, bool(step.cases), step.shared)) not in killed_at:
                    killed_at.add(point)
                    self._start_over(error)
                    continue
                hung = isinstance(error, TimeoutError)
                # A hang in parallel builds belongs to the awaited build, but a crash could come from any of them.
                if step.shared and not job.alone and not (hung and step.kernel):
                    job = replace(job, alone=True)
                    continue
                cause = f"no end after {self._timeout_s:g} s (--timeout)" if hung else str(error)
                status, recorder = _status_after(error, step), Recorder(job, self.machine)
                if not step.kernel or key in job.recorded:
                    # No case is to blame, so another try would end the same way.
                    for name in job.kernels:
                        yield recorder.case(self.kernels[name], None, status, f"{cause} between cases")
                    return
                case = recorder.case(self.kernels[step.kernel], step.choice, status, f"{cause} while {step.doing}")
                job = _without(job, case)
                yield case

    def _start_over(self, error: WorkerKilled) -> None:
        notice(f"{error}; trying again in a new one")
        self.retire_worker()
        while self._spares:  # the signal may have reached them too
            self._spares.pop().stop()

    def _open(self, was_killed: bool = False) -> Opened:
        self._worker = self._spares.pop(0) if self._spares else self._spawn(self._device)
        self._worker.send(Open(self._device, self.refs, self._traces_faults))
        doing, limit_s = "opening the device", max(_LOADING_S, self._timeout_s)
        try:
            while not isinstance(message := self._receive(limit_s)[0], Opened):
                if isinstance(message, Step):
                    doing = f"loading kernel {message.kernel}"
        except (WorkerEnded, TimeoutError) as error:
            if isinstance(error, WorkerKilled) and not was_killed:
                self._start_over(error)
                return self._open(was_killed=True)
            raise InputError(f"{str(error) or f'no end after {limit_s:g} s'} while {doing}") from None
        for kernel in message.kernels:
            if kernel.source_hash != self.kernels.get(kernel.name, kernel).source_hash:
                raise InputError(f"the source of kernel {kernel.name} changed during the run; start it again")
        return message

    def _receive(self, limit_s: float) -> tuple[object, float]:
        """The next message and the wait for it, less any time for which the run was suspended, as by Ctrl-Z."""
        assert self._worker
        message, waited_s = None, 0.0
        while message is None:
            began = time.monotonic()
            with suppress(TimeoutError):
                message = self._worker.receive(min(began + min(limit_s - waited_s, _WAIT_S), self._budget_end))
            waited_s += min(time.monotonic() - began, 2 * _WAIT_S)
            if message is None and time.monotonic() >= self._budget_end:
                raise BudgetSpent
            if message is None and waited_s >= limit_s:
                raise TimeoutError
        if isinstance(message, Exception):
            raise message
        return message, waited_s


def introduce(supervisor: Supervisor, device: str) -> None:
    """Tells the user about a fallback to the CPU, and about kernels that are left out."""
    if device == "auto" and supervisor.target.kind == "cpu":
        notice("no GPU found; running on the CPU")
    for kernel in supervisor.left_out:
        notice(f"{kernel.name} is left out: {kernel.missing}")


def check_pins(supervisors: Sequence[Supervisor], problems: Iterable[Problem], settings: Settings) -> None:
    """Refuses a key of `--config` that none of the kernels has, before anything is built."""
    unpinned = Settings(tune="full") if settings.tune == "full" else Settings()

    def offers() -> Iterator[list[Config] | None]:
        for problem in problems:
            for supervisor in supervisors:
                for offer in supervisor.offers(problem, supervisor.kernels, unpinned):
                    if isinstance(offer, Offered):
                        yield [choice.config for choice in offer.choices]
                    elif offer.status.failed:
                        yield None

    with suppress(BudgetSpent):  # the first job finds it too
        require_offered(settings.pinned, offers())


def _with_dump(case: Case, dump: Dump, folder: Path) -> Case:
    key = cache_key(case.device, case.id, case.kernel, case.config_key, case.repeat)
    path = folder / f"{file_stem(case.problem.name, case.kernel)}-{key[:8]}.npz"
    with replacing(path) as partial, write_errors(path):
        partial.write_bytes(dump.content)
    return replace(case, detail=f"{case.detail}\nsaved: {path}")


def _status_after(error: Exception, step: Step) -> Status:
    if isinstance(error, TimeoutError):
        return Status.TIMEOUT
    if isinstance(error, WorkerKilled) and error.perhaps_for_memory and not step.cases:
        return Status.OUT_OF_MEMORY  # twice in convprof's own work, when no code of the kernel's was running
    return Status.CRASHED


def _without(job: Job, case: Case) -> Job:
    return replace(job, recorded=job.recorded | {(case.kernel, config_key(case.config))})
