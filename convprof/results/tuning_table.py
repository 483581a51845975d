"""A tuning table: the best checked kernel and config for each problem, on each device model and its libraries."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from convprof.problems.problem import Problem
from convprof.results.case import Config
from convprof.results.header import Machine


@dataclass(frozen=True, slots=True)
class Limits:
    """What every winner of a table keeps to."""

    workspace_bytes: int | None = None
    deterministic: bool = False

    def __str__(self) -> str:
        workspace = [] if self.workspace_bytes is None else [f"--max-workspace {self.workspace_bytes}"]
        return " ".join(workspace + ["--deterministic"] * self.deterministic) or "no limits"


@dataclass(frozen=True, slots=True)
class Winner:
    problem: Problem
    device: str  # its model
    libraries: Mapping[str, str]  # versions by name: the device's, and those of the winning kernel
    kernel: str
    source_hash: str
    config: Config
    time_us: float
    workspace_bytes: int
    created: str  # ISO 8601, UTC
    search: str  # a hash of the settings, kernels and libraries of the search that it won


@dataclass(frozen=True, slots=True)
class TuningTable:
    limits: Limits
    winners: tuple[Winner, ...] = ()

    def with_winners(self, more: Iterable[Winner]) -> "TuningTable":
        """Of winners that would compete in one installation only the newest stays, and in a tie the last given."""
        places: dict[tuple[str, str], list[Winner]] = {}
        for winner in (*self.winners, *more):
            places.setdefault((winner.device, winner.problem.id), []).append(winner)
        return TuningTable(self.limits, tuple(winner for rivals in places.values() for winner in _standing(rivals)))


def libraries_of(machine: Machine, kernel_versions: Mapping[str, str]) -> dict[str, str]:
    """What a winner is keyed by. Python's own version changes no kernel."""
    return {name: version for name, version in {**machine.libraries, **kernel_versions}.items() if name != "python"}


def _standing(rivals: list[Winner]) -> list[Winner]:
    kept: list[Winner] = []
    oldest_first = sorted(rivals, key=lambda each: each.created)
    for winner in reversed(oldest_first):
        if all(_conflict(winner.libraries, newer.libraries) for newer in kept):
            kept.append(winner)
    return kept[::-1]


def _conflict(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return any(other.get(name, version) != version for name, version in one.items())
