"""The messages between the parent process and a worker, and how either of them records a case.

A worker that cannot go on answers with an exception, which the supervisor raises.
"""

import concurrent.futures
import shlex
import traceback
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import convprof
from convprof.analysis.bottlenecks import Span
from convprof.backends.cuda.cache import CompileError
from convprof.backends.target import Target
from convprof.kernel.catalog import KernelRef
from convprof.kernel.contract import Choice, KernelTraits, Unsupported
from convprof.problems.functions import functions_of, paths_of
from convprof.problems.inline import to_inline
from convprof.problems.problem import Problem
from convprof.shipped import KERNELS_DIR
from convprof.store.case import Case, Status, as_typed
from convprof.store.header import RUNNING_OLDER_CODE, Machine, Settings
from convprof.store.roofline import floor, measured_floor

CaseKey = tuple[str, str]  # a kernel's name and a config's key
FailedBuilds = Mapping[str, tuple[str, str | None]]  # a CompileError's message and detail, by cache key


@dataclass(frozen=True, slots=True)
class Open:
    """Open a device and load kernels. Answered by `Opened`."""

    device: str
    refs: tuple[KernelRef, ...]
    traces_faults: bool = True  # print Python's stack when the process crashes


@dataclass(frozen=True, slots=True)
class Opened:
    machine: Machine
    target: Target
    kernels: tuple[KernelTraits, ...]


@dataclass(frozen=True, slots=True)
class Job:
    """One problem and its kernels. Answered by any number of `Step` and `Case`, then `Done`."""

    problem: Problem
    kernels: tuple[str, ...]
    settings: Settings
    recorded: frozenset[CaseKey] = frozenset()  # cases to leave out
    frozen: Mapping[str, tuple[Choice, ...]] | None = None  # by kernel: these configs, and no search
    repeat: int = 0
    check: bool = True  # False only for frozen configs that have passed, or if only a peer's time is wanted
    alone: bool = False  # build and time each case by itself, to find which one faults
    defers: bool = False  # leave out a kernel with slow builds that are not in the cache, and answer `Deferred`
    failed_builds: FailedBuilds = field(default_factory=dict)
    most_workspace_bytes: int | None = None  # a config that needs more is unsupported
    takes_shortcuts: bool = False  # a quick search may drop a hopeless kernel, and recall an earlier search
    lists: bool = False  # build nothing, and answer `Offered` for each kernel that takes the problem
    screens: bool = False  # under check_only: make only the first rounds of the check
    dump: Path | None = None  # the parent's folder for the `Dump` of each wrong answer
    # In place of a search: launch the frozen configs for CUPTI, ncu or compute-sanitizer, and answer `Probed`.
    probe: Literal["trace", "counters", "sanitizer"] | None = None


@dataclass(frozen=True, slots=True)
class Probed:
    key: CaseKey
    spans: tuple[Span, ...] = ()  # of one call, from a trace
    missing: str | None = None  # why a trace has none


@dataclass(frozen=True, slots=True)
class Offered:
    kernel: str
    choices: tuple[Choice, ...]


@dataclass(frozen=True, slots=True)
class Dump:
    """The operands of the case that is sent next, as the bytes of an .npz file."""

    content: bytes


@dataclass(frozen=True, slots=True)
class Deferred:
    kernel: str


@dataclass(frozen=True, slots=True)
class Step:
    """What the worker is about to do, so that a crash or a hang can be attributed to a case."""

    doing: str
    kernel: str | None = None  # None for the harness's own work
    choice: Choice | None = None
    cases: int = 1  # how many cases' timeouts it may take; 0 for no limit
    shared: bool = False  # other cases are at work too, so a fault may be theirs
    apart: bool = False  # one of the checker's many repeats, which has a timeout of its own and adds to no other


@dataclass(frozen=True, slots=True)
class Done:
    pass


@dataclass(frozen=True, slots=True)
class Prebuild:
    """Fill the cache for these problems, in order. Answered only if `slow`, by a dict of the `FailedBuilds`."""

    target: Target
    refs: tuple[KernelRef, ...]
    problems: Collection[Problem]
    settings: Settings
    slow: bool = False  # all these kernels have slow builds


Answer = Case | Offered | Dump | Probed

_LONGEST_REASON = 400
_PACKAGE = Path(convprof.__file__).parent
_THREAD_POOLS = Path(concurrent.futures.__file__).parent


@dataclass(frozen=True, slots=True)
class Recorder:
    job: Job
    machine: Machine

    def case(
        self,
        kernel: KernelTraits,
        choice: Choice | None,
        status: Status,
        reason: str | None = None,
        detail: str | None = None,
        *,
        needs_timing: bool = False,
        **measured: Any,
    ) -> Case:
        """`needs_timing` marks a failure that a check alone does not repeat."""
        problem = self.job.problem
        floor_us, limit = floor(problem, self.machine)
        if status.failed:
            command = self._command(kernel, choice) + ("" if needs_timing else " --check-only")
            detail = "\n".join(filter(None, [detail, f"repeat: {command}"]))
        return Case(
            problem,
            problem.id,
            self.machine.device,
            kernel.name,
            status,
            config=choice.config if choice else {},
            reason=reason and " ".join(reason.split())[:_LONGEST_REASON],
            detail=detail,
            peer=kernel.peer,
            by_group=kernel.by_group,
            default=bool(choice and choice.default),
            repeat=self.job.repeat,
            floor_us=_rounded(floor_us),
            measured_floor_us=_rounded(measured_floor(problem, self.machine)),
            limit=limit,
            **measured,
        )

    def _command(self, kernel: KernelTraits, choice: Choice | None) -> str:
        words = ["--kernel", kernel.typed]
        for key, value in (choice.config if choice else {}).items():
            words += ["--config", f"{key}={as_typed(value)}"]
        for path in paths_of(functions_of(self.job.problem)):
            words += ["--functions", path]
        if self.job.settings.seed:
            words += ["--seed", str(self.job.settings.seed)]
        if self.machine.kind == "cpu":
            words += ["--device", "cpu"]
        if self.machine.device.endswith(RUNNING_OLDER_CODE.format(self.machine.arch)):
            words += ["--arch", self.machine.arch]
        return f'convprof run "{to_inline(self.job.problem)}" {shlex.join(words)}'


def choices_of(cases: Iterable[Case]) -> dict[str, tuple[Choice, ...]]:
    """As a job's `frozen`."""
    choices: dict[str, tuple[Choice, ...]] = {}
    for case in cases:
        choices[case.kernel] = (*choices.get(case.kernel, ()), Choice(case.config, case.default))
    return choices


def _rounded(time_us: float | None) -> float | None:
    return time_us and float(f"{time_us:.5g}")


def error_text(error: BaseException) -> str:
    """The error's message. The `__str__` of a kernel's own exception may itself raise."""
    try:
        return str(error).strip()
    except Exception:
        return "(its message cannot be printed)"


def classify(error: BaseException, otherwise: Status) -> tuple[Status, str, str | None]:
    """The status, reason and detail for an error that a kernel raised."""
    first_line, *more = error_text(error).split("\n")
    if isinstance(error, Unsupported):
        return Status.UNSUPPORTED, first_line or "the kernel declined it", None
    if isinstance(error, CompileError):
        return Status.BUILD_FAILED, first_line, error.detail
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return Status.OUT_OF_MEMORY, first_line or "out of memory", None
    if type(error).__name__ in ("CompileException", "CompilationError"):  # CuPy's and Triton's, at the first call
        otherwise = Status.BUILD_FAILED
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not _is_plumbing(Path(each.filename))]
    places = [f"{frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[:3]]
    return otherwise, f"{type(error).__name__}: {first_line}".rstrip(": "), "\n".join([*more[:3], *places]) or None


def _is_plumbing(path: Path) -> bool:
    """Whether a frame is the harness's, or of the thread pool that it builds in."""
    return path.is_relative_to(_THREAD_POOLS) or (
        path.is_relative_to(_PACKAGE) and not path.is_relative_to(KERNELS_DIR)
    )
