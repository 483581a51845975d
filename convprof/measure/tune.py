"""Searches for each problem's winner, and keeps the table's file up to date."""

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from convprof.analysis.best import kernel_results, rank
from convprof.measure.messages import Job
from convprof.measure.supervisor import Supervisor
from convprof.problems.functions import UserFunctions, hash_of
from convprof.problems.problem import Problem
from convprof.store.case import Case, Status, config_key
from convprof.store.header import Settings
from convprof.store.json_lines import to_json
from convprof.store.tuning_table import (
    Limits,
    TuningTable,
    Winner,
    libraries_of,
    require_same_limits,
    save_tuning_table,
)

_SAVE_EVERY_S = 10.0


class Tuner:
    def __init__(
        self,
        supervisor: Supervisor,
        settings: Settings,
        functions: UserFunctions | None,
        limits: Limits,
        path: Path,
        replace: bool,
    ) -> None:
        self._supervisor, self._settings, self._limits = supervisor, settings, limits
        self._path, self._replace = path, replace
        kernels = supervisor.kernels
        self._libraries = {name: libraries_of(supervisor.machine, kernel.versions) for name, kernel in kernels.items()}
        sources = {name: [kernel.source_hash, self._libraries[name]] for name, kernel in kernels.items()}
        code = {"functions": hash_of(functions)} if functions else {}
        search = config_key({"settings": to_json(settings), "kernels": sources, **code})
        self._search = hashlib.sha256(search.encode()).hexdigest()[:16]
        self._unsaved: list[Winner] = []
        self._failed: set[tuple[str, ...]] = set()
        self.cases: list[list[Case]] = []  # of each problem that was finished
        self.winners: list[Winner] = []

    def is_current(self, winner: Winner) -> bool:
        """Whether the winner came from this same search: the same device, settings, code and libraries."""
        return (winner.device, winner.search) == (self._supervisor.machine.device, self._search)

    def run(self, problems: Sequence[Problem], starting: Callable[[str], None]) -> None:
        """Tunes each problem. The winners found so far are saved however it ends."""
        supervisor, saved = self._supervisor, time.monotonic()
        supervisor.build_ahead(problems, self._settings)
        supervisor.await_slow_builds()
        kernels = tuple(supervisor.kernels)
        try:
            for problem in problems:
                starting(problem.name)
                most_bytes = self._limits.workspace_bytes
                job = Job(problem, kernels, self._settings, most_workspace_bytes=most_bytes, takes_shortcuts=True)
                self._judge(list(supervisor.measure(job)))
                # The first save is at once, so that a file that cannot be written costs one problem.
                if len(self.winners) == 1 or time.monotonic() - saved >= _SAVE_EVERY_S:
                    self._save()
                    saved = time.monotonic()
        finally:
            self._save()

    def _judge(self, cases: list[Case]) -> None:
        self.cases.append(cases)
        for case in cases:
            if case.status in (Status.WRONG, Status.IMPRECISE):
                self._failed.add(_identity(case, self._libraries[case.kernel]))
        best = min((result.best for result in kernel_results(cases)), key=rank)
        if best.time_us is None:
            return
        case, kernel = best.case, self._supervisor.kernels[best.case.kernel]
        winner = Winner(
            problem=case.problem,
            device=case.device,
            libraries=self._libraries[case.kernel],
            kernel=kernel.name,
            source_hash=kernel.source_hash,
            config=case.config,
            time_us=round(best.time_us, 3),
            workspace_bytes=case.workspace_bytes or 0,
            created=datetime.now(UTC).isoformat(timespec="microseconds"),
            search=self._search,
            arch=self._supervisor.machine.arch,
            sm_count=self._supervisor.machine.sm_count,
        )
        self.winners.append(winner)
        self._unsaved.append(winner)

    def _save(self) -> None:
        if self._unsaved or (self._failed and not self._replace and self._path.exists()):
            save_tuning_table(self._path, self._revised, self._replace)
            self._unsaved, self._failed, self._replace = [], set(), False

    def _revised(self, stored: TuningTable | None) -> TuningTable:
        """Adds the new winners. An earlier winner that has now failed its check is removed, even with no successor."""
        stored = stored or TuningTable(self._limits)
        require_same_limits({self._path: stored.limits, "this command": self._limits})
        sound = tuple(old for old in stored.winners if _identity(old, old.libraries) not in self._failed)
        return TuningTable(self._limits, sound).with_winners(self._unsaved)


def _identity(of: Case | Winner, libraries: Mapping[str, str]) -> tuple[str, ...]:
    return of.device, of.problem.id, of.kernel, config_key(of.config), config_key(libraries)
