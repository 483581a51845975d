"""Reads two runs at once, each down to the labelled entries that verdicts need."""

import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from convprof.report.labels import problem_labels
from convprof.results.comparing import Side
from convprof.results.entries import entry_of
from convprof.results.measurement import kernel_results
from convprof.results.run_file import read_run

_WORTH_A_PROCESS_BYTES = 2_000_000


def read_sides(base: Path, new: Path) -> tuple[Side, Side]:
    if not all(path.is_file() and path.stat().st_size > _WORTH_A_PROCESS_BYTES for path in (base, new)):
        return _read_side(base), _read_side(new)
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, initializer=_end_quietly_on_interrupt) as pool:
        pending = pool.submit(_read_side, base)
        new_side = _read_side(new)
        return pending.result(), new_side


def _end_quietly_on_interrupt() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def _read_side(path: Path) -> Side:
    run = read_run(path)
    labels = problem_labels(run.cases)
    entries = [entry_of(result, labels[result.best.case.id]) for result in kernel_results(run.cases)]
    return Side(path, run.header, entries)
