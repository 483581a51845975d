"""When the one-off work of preparing the filters has paid for itself."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from convprof.results.measurement import KernelResult, Measurement, rank


@dataclass(frozen=True, slots=True)
class Payoff:
    calls: int | None = None  # the fewest that take less time in all with preparing than without; None for never
    against: str | None = None  # the kernel that needs no prepare; None for preparing on every call


class Payoffs:
    """Judges a case against the fastest one on its problem and device that needs no prepare."""

    def __init__(self, results: Iterable[KernelResult]) -> None:
        self._rivals: dict[tuple[str, str], Measurement] = {}
        for result in results:
            for config in result.configs:
                if config.time_us is not None and config.case.prepare_us is None:
                    key = config.case.device, config.case.id
                    if key not in self._rivals or rank(config) < rank(self._rivals[key]):
                        self._rivals[key] = config

    def of(self, measurement: Measurement) -> Payoff:
        """Empty for a case that needs no prepare, or was not timed."""
        case, time_us = measurement.case, measurement.time_us
        if case.prepare_us is None or time_us is None:
            return Payoff()
        rival = self._rivals.get((case.device, case.id))
        saved_us = (rival.time_us or 0.0) - time_us if rival else case.prepare_us
        even = max(case.prepare_us, 0.0) / saved_us if saved_us > 0 else math.inf
        return Payoff(math.floor(even) + 1 if even < math.inf else None, rival.case.kernel if rival else None)
