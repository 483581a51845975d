"""One device's share of a run, and the run's header.

A device measures each problem in turn, then the kernels that waited for slow builds, then each repeat in a new process.
"""

import shlex
import subprocess
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock

from convprof import __version__
from convprof.errors import InputError
from convprof.kernel.contract import Choice
from convprof.measure.messages import Job, Recorder, choices_of
from convprof.measure.sanitize import sanitized
from convprof.measure.supervisor import Supervisor
from convprof.problems.functions import UserFunctions, hash_of
from convprof.problems.problem import Problem
from convprof.store.case import Case, Status, config_key
from convprof.store.header import Header, KernelInfo, Settings, machine_changes, setting_changes
from convprof.store.run_file import CaseIndex, RunWriter


class Unwritable(InputError):
    """The run's file cannot be written. This ends the run, whichever device found it."""


class RunProgress:
    """The cases that are saved so far, in the run's file and in an index. It is safe to use from any thread."""

    def __init__(self, writer: RunWriter, index: CaseIndex) -> None:
        self._writer, self._index, self._lock = writer, index, Lock()

    def write(self, case: Case) -> None:
        with self._locked():
            self._writer.write(case)
            self._index.add(case)

    def cases(self, device: str, problem_id: str) -> list[Case]:
        with self._locked():
            return self._index.of(device, problem_id)

    def remove_times(self, device: str, problem_id: str) -> None:
        with self._locked():
            self._writer.remove_times(device, problem_id)
            self._index.remove_times(device, problem_id)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except InputError as error:
                raise Unwritable(str(error)) from None


_GIVEN_UP = "the problem was given up"


@dataclass(frozen=True, slots=True)
class Plan:
    problems: Collection[Problem]
    settings: Settings
    repeats: int
    progress: RunProgress
    starting: Callable[[str], None]  # called with a problem's name, once for each repeat
    dump: Path | None = None  # the folder for the operands of wrong answers
    waiting: Callable[[], None] = lambda: None  # called when only the kernels with slow builds are left
    sanitizers: Sequence[str] = ()  # the tools of compute-sanitizer that each case must also pass


class Runner:
    """Runs a plan on one device. It reads what is left from the saved cases, so resuming needs no code of its own."""

    def __init__(self, supervisor: Supervisor, plan: Plan, gpu: str | None = None) -> None:
        self._supervisor, self._plan, self._gpu = supervisor, plan, gpu
        self._model = supervisor.machine.device
        self.job: Job | None = None  # the job that was started last

    def run_all(self) -> None:
        self._supervisor.build_ahead(self._plan.problems, self._plan.settings)
        self.run(lambda _: self._plan.problems, self._await_slow_builds)

    def _await_slow_builds(self) -> None:
        self._plan.waiting()
        self._supervisor.await_slow_builds()

    def run(self, problems: Callable[[int], Iterable[Problem]], await_slow_builds: Callable[[], None]) -> None:
        """`problems(repeat)` gives the problems of a repeat. Each is taken only once the device is free."""
        for repeat in range(self._plan.repeats):
            if repeat:
                self._supervisor.retire_worker()
            for problem in problems(repeat):
                self._plan.starting(problem.name)
                if not repeat:
                    self._drop_other_gpus_times(problem)
                self._measure(self._job(problem, repeat))
            if self._supervisor.deferred:
                self.job = self._supervisor.deferred[0]
                await_slow_builds()
            while self._supervisor.deferred:
                self._measure(self._supervisor.deferred.pop(0))

    def give_up(self, cause: str) -> None:
        """Record the latest job's kernels as crashed. Nothing more is tried of its problem, even after a resume."""
        assert self.job
        job = self._job(self.job.problem, self.job.repeat)
        recorder = Recorder(job, self._supervisor.machine)
        for name in job.kernels:
            if (name, config_key({})) not in job.recorded:
                self._write(
                    recorder.case(self._supervisor.kernels[name], None, Status.CRASHED, f"{_GIVEN_UP}: {cause}")
                )

    def _measure(self, job: Job) -> None:
        self.job = job
        cases: Iterable[Case] = self._supervisor.measure(job)
        if self._plan.sanitizers and not job.repeat:
            cases = sanitized(self._supervisor, job, list(cases), self._plan.sanitizers)
        for case in cases:
            self._write(case)

    def _write(self, case: Case) -> None:
        self._plan.progress.write(replace(case, gpu=self._gpu))

    def _drop_other_gpus_times(self, problem: Problem) -> None:
        """Times from two GPUs cannot be compared, so a problem that another GPU left unfinished is timed again."""
        stored = self._plan.progress.cases(self._model, problem.id)
        if any(case.samples_us and case.gpu != self._gpu for case in stored) and self._lacks_times(problem):
            self._plan.progress.remove_times(self._model, problem.id)

    def _lacks_times(self, problem: Problem) -> bool:
        for repeat in range(1, self._plan.repeats):
            job = self._job(problem, repeat)
            wanted = {(name, config_key(each.config)) for name in job.kernels for each in (job.frozen or {})[name]}
            if wanted - job.recorded:
                return True
        # Only a worker knows a kernel's configs, so the way to learn whether any are left is to ask for them.
        deferred, lacks = self._supervisor.deferred, False
        self.job, before = self._job(problem, 0), len(deferred)
        for case in self._supervisor.measure(self.job):
            if case.samples_us:
                lacks = True
            else:
                self._write(case)
        lacks = lacks or len(deferred) > before
        del deferred[before:]
        return lacks

    def _job(self, problem: Problem, repeat: int) -> Job:
        stored = self._plan.progress.cases(self._model, problem.id)
        recorded = frozenset((case.kernel, config_key(case.config)) for case in stored if case.repeat == repeat)
        frozen = passed_choices(stored) if repeat else None
        kernels = tuple(name for name in self._supervisor.kernels if frozen is None or name in frozen)
        if any((case.reason or "").startswith(_GIVEN_UP) for case in stored):
            kernels = ()
        return Job(
            problem,
            kernels,
            self._plan.settings,
            recorded,
            frozen,
            repeat,
            defers=True,
            takes_shortcuts=True,
            dump=self._plan.dump,
        )


def passed_choices(cases: Iterable[Case]) -> dict[str, tuple[Choice, ...]]:
    return choices_of(case for case in cases if case.status is Status.OK and not case.repeat)


def make_header(
    supervisor: Supervisor, settings: Settings, functions: UserFunctions | None, arguments: Sequence[str]
) -> Header:
    kernels = supervisor.kernels.values()
    libraries = dict(supervisor.machine.libraries)
    for kernel in kernels:
        libraries.update(kernel.versions)
    return Header(
        convprof=__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=shlex.join(["convprof", *arguments]),
        git_revision=_git_revision(),
        machine=replace(supervisor.machine, libraries=libraries),
        settings=settings,
        kernels=tuple(KernelInfo(kernel.name, kernel.peer, kernel.source_hash) for kernel in kernels),
        functions_hash=hash_of(functions),
    )


def _git_revision() -> str | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout.strip()

    try:
        return git("rev-parse", "HEAD") + ("-dirty" if git("status", "--porcelain", "--untracked-files=no") else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def require_same_conditions(path: Path, stored: Header, now: Header) -> None:
    """Refuses to resume under other conditions, because one header describes every case of a run."""
    changes = [
        change for machine in now.machines for change in machine_changes(stored.on(machine.device).machine, machine)
    ]
    changes += setting_changes(stored, now)
    if stored.shard != now.shard:
        changes.append(f"--shard was {stored.shard or 'not given'}, and is now {now.shard or 'not given'}")
    if now.functions_hash and not stored.functions_hash:
        changes.append("--functions was not given")
    if stored.command.startswith("convprof gate "):
        changes.append("it holds a gate")
    known = {kernel.name for kernel in stored.kernels}
    changes += [f"kernel {kernel.name} was not part of it" for kernel in now.kernels if kernel.name not in known]
    if changes:
        raise InputError(f"cannot resume {path}: {'; '.join(changes)}. Write a new run with -o, or use --force")
