"""Builds many cases in parallel with no device, and each binary of a kernel with SLOW_BUILDS only once."""

import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from convprof.backends.cuda.cache import CompileError, NotCached, without_compiling
from convprof.backends.target import Target
from convprof.kernel.catalog import KernelRef
from convprof.kernel.contract import Built, Kernel, choose
from convprof.kernel.loading import load
from convprof.kernel.pins import require_offered
from convprof.measure.messages import FailedBuilds, Job, classify
from convprof.problems.problem import Problem
from convprof.store.case import Config, Status, config_key
from convprof.store.header import Settings


class _Build(NamedTuple):
    kernel: Kernel
    problem: Problem
    config: Config
    target: Target

    def uncached(self) -> NotCached | None:
        """The first binary that is not in the cache. Any other error is left for the real build to report."""
        try:
            with without_compiling(), suppress(Exception, SystemExit):
                self.kernel.build(self.problem, self.config, self.target)
        except NotCached as uncached:
            return uncached
        return None


def _builds(kernel: Kernel, problem: Problem, target: Target, settings: Settings) -> Iterator[_Build]:
    plain = problem.lowered()
    with suppress(Exception, SystemExit):
        choices = choose(kernel, plain, target, settings.tune, settings.pinned)
        if not isinstance(choices, str):
            yield from (_Build(kernel, plain, choice.config, target) for choice in choices)


def must_compile(kernel: Kernel, job: Job, target: Target) -> bool:
    """Whether a case that the job still needs of this kernel lacks a binary."""
    name = kernel.traits.name
    return (name, config_key({})) not in job.recorded and any(
        (name, config_key(build.config)) not in job.recorded and build.uncached()
        for build in _builds(kernel, job.problem, target, job.settings)
    )


def compile_uncached(
    kernels: Sequence[Kernel], problems: Iterable[Problem], target: Target, settings: Settings, threads: int
) -> FailedBuilds:
    """Fill the cache, in the order of the problems. A binary takes one thread, however many cases share it."""
    compiles: dict[str, Future[object]] = {}
    waiting: dict[Future[object], list[_Build]] = {}
    with ThreadPoolExecutor(threads) as pool:

        def advance(build: _Build) -> None:
            if uncached := build.uncached():
                if uncached.key not in compiles:
                    compiles[uncached.key] = pool.submit(uncached.compile)
                waiting.setdefault(compiles[uncached.key], []).append(build)

        try:
            for problem in problems:
                for kernel in kernels:
                    for build in _builds(kernel, problem, target, settings):
                        advance(build)
            while waiting:
                for ended in wait(waiting, return_when=FIRST_COMPLETED).done:
                    builds = waiting.pop(ended)
                    # A build may need a further binary. One that lacks the same one again has lost its cache.
                    for build in () if ended.exception() else builds:
                        if (again := build.uncached()) and compiles.get(again.key) is not ended:
                            advance(build)
        finally:
            pool.shutdown(cancel_futures=True)
    errors = {key: each.exception() for key, each in compiles.items()}
    return {key: (str(error), error.detail) for key, error in errors.items() if isinstance(error, CompileError)}


def with_known_failures(kernel: Kernel, failed: FailedBuilds) -> Kernel:
    """The same kernel, except that a compile that is known to fail raises its error at once."""

    def build(problem: Problem, config: Config, target: Target) -> Built:
        if (uncached := _Build(kernel, problem, config, target).uncached()) and uncached.key in failed:
            raise CompileError(*failed[uncached.key])
        return kernel.build(problem, config, target)

    return replace(kernel, build=build) if failed and kernel.traits.slow_builds else kernel


@dataclass(frozen=True, slots=True)
class BuildOutcome:
    problem: Problem
    kernel: str
    config: Config
    status: Status
    reason: str | None = None
    detail: str | None = None
    built: Built = field(default_factory=Built)


def compiler_threads(spare_cores: int) -> int:
    return max(1, (os.cpu_count() or 1) - spare_cores)


def build_all(
    refs: Sequence[KernelRef],
    problems: Collection[Problem],
    target: Target,
    settings: Settings,
    spare_cores: int = 0,
    checks_pins: bool = False,
) -> Iterator[BuildOutcome]:
    """Yields the outcomes in the order of the problems. Kernels with nothing to build ahead are left out."""
    loaded = [(ref, load(ref, "cpu")) for ref in refs]  # libraries that only running needs are not looked for
    kernels = [
        kernel
        for ref, kernel in loaded
        if ref.is_wanted(kernel.traits.group) and kernel.traits.builds_ahead and target.kind in kernel.traits.devices
    ]
    if checks_pins:
        require_offered(
            settings.pinned, (offered_configs(kernel, each, target) for each in problems for kernel in kernels)
        )
    threads = compiler_threads(spare_cores)
    slow = [kernel for kernel in kernels if kernel.traits.slow_builds]
    failed = compile_uncached(slow, problems, target, settings, threads)
    kernels = [with_known_failures(kernel, failed) for kernel in kernels]
    pending: deque[Future[BuildOutcome]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for problem in problems:
            for kernel in kernels:
                try:
                    choices = choose(kernel, problem.lowered(), target, settings.tune, settings.pinned)
                except Exception as error:
                    yield BuildOutcome(problem, kernel.traits.name, {}, *classify(error, Status.CRASHED))
                    continue
                if isinstance(choices, str):
                    yield BuildOutcome(problem, kernel.traits.name, {}, Status.UNSUPPORTED, choices)
                    continue
                pending.extend(pool.submit(_build, kernel, problem, choice.config, target) for choice in choices)
                while len(pending) > 4 * threads:
                    yield pending.popleft().result()
        yield from (future.result() for future in pending)


def offered_configs(kernel: Kernel, problem: Problem, target: Target) -> list[Config] | None:
    """None if the kernel raises an error."""
    try:
        choices = choose(kernel, problem.lowered(), target, "full", {})
    except Exception:
        return None
    return [] if isinstance(choices, str) else [choice.config for choice in choices]


def _build(kernel: Kernel, problem: Problem, config: Config, target: Target) -> BuildOutcome:
    try:
        built = kernel.build(problem.lowered(), config, target)
    except Exception as error:
        return BuildOutcome(problem, kernel.traits.name, config, *classify(error, Status.BUILD_FAILED))
    return BuildOutcome(problem, kernel.traits.name, config, Status.OK, built=built)
