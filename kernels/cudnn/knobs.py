"""Chooses which settings of an engine's knobs to try, since their product can run into the billions.

Most knobs select a kernel, and an engine accepts few of their combinations, so all of those are put to it. The others
count something, and are swept one at a time.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, product
from math import ceil

Knobs = tuple[tuple[int, int], ...]  # pairs of a knob and its value, sorted

MOST_KERNELS = 64  # of one engine
_MOST_COMBINATIONS = 100_000  # cuDNN 9.19 has up to 38,400
_COUNTS = (0, 12, 17, 27, 28, 37, 39)  # cuDNN's numbers for split-K and its buffers, a cluster's shape, and blocks


def sweep(ranges: Mapping[int, range], suggested: Sequence[Knobs], takes: Callable[[Knobs], bool]) -> list[Knobs]:
    """Settings that `takes` accepts: each kernel, and then one kernel with each power of two for each count.

    The first of `suggested` supplies that kernel, and the counts of the others.
    """
    counts = {knob: values for knob, values in ranges.items() if knob in _COUNTS}
    selectors = {knob: values for knob, values in ranges.items() if knob not in counts}
    usual = suggested[0] if suggested else [(knob, max(1, values.start)) for knob, values in counts.items()]
    combinations = islice(product(*selectors.values()), _MOST_COMBINATIONS)
    kernels = list(filter(takes, (_with(usual, zip(selectors, each, strict=True)) for each in combinations)))
    varied = [
        _with(first, [(knob, 1 << power)])
        for first in [*suggested, *kernels][:1]
        for knob, values in counts.items()
        for power in range(values.stop.bit_length())
        if 1 << power in values
    ]
    return [*kernels[:: ceil(len(kernels) / MOST_KERNELS) or 1], *filter(takes, varied)]


def _with(knobs: Iterable[tuple[int, int]], changes: Iterable[tuple[int, int]]) -> Knobs:
    return tuple(sorted((dict(knobs) | dict(changes)).items()))
