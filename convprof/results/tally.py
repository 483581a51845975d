"""What the exit status and the summary of a long run need, gathered one problem at a time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from convprof.results.case import Case, Status
from convprof.results.outcome import failures

_FAILURES_KEPT = 10


@dataclass(frozen=True, slots=True)
class Tally:
    statuses: Mapping[tuple[str, str], Counter[Status]]  # of the records, by device model and kernel
    problems: Mapping[str, int]  # by device model
    failures: int  # the configs that fail the run
    first_failures: tuple[Case, ...]
    config_keys: frozenset[str]

    @property
    def cases(self) -> int:
        return sum(counts.total() for counts in self.statuses.values())

    @property
    def kernels_ok(self) -> set[str]:
        return {kernel for (_, kernel), counts in self.statuses.items() if counts[Status.OK]}


def tally(problems: Iterable[Sequence[Case]]) -> Tally:
    """Each item holds all the cases of one problem on one device model."""
    statuses: dict[tuple[str, str], Counter[Status]] = {}
    devices: Counter[str] = Counter()
    first: list[Case] = []
    keys: set[str] = set()
    failed = 0
    for cases in problems:
        devices[cases[0].device] += 1
        for case in cases:
            statuses.setdefault((case.device, case.kernel), Counter())[case.status] += 1
            keys.update(case.config)
        found = failures(cases)
        failed += len(found)
        first += found[: _FAILURES_KEPT - len(first)]
    return Tally(statuses, devices, failed, tuple(first), frozenset(keys))
