"""One side of a comparison: what a verdict needs to know of a kernel on a problem."""

from typing import NamedTuple

from convprof.results.case import Config, Status, config_key
from convprof.results.measurement import KernelResult
from convprof.results.outcome import is_excused


class Failure(NamedTuple):
    config: str  # its key
    gave_bad_answer: bool  # a crash that turns into a wrong answer is a new failure
    text: str
    detail: str | None


class Entry(NamedTuple):
    """A tuple, which is built and passed between processes several times faster than a dataclass."""

    label: str
    name: str
    id: str
    kernel: str
    device: str
    config: Config
    status: Status
    reason: str | None
    time_us: float | None
    process_times_us: tuple[float, ...]
    timer: str | None
    sm_clock_mhz: int | None
    warnings: tuple[str, ...]
    failures: tuple[Failure, ...]  # of any config, unless they are excused


def entry_of(result: KernelResult, label: str) -> Entry:
    best, case = result.best, result.best.case
    return Entry(
        label,
        case.problem.name,
        case.id,
        case.kernel,
        case.device,
        case.config,
        case.status,
        case.reason,
        best.time_us,
        best.process_times_us,
        case.timer,
        case.conditions.sm_clock_mhz if case.conditions else None,
        case.warnings,
        _failures(result) if result.failed_configs and not is_excused(result) else (),
    )


def _failures(result: KernelResult) -> tuple[Failure, ...]:
    return tuple(
        Failure(
            config_key(case.config),
            case.status in (Status.WRONG, Status.IMPRECISE),
            f"{case.status}: {case.reason}" if case.reason else case.status.value,
            case.detail,
        )
        for case in (config.case for config in result.configs)
        if case.status.failed
    )
