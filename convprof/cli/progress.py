"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from convprof.text import notice, printable

_LOG_EVERY_S = 15.0


@contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with the name of each step as it starts."""
    started = logged = time.monotonic()
    done = -1

    def time_left() -> str:
        if done < 1:
            return ""
        minutes, seconds = divmod(round((time.monotonic() - started) / done * (total - done)), 60)
        return f"{minutes}:{seconds:02} left"

    def log(name: str) -> None:
        nonlocal done, logged
        done += 1
        if time.monotonic() - logged >= _LOG_EVERY_S:
            logged = time.monotonic()
            notice(f"{done}/{total} {time_left()}: {name}")

    if not sys.stderr.isatty():
        yield log
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    texts = [TextColumn(text, markup=False) for text in ("{task.fields[left]}", "{task.description}")]
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), *texts)
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, left="")

        def advance(name: str) -> None:
            nonlocal done
            done += 1
            bar.update(task, completed=done, description=printable(name)[:32], left=time_left())

        yield advance
