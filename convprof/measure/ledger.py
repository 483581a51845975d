"""The run being written: its file, and what it already holds of any problem."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from convprof.errors import InputError
from convprof.results.case import Case
from convprof.results.case_index import CaseIndex
from convprof.results.run_file import RunWriter


class Unwritable(InputError):
    """The run cannot be saved, which is no device's fault."""


class Ledger:
    """Any thread may use it."""

    def __init__(self, writer: RunWriter, index: CaseIndex) -> None:
        self._writer, self._index, self._lock = writer, index, Lock()

    def write(self, case: Case) -> None:
        with self._alone():
            self._writer.write(case)
            self._index.add(case)

    def cases(self, device: str, problem_id: str) -> list[Case]:
        with self._alone():
            return self._index.of(device, problem_id)

    def remove_times(self, device: str, problem_id: str) -> None:
        with self._alone():
            self._writer.remove_times(device, problem_id)
            self._index.remove_times(device, problem_id)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except InputError as error:
                raise Unwritable(str(error)) from None
