"""How the kernels compare on each problem."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from convprof.problems.problem import Problem
from convprof.results.case import Case
from convprof.results.measurement import KernelResult, kernel_results, rank
from convprof.results.rates import speedup


@dataclass(frozen=True, slots=True)
class Standing:
    """One problem on one device."""

    problem: Problem
    id: str
    device: str
    kernels: Mapping[str, KernelResult]  # by name
    own: KernelResult | None  # the best of the kernels that are not peers, which need not be ok
    peer: KernelResult | None  # likewise, of the peers

    def over_peer(self, result: KernelResult | None) -> float | None:
        """The speed-up of `result` over the best peer."""
        return speedup(result.best.time_us, self.peer.best.time_us) if result and self.peer else None


def standings(cases: Iterable[Case]) -> list[Standing]:
    """In order of first appearance."""
    groups: dict[tuple[str, str], dict[str, KernelResult]] = {}
    for result in kernel_results(cases):
        case = result.best.case
        groups.setdefault((case.id, case.device), {})[case.kernel] = result
    return [
        Standing(
            next(iter(kernels.values())).best.case.problem,
            problem_id,
            device,
            kernels,
            own=_best([result for result in kernels.values() if not result.best.case.peer]),
            peer=_best([result for result in kernels.values() if result.best.case.peer]),
        )
        for (problem_id, device), kernels in groups.items()
    ]


def _best(results: list[KernelResult]) -> KernelResult | None:
    return min(results, key=lambda result: rank(result.best), default=None)
