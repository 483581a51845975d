"""Checks and times layers in a worker process, and keeps each problem's fastest in the cache."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from operator import attrgetter
from pathlib import Path

import msgspec
import torch

from convprof import __version__
from convprof.analysis.best import kernel_results, rank
from convprof.api.devices import TensorDevice
from convprof.api.dispatch import own_kernels
from convprof.backends.cuda.cache import cache_dir
from convprof.backends.cuda.compilers import cache_key
from convprof.errors import InputError
from convprof.files import write_whole
from convprof.kernel.catalog import select
from convprof.measure.messages import Job
from convprof.measure.supervisor import Supervisor
from convprof.problems.problem import Problem
from convprof.store.case import Case, Config, Status
from convprof.store.header import Settings

OWN, PYTORCH = "own", "torch"
Entrant = tuple[Problem, str]  # a problem, and OWN or PYTORCH

_TIMEOUT_S = 120
_MAY_NOT_REPEAT = (Status.OUT_OF_MEMORY, Status.TIMEOUT, Status.CRASHED)


class Timing(msgspec.Struct, frozen=True):
    kernel: str
    config: Config
    time_us: float | None  # with `prepare`, since the weights may change between any two calls
    reason: str | None  # why there is no time


@cache
def sources_key() -> str:
    """Changes with whatever code a timing rests on."""
    return cache_key(__version__, str(torch.__version__), [kernel.traits.source_hash for kernel in own_kernels()])


def timings(entrants: Collection[Entrant], device: TensorDevice) -> dict[Entrant, Timing]:
    found: dict[Entrant, Timing] = {}
    paths = {entrant: _path(entrant, device) for entrant in dict.fromkeys(entrants)}
    for entrant, path in paths.items():
        with suppress(OSError, ValueError, msgspec.MsgspecError):
            found[entrant] = msgspec.json.decode(path.read_bytes(), type=Timing)
    if not (missing := [entrant for entrant in paths if entrant not in found]):
        return found
    with Supervisor(device.name, select([PYTORCH, OWN]), _TIMEOUT_S) as supervisor:
        for entrant, cases in _measured(supervisor, missing):
            found[entrant] = timing = _fastest(cases)
            if not any(case.status in _MAY_NOT_REPEAT for case in cases):
                with suppress(InputError):  # it is only a cache
                    write_whole(paths[entrant], [msgspec.json.encode(timing).decode()])
    return found


def _measured(supervisor: Supervisor, entrants: Collection[Entrant]) -> Iterator[tuple[Entrant, list[Case]]]:
    """While PyTorch is timed, our kernels are built, and a second worker compiles what checking them needs.

    The kernels that take almost anything seldom win, so they get only the problems that no other has passed.
    """
    fused, plain = ([problem for problem, side in entrants if side == each] for each in (OWN, PYTORCH))
    priorities = {each.traits.name: each.priority for each in own_kernels() if each.traits.name in supervisor.kernels}
    special = tuple(name for name, priority in priorities.items() if priority > 0)
    general = tuple(name for name in priorities if name not in special)
    with closing(supervisor.twin()) as second, ThreadPoolExecutor(1) as thread:  # a worker ends with its thread
        second.start_fast_builds(fused, Settings(), special)
        warm_up = thread.submit(_warm_up, second, fused, special)
        yield from (((problem, PYTORCH), _cases(supervisor, problem, (PYTORCH,))) for problem in plain)
        supervisor.retire_worker()
        warm_up.result()
        left: dict[Problem, list[Case]] = {}
        for problem in fused:
            cases = _cases(second, problem, special)
            if any(case.status is Status.OK for case in cases):
                yield (problem, OWN), cases
            else:
                left[problem] = cases
        second.start_fast_builds([*left], Settings(), general)
        yield from (((problem, OWN), cases + _cases(second, problem, general)) for problem, cases in left.items())


def _warm_up(supervisor: Supervisor, problems: Collection[Problem], kernels: tuple[str, ...]) -> None:
    """CuPy compiles for seconds in its first check. This one is too small to disturb another worker's timing."""
    if problems and supervisor.target.kind == "cuda":
        smallest = replace(min(problems, key=attrgetter("flops")), n=1)
        list(supervisor.measure(Job(smallest, kernels, Settings(tune="off", check_only=True))))


def _cases(supervisor: Supervisor, problem: Problem, kernels: tuple[str, ...]) -> list[Case]:
    job = Job(problem, kernels, Settings(), check=PYTORCH not in kernels, takes_shortcuts=True)
    return list(supervisor.measure(job))


def _path(entrant: Entrant, device: TensorDevice) -> Path:
    machine, (problem, side) = device.machine, entrant
    key = cache_key(sources_key(), machine.device, machine.driver, sorted(machine.libraries.items()), problem.id, side)
    return cache_dir() / "layers" / f"{key}.json"


def _fastest(cases: list[Case]) -> Timing:
    configs = [config for result in kernel_results(cases) for config in result.configs]
    timed = [(each.time_us + (each.case.prepare_us or 0), each.case) for each in configs if each.time_us]
    if timed:
        time_us, case = min(timed, key=lambda each: each[0])
        return Timing(case.kernel, case.config, time_us, None)
    case = min(configs, key=rank).case
    return Timing(case.kernel, case.config, None, f"{case.kernel}: {case.status}: {case.reason}")
