"""The gate's decision, as a pure function of the times that each process measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from convprof.results.intervals import Estimate, paired
from convprof.results.verdicts import Verdict, by_interval

THRESHOLD_PERCENT = 2.0
FIRST_LOOK = 8  # processes
_GROWTH = (1, 2, 4)


@dataclass(frozen=True, slots=True)
class GateRule:
    cases: int
    threshold_percent: float = THRESHOLD_PERCENT
    first_look: int = FIRST_LOOK

    @property
    def looks(self) -> tuple[int, ...]:
        """After how many processes the undecided cases are judged."""
        return tuple(self.first_look * factor for factor in _GROWTH)

    def judge(self, base_us: Sequence[float], new_us: Sequence[float]) -> tuple[Verdict, Estimate]:
        """One look, at a time from each process for each side."""
        estimate = paired(base_us, new_us, tests=self.cases * len(_GROWTH))
        if estimate.low is None or estimate.high is None:
            return Verdict.INCONCLUSIVE, estimate
        return by_interval(estimate.ratio, estimate.low, estimate.high, self.threshold_percent), estimate

    def replay(self, base_us: Sequence[float], new_us: Sequence[float]) -> tuple[Verdict, Estimate]:
        """What a gate makes of these times: the first look that decides, or else the last."""
        for look in self.looks:
            verdict, estimate = self.judge(base_us[:look], new_us[:look])
            if verdict is not Verdict.INCONCLUSIVE:
                break
        return verdict, estimate


def fastest(times_us: Mapping[str, Sequence[float]]) -> str:
    """Which config wins, given the time of each in the same processes."""
    yardstick = next(iter(times_us.values()))
    return min(times_us, key=lambda key: median(a / b for a, b in zip(times_us[key], yardstick, strict=True)))
