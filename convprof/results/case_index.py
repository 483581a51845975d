"""The cases of a run by problem, kept in a temporary file so that memory does not grow with them."""

import pickle
from collections.abc import Iterator

from convprof.results.case import Case
from convprof.scratch import ScratchDatabase


class CaseIndex:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._database = ScratchDatabase(
            "create table cases (device text, id text, timed integer, record blob)",
            "create index by_problem on cases (device, id)",
        )
        self._execute = self._database.execute

    def add(self, case: Case) -> None:
        self._execute(
            "insert into cases values (?, ?, ?, ?)", case.device, case.id, bool(case.samples_us), pickle.dumps(case)
        )

    def of(self, device: str, problem_id: str) -> list[Case]:
        rows = self._execute("select record from cases where device = ? and id = ? order by rowid", device, problem_id)
        return [pickle.loads(record) for (record,) in rows]

    def remove_times(self, device: str, problem_id: str) -> None:
        self._execute("delete from cases where device = ? and id = ? and timed", device, problem_id)

    def problems(self) -> Iterator[list[Case]]:
        """The cases of each problem on each device model, in order of first appearance."""
        for device, problem_id in self._execute("select device, id from cases group by device, id order by min(rowid)"):
            yield self.of(device, problem_id)

    def close(self) -> None:
        self._database.close()
