"""Which kernel and config each problem is exported with, on each GPU: a table's winner, or else a first choice."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from convprof.backends.target import Target, typical_target
from convprof.errors import InputError
from convprof.export.recording import Code, NotExportable, record, require_exportable
from convprof.kernel.catalog import KernelRef, built_in_names, select
from convprof.kernel.contract import (
    Built,
    Kernel,
    Unsupported,
    all_configs,
    require_deterministic,
    require_workspace_within,
)
from convprof.kernel.loading import load
from convprof.kernel.pins import require_offered
from convprof.kernel.programs import Step
from convprof.measure.building import compiler_threads, offered_configs
from convprof.measure.messages import classify
from convprof.measure.supervisor import Supervisor, check_pins
from convprof.measure.tune import Tuner
from convprof.problems.problem import Problem
from convprof.store.case import Config, Status
from convprof.store.header import Settings
from convprof.store.tuning_table import Limits, Winner


@dataclass(frozen=True, slots=True)
class Request:
    problem: Problem
    target: Target
    winner: Winner | None = None
    hint: Winner | None = None  # it won where other fields were dynamic, and so comes first among the first choices


@dataclass(frozen=True, slots=True)
class Variant:
    """One problem's code for one GPU. Without a winner, its config is a first choice, which nothing has checked."""

    problem: Problem
    target: Target
    winner: Winner | None
    kernel: Kernel
    config: Config
    built: Built
    code: Code

    @property
    def steps(self) -> list[Step]:
        return [step for program in self.code.programs for step in program.steps]


def table_requests(winners: Sequence[Winner], targets: Sequence[Target]) -> list[Request]:
    """For the GPUs of the table. If there are `targets`, for those alone, whether they have a winner or not."""
    newest: dict[Problem, dict[str, Winner]] = {winner.problem: {} for winner in winners}
    for winner in sorted(winners, key=lambda each: each.created):
        newest[winner.problem][winner.device] = winner
    only_arch = targets[0].arch if len(targets) == 1 else None
    requests = []
    for problem, by_device in newest.items():
        won = []
        for winner in by_device.values():
            if not (arch := winner.arch or only_arch):
                raise InputError(f"the table does not name the architecture of {winner.device}; give it as one --arch")
            if arch.startswith("sm_"):
                target = typical_target(arch)
                won.append(Request(problem, replace(target, sm_count=winner.sm_count or target.sm_count), winner))
        for target in targets:
            own = [each for each in won if each.target.capability == target.capability]
            requests += own or [Request(problem, target)]
        requests += () if targets else won
    if not requests:
        raise InputError("the table has no winner on a GPU; tune on one, or give --arch for first choices")
    return requests


def made_dynamic(requests: Iterable[Request], dynamic: tuple[str, ...]) -> list[Request]:
    """A winner for other dynamic fields is another build, which nothing has checked."""
    found: dict[tuple[Problem, Target, str | None], Request] = {}
    for each in sorted(requests, key=lambda each: each.problem.dynamic == dynamic):
        other = Request(replace(each.problem, dynamic=dynamic), each.target, hint=each.winner)
        found[other.problem, each.target, each.winner.device if each.winner else None] = (
            each if each.problem == other.problem else other
        )
    return list(found.values())


def tuned_requests(
    supervisor: Supervisor, problems: Sequence[Problem], pinned: Mapping[str, str], targets: Sequence[Target]
) -> list[Request]:
    """Finds the winners on the supervisor's GPU. Raises InputError if a problem has none."""
    settings = Settings(pinned=pinned)
    check_pins([supervisor], problems, settings)
    with TemporaryDirectory(prefix="convprof-") as scratch:
        tuner = Tuner(supervisor, settings, None, Limits(), Path(scratch, "table.jsonl"), replace=True)
        tuner.run(problems, lambda name: None)
    won = {winner.problem for winner in tuner.winners}
    for problem, cases in zip(problems, tuner.cases, strict=True):
        if problem not in won:
            reasons = dict.fromkeys(f"\n  {case.kernel}: {case.status}: {case.reason}" for case in cases)
            raise InputError(f"no kernel passes {problem.name} on {supervisor.machine.device}{''.join(reasons)}")
    return table_requests(tuner.winners, targets)


class Builder:
    def __init__(self, refs: Sequence[KernelRef], pinned: Mapping[str, str], limits: Limits) -> None:
        self._pinned, self._limits = pinned, limits
        loaded = [(ref, load(ref, "cpu")) for ref in refs]
        self._kernels = {kernel.traits.name: kernel for _, kernel in loaded}
        named = [kernel for ref, kernel in loaded if not ref.groups]
        for kernel in named:
            if reason := _refusal(kernel):
                raise InputError(f"kernel {kernel.traits.name} cannot be exported: {reason}")
        grouped = (each for ref, each in loaded if ref.groups and ref.is_wanted("own") and not _refusal(each))
        self._in_order = [*named, *sorted(grouped, key=lambda each: -each.priority)]
        if not self._in_order:
            raise InputError("none of those kernels can be exported; --kernel own has convprof's")

    @property
    def kernel_names(self) -> list[str]:
        """Of those that can be exported."""
        return [kernel.traits.name for kernel in self._in_order]

    def build(self, requests: Sequence[Request]) -> list[Variant]:
        for request in requests:
            require_exportable(request.problem)
        offers = (offered_configs(kernel, each.problem, each.target) for each in requests for kernel in self._in_order)
        require_offered(self._pinned, offers)
        for name in {each.winner.kernel for each in requests if each.winner} - self._kernels.keys():
            if name in built_in_names():
                self._kernels[name] = load(select([name])[0], "cpu")
        with ThreadPoolExecutor(compiler_threads(0)) as pool:
            return list(pool.map(self._variant, requests))

    def _variant(self, request: Request) -> Variant:
        return self._winner(request, request.winner) if request.winner else self._first_choice(request)

    def _winner(self, request: Request, winner: Winner) -> Variant:
        where = f"{request.problem.name} on {winner.device}: its winner {winner.kernel}"
        if not (kernel := self._kernels.get(winner.kernel)):
            raise InputError(f"{where} is not built in; give its path with --kernel")
        if refusal := _refusal(kernel):
            raise InputError(f"{where} cannot be exported: {refusal}; tune with --kernel own")
        if kernel.traits.source_hash != winner.source_hash:
            raise InputError(f"{where} has changed since it was checked; run convprof tune --resume")
        try:
            if winner.config not in _configs(kernel, request, {}):
                raise Unsupported("it does not offer its config")
            return self._built(request, kernel, winner.config)
        except Unsupported as reason:
            raise InputError(f"{where} cannot be built for {request.target.arch}: {reason}") from None

    def _first_choice(self, request: Request) -> Variant:
        reasons = []
        if request.hint and (kernel := self._kernels.get(request.hint.kernel)) and not _refusal(kernel):
            with suppress(Unsupported):
                if request.hint.config in _configs(kernel, request, {}):
                    return self._built(request, kernel, request.hint.config)
        for kernel in self._in_order:
            try:
                if self._limits.deterministic:
                    require_deterministic(kernel)
                *configs, last = _configs(kernel, request, self._pinned)
                for config in configs:
                    with suppress(Unsupported):
                        return self._built(request, kernel, config)
                return self._built(request, kernel, last)
            except Unsupported as reason:
                reasons.append(f"\n  {kernel.traits.name}: {reason}")
        raise InputError(f"no kernel takes {request.problem.name} on {request.target.arch}{''.join(reasons)}")

    def _built(self, request: Request, kernel: Kernel, config: Config) -> Variant:
        with _blaming(kernel, request):
            built = kernel.build(request.problem.lowered(), config, request.target)
            require_workspace_within(built, self._limits.workspace_bytes)
            code = record(kernel, request.problem, built)
        return Variant(request.problem, request.target, request.winner, kernel, config, built, code)


def _refusal(kernel: Kernel) -> str | None:
    if "cuda" not in kernel.traits.devices:
        return "it runs on the CPU"
    if kernel.traits.peer:
        return "it is a peer, which needs its own library"
    return None if kernel.traits.builds_ahead else "it needs configs, build and bind, and a build that takes no GPU"


def _configs(kernel: Kernel, request: Request, pinned: Mapping[str, str]) -> Iterable[Config]:
    with _blaming(kernel, request):
        return all_configs(kernel, request.problem, request.target, pinned)


@contextmanager
def _blaming(kernel: Kernel, request: Request) -> Iterator[None]:
    """Whatever a kernel raises, other than to decline, stops the export with a message that names it."""
    try:
        yield
    except Unsupported:
        raise
    except NotExportable as refusal:
        raise InputError(f"kernel {kernel.traits.name} cannot be exported: {refusal}") from None
    except (Exception, SystemExit) as error:
        _, reason, detail = classify(error, Status.BUILD_FAILED)
        where = f"kernel {kernel.traits.name} failed on {request.problem.name} for {request.target.arch}"
        raise InputError("\n  ".join([f"{where}: {reason}", *(detail or "").splitlines()])) from None
