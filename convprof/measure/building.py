"""Builds many cases in parallel, without a device."""

import os
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from convprof.devices.target import Target
from convprof.kernel.catalog import KernelRef
from convprof.kernel.choice import choose
from convprof.kernel.contract import Built, Kernel
from convprof.kernel.loading import load
from convprof.measure.recording import classify
from convprof.measure.slow_builds import compile_lacking, remembering
from convprof.problems.problem import Problem
from convprof.results.case import Config, Status
from convprof.results.header import Settings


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
    refs: Sequence[KernelRef], problems: Collection[Problem], target: Target, settings: Settings, spare_cores: int = 0
) -> Iterator[BuildOutcome]:
    """In the order of the problems. Kernels with nothing to build ahead are left out."""
    loaded = [(ref, load(ref, "cpu")) for ref in refs]  # libraries that only running needs are not looked for
    kernels = [
        kernel
        for ref, kernel in loaded
        if ref.is_wanted(kernel.traits.peer) and kernel.traits.builds_ahead and target.kind in kernel.traits.devices
    ]
    threads = compiler_threads(spare_cores)
    slow = [kernel for kernel in kernels if kernel.traits.slow_builds]
    failed = compile_lacking(slow, problems, target, settings, threads)
    kernels = [remembering(kernel, failed) for kernel in kernels]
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


def _build(kernel: Kernel, problem: Problem, config: Config, target: Target) -> BuildOutcome:
    try:
        built = kernel.build(problem.lowered(), config, target)
    except Exception as error:
        return BuildOutcome(problem, kernel.traits.name, config, *classify(error, Status.BUILD_FAILED))
    return BuildOutcome(problem, kernel.traits.name, config, Status.OK, built=built)
