"""Times cases, and adds to the best the time of each launch, from CUPTI, and its counters, from Nsight Compute."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from convprof.analysis.best import rankings, swept_bests
from convprof.analysis.bottlenecks import Counters, Profile, Span
from convprof.backends.cuda.compilers import find_tool
from convprof.errors import InputError
from convprof.files import replacing, write_errors
from convprof.measure import ncu
from convprof.measure.messages import Job, Probed, choices_of
from convprof.measure.probes import range_name
from convprof.measure.supervisor import Supervisor
from convprof.problems.problem import Problem
from convprof.store.case import Case
from convprof.store.header import Settings
from convprof.text import notice

_NOT_KERNELS = ("memset", "memcpy", "host")  # ncu has no counters for these

_Counted = dict[str | None, list[tuple[str, Counters]]]  # the names and counters of launches, by their range


def timed(
    supervisor: Supervisor,
    problems: Collection[Problem],
    settings: Settings,
    stored: Mapping[str, Sequence[Case]],
    starting: Callable[[str], None],
) -> Iterator[list[Case]]:
    """Each problem's cases: of the configs in `stored`, by its id, or else from a search."""
    waits = any(kernel.slow_builds and not kernel.by_group for kernel in supervisor.kernels.values())
    if not stored:
        (supervisor.build_ahead if waits else supervisor.start_fast_builds)(problems, settings)
        supervisor.await_slow_builds()
    for problem in problems:
        starting(problem.name)
        frozen = choices_of(case for case in stored.get(problem.id, ()) if case.kernel in supervisor.kernels) or None
        kernels, defers = tuple(frozen or supervisor.kernels), not (waits or frozen)
        yield list(
            supervisor.measure(Job(problem, kernels, settings, frozen=frozen, defers=defers, takes_shortcuts=True))
        )
    for name in dict.fromkeys(name for job in supervisor.deferred for name in job.kernels):
        notice(f"{name} is left out where it is not built yet; to wait for its builds, pass --kernel {name}")


def worth_profiling(cases: Sequence[Case], named: Collection[str], pinned: Mapping[str, str]) -> Iterator[Case]:
    """The best config of each named kernel and of the groups' winners, or the best at each point of a sweep."""
    grouped = rankings(case for case in cases if case.kernel not in named)
    results = [each for layer in rankings(cases) for name, each in layer.kernels.items() if name in named]
    for result in results + [each for layer in grouped for each in (layer.own, layer.peer) if each]:
        bests = swept_bests(result, pinned).values() or [result.best]
        yield from (best.case for best in bests if best.time_us)


def profiles(supervisor: Supervisor, cases: Sequence[Case], settings: Settings, keep: Path | None) -> list[Profile]:
    """`cases` are ok and timed, with those of one problem together. `keep` is where to save the report of ncu."""
    if supervisor.target.kind != "cuda":
        return [Profile(case, missing=("No launch times or counters: they need a GPU.",)) for case in cases]
    traces = dict(_probed(supervisor, cases, settings, "trace"))
    supervisor.retire_worker()
    counted, why_not = _count(supervisor, cases, settings, keep) if cases else ({}, None)
    found = []
    for case in cases:
        trace = traces.get(label := _label(case))
        spans = trace.spans if isinstance(trace, Probed) else ()
        untimed = trace.missing if isinstance(trace, Probed) else trace.reason if trace else "the trace failed"
        spans = spans or tuple(Span(launch.name, None) for launch in case.launches)
        uncounted = why_not or "ncu did not see the same launches as the timer"
        if (launches := counted.get(label, [])) and not spans:
            spans = tuple(Span(name, None) for name, _ in launches)
        if launches and len(launches) == sum(span.name not in _NOT_KERNELS for span in spans):
            left, uncounted = (counters for _, counters in launches), ""
            spans = tuple(span if span.name in _NOT_KERNELS else replace(span, counters=next(left)) for span in spans)
        missing = [untimed and f"No launch times: {untimed}", uncounted and f"No counters: {uncounted}"]
        found.append(Profile(case, spans, tuple(filter(None, missing))))
    return found


def _label(case: Case) -> str:
    return range_name(case.id, (case.kernel, case.config_key))


def _probed(
    supervisor: Supervisor, cases: Sequence[Case], settings: Settings, probe: Literal["trace", "counters"]
) -> Iterator[tuple[str, Probed | Case]]:
    for problem, group in groupby(cases, key=lambda case: case.problem):
        frozen = choices_of(group)
        for answer in supervisor.probe(Job(problem, tuple(frozen), settings, frozen=frozen, probe=probe)):
            yield _label(answer) if isinstance(answer, Case) else range_name(problem.id, answer.key), answer


def _count(
    supervisor: Supervisor, cases: Sequence[Case], settings: Settings, keep: Path | None
) -> tuple[_Counted, str | None]:
    """The counters, and why any are missing."""
    if not (program := find_tool("ncu")):
        return {}, "ncu was not found; install Nsight Compute, and put ncu on PATH"
    counted: _Counted = {}
    with TemporaryDirectory() as folder:

        def command(name: str) -> list[str]:
            report, log = (Path(folder, name + suffix) for suffix in (".ncu-rep", ".log"))
            return ncu.command(program, report, log, settings.cache == "cold", bool(keep))

        try:
            with supervisor.under_tool({case.kernel for case in cases}, command) as watched:
                # ncu empties the cache itself, and would save every copy of the operands between its passes.
                answers = [each for _, each in _probed(watched, cases, replace(settings, cache="warm"), "counters")]
            why_not = next((answer.reason for answer in answers if isinstance(answer, Case)), None)
        except InputError as error:
            why_not = str(error)
        logs = "".join(log.read_text(errors="replace") for log in sorted(Path(folder).glob("*.log")))
        # A worker that fails is replaced, and the next one starts a report of its own.
        reports = sorted(Path(folder).glob("*.ncu-rep"), key=lambda report: report.stat().st_size)
        for report in reports:
            for label, name, counters in ncu.launches_in(ncu.table_of(program, report)):
                counted.setdefault(label, []).append((name, counters))
        if keep and reports:
            with replacing(keep) as partial, write_errors(keep):
                shutil.copyfile(reports[-1], partial)
    return counted, ncu.first_error(logs) or why_not
