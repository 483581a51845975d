"""The problems of a run, kept in a temporary file so that memory does not grow with them."""

import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from threading import Lock

from convprof.problems.expand import Mention
from convprof.problems.problem import Problem
from convprof.scratch import ScratchDatabase

_PAGE = 256
_ADD = """
    insert into problems values (?, ?, ?, ?) on conflict (id)
    do update set count = count + excluded.count, entry = excluded.entry where entry != excluded.entry
"""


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
