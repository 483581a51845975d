"""From the SOURCE arguments of a command to its problems, which a long run keeps in a temporary file."""

import io
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import BinaryIO

from convprof.errors import InputError
from convprof.files import ScratchDatabase
from convprof.problems.entry import Entry
from convprof.problems.functions import UserFunctions, paths_of, with_functions
from convprof.problems.importers.columns import check_column_options
from convprof.problems.importers.findings import Findings
from convprof.problems.importers.formats import imported, known_formats, refuse_unknown
from convprof.problems.importers.importer import Hints, Source
from convprof.problems.inline import looks_inline, read_inline, read_overrides
from convprof.problems.mistakes import (
    BINARY,
    MAX_LOG_PREAMBLE,
    MAX_LOG_PREAMBLE_LINES,
    MAX_YAML_BYTES,
    Mistake,
    Mistakes,
    Place,
    closest,
    shortened,
)
from convprof.problems.problem import Problem
from convprof.problems.sweeps import Mention, NameFilter, check_sample, mentions_in, merged
from convprof.problems.yaml_file import read_yaml
from convprof.problems.yaml_tree import yaml_text
from convprof.shipped import SETS_DIR
from convprof.text import printable

_PAGE = 256
_ADD = """
    insert into problems values (?, ?, ?, ?) on conflict (id)
    do update set count = count + excluded.count, entry = excluded.entry where entry != excluded.entry
"""


@dataclass(frozen=True, slots=True)
class Selection:
    """The SOURCE arguments of a command, and the options that say how to read them and which problems to keep."""

    sources: Sequence[str]  # files, shipped sets, `-` and inline texts
    overrides: Sequence[str] = ()
    patterns: Sequence[str] = ()
    exclusions: Sequence[str] = ()
    inputs: Sequence[str] = ()
    columns: Sequence[str] = ()
    functions: UserFunctions | None = None

    @property
    def files(self) -> list[str]:
        """Whatever may name a file that is read."""
        return [*self.sources, *paths_of(self.functions)]

    def problems(self) -> list[Problem]:
        """The distinct problems. One InputError lists every mistake."""
        return merged(mentions(self))


def load_problems(sources: Sequence[str], overrides: Sequence[str] = (), patterns: Sequence[str] = ()) -> list[Problem]:
    return Selection(sources, overrides, patterns).problems()


def mentions(selection: Selection) -> Iterator[Mention]:
    return ((entry, with_functions(problem, selection.functions)) for entry, problem in stated_mentions(selection))


def stated_mentions(selection: Selection) -> Iterator[Mention]:
    """These can be listed, but those that call a user's function cannot be built."""
    _refuse_misuse(sources := selection.sources)
    mistakes = Mistakes()
    settings, names = (
        read_overrides(selection.overrides, mistakes),
        NameFilter(selection.patterns, selection.exclusions),
    )
    hints = Hints.of(selection.inputs, selection.columns, any(setting.key.field == "n" for setting in settings))
    check_column_options(hints.columns)
    check = partial(check_sample, overrides=settings, names=names, mistakes=mistakes)
    entries: list[Entry] = []
    for source in sources:
        place = Place("<stdin>" if source == "-" else shortened(source, 300) or '""')
        try:
            entries += _read_source(source, Findings(place.source, mistakes, check), hints)
        except Mistake as mistake:
            mistakes.add(place, str(mistake))
        except OSError as error:
            mistakes.add(place, f"cannot be read: {error.strerror or error}")
    if not mistakes.count:
        hints.refuse_unused()
    return mentions_in(entries, settings, names, mistakes)


def shipped_sets() -> list[str]:
    return sorted(path.stem for path in SETS_DIR.glob("*.yaml"))


def _refuse_misuse(sources: Sequence[str]) -> None:
    if not sources:
        raise InputError(f"give a SOURCE: {_kinds_of_source()}")
    if list(sources).count("-") > 1:
        raise InputError("standard input can be read only once; give - once")
    words = [source for source in sources if looks_inline(source) and source.count("=") == 1 and not _is_file(source)]
    if len(words) > 1:
        raise InputError(printable(f'an inline problem is one argument; put it in quotes: "{" ".join(words)}"'))


def _read_source(source: str, findings: Findings, hints: Hints) -> list[Entry]:
    if source == "-":
        if sys.stdin is None:
            raise Mistake("standard input is closed")
        return _read_stream(sys.stdin.buffer, None, findings, hints)
    if _is_file(source):
        path = Path(source)
    elif source in shipped_sets():
        path = SETS_DIR / f"{source}.yaml"
    elif os.path.isdir(source):  # noqa: PTH112 - pathlib raises on a text too long to be a path
        raise Mistake(f"is a folder; name the files in it, such as {Path(source, '*.yaml')}")
    elif (entries := _import_text(source, findings, hints)) is not None:
        return entries
    elif looks_inline(source):
        return [read_inline(source, findings.mistakes)]
    else:
        raise Mistake(f"no such file or set; {_advice(source)}")
    with path.open("rb") as stream:
        return _read_stream(stream, path, findings, hints)


def _import_text(text: str, findings: Findings, hints: Hints) -> list[Entry] | None:
    findings = Findings(f'"{shortened(text.strip(), 60)}"', findings.mistakes, findings.check)
    return imported(Source(text.encode(errors="backslashreplace"), io.BytesIO(), None, hints), findings)


def _is_file(source: str) -> bool:
    """Pipes count, for the shell's `<(...)`."""
    return os.path.exists(source) and not os.path.isdir(source)  # noqa: PTH110, PTH112


def _read_stream(stream: BinaryIO, path: Path | None, findings: Findings, hints: Hints) -> list[Entry]:
    data = stream.read(MAX_YAML_BYTES + 1)
    if data.startswith(b'{"format":"convprof-run"'):
        raise Mistake("is a run, not a list of problems; convprof show prints it")
    if data.startswith(b'{"format":"convprof-table"'):
        raise Mistake("is a tuning table, not a list of problems; convprof show prints it")
    source = Source(data, stream, path, hints)
    if (entries := imported(source, findings)) is not None:
        return entries
    if len(data) > MAX_YAML_BYTES:
        raise Mistake(
            f"is over {MAX_YAML_BYTES // 2**20} MB, the limit for YAML and JSON, and is no table or log of "
            f"convolutions, whose first command must come within {MAX_LOG_PREAMBLE // 2**20} MB and "
            f"{MAX_LOG_PREAMBLE_LINES:,} lines; use sweeps, or several files. {known_formats()}"
        )
    refuse_unknown(source)
    return read_yaml(yaml_text(data, if_binary=BINARY), findings.source, findings.mistakes)


def _advice(source: str) -> str:
    for suffix in (".yaml", ".yml"):
        if _is_file(source + suffix):
            return f"did you mean {source}{suffix}?"
    if likely := closest(source, shipped_sets()):
        return f"did you mean {likely}?"
    return f"expected {_kinds_of_source()}"


def _kinds_of_source() -> str:
    return f'a file, a set ({", ".join(shipped_sets())}), - or a problem such as "c=64 size=56 k=64 filter=3"'


class ProblemSpool:
    """The problems that `merged` would list. Any thread may walk them, and a pickled spool comes back as a list."""

    def __init__(self, mentions: Iterable[Mention]) -> None:
        self._lock = Lock()
        self._database = ScratchDatabase("create table problems (id text unique, entry int, count int, record blob)")
        try:
            for entry, problem in mentions:
                self._database.execute(_ADD, problem.id, entry, problem.count, pickle.dumps(problem))
        except BaseException:
            self.close()
            raise
        self._length: int = self._database.execute("select count(*) from problems").fetchone()[0]

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Problem]:
        for page in self._pages():
            yield from page

    def __contains__(self, problem: object) -> bool:
        return any(each == problem for each in self)

    def __reduce__(self) -> tuple[Callable[[list[bytes]], list[Problem]], tuple[list[bytes]]]:
        return _unpacked, ([zlib.compress(pickle.dumps(page)) for page in self._pages()],)

    def close(self) -> None:
        self._database.close()

    def _pages(self) -> Iterator[list[Problem]]:
        query, last = "select rowid, count, record from problems where rowid > ? order by rowid limit ?", 0
        while True:
            with self._lock:
                rows = self._database.execute(query, last, _PAGE).fetchall()
            if not rows:
                return
            last = rows[-1][0]
            yield [replace(pickle.loads(record), count=count) for _, count, record in rows]


def _unpacked(pages: list[bytes]) -> list[Problem]:
    return [problem for page in pages for problem in pickle.loads(zlib.decompress(page))]
