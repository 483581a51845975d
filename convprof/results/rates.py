"""What follows from times: rates, shares and speed-ups. Each is None where there is no time."""

import math
from collections.abc import Iterable


def tflops(flops: int, time_us: float | None) -> float | None:
    return flops / time_us / 1e6 if time_us else None


def gbps(traffic_bytes: int, time_us: float | None) -> float | None:
    return traffic_bytes / time_us / 1e3 if time_us else None


def roofline_share(floor_us: float | None, time_us: float | None) -> float | None:
    return floor_us / time_us if floor_us and time_us else None


def speedup(time_us: float | None, over_us: float | None) -> float | None:
    ratio = over_us / time_us if time_us and over_us else 0.0
    return ratio if 0 < ratio < math.inf else None


def mean_speedup(speedups: Iterable[float | None]) -> tuple[float | None, int]:
    """The geometric mean of those that are known, and how many those are."""
    logs = [math.log(ratio) for ratio in speedups if ratio]
    return math.exp(sum(logs) / len(logs)) if logs else None, len(logs)
