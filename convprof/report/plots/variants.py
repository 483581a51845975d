"""One problem in several types, or in both layouts."""

from collections.abc import Iterator
from itertools import cycle

import pandas as pd

from convprof.report.plots.canvas import Plot
from convprof.report.plots.dots import Dots, Panel, dot_chart
from convprof.report.plots.families import families, family_labels
from convprof.report.plots.palette import NEUTRAL, Palette
from convprof.report.setups import Setup


def variants(setup: Setup, palette: Palette) -> Iterator[Plot]:
    rates = setup.by_kernel("tflops")
    timed = {key: setup.problems[key] for key in rates.index}
    for field in ("dtype", "layout"):
        groups = families(timed, [field])
        if not groups:
            continue
        members = {key: (str(row), getattr(group[key], field)) for row, group in enumerate(groups) for key in group}
        looks = dict(zip(dict.fromkeys(value for _, value in members.values()), cycle(NEUTRAL)))
        parts = []
        for kernel in rates.columns:
            found: dict[str, dict[str, float]] = {value: {} for value in looks}
            for key, rate in rates[kernel].dropna().items():
                if member := members.get(str(key)):
                    found[member[1]][member[0]] = rate
            if dots := [Dots(value, looks[value], pd.Series(rows)) for value, rows in found.items() if rows]:
                parts.append(Panel(kernel, dots))
        labels = {str(row): label for row, label in enumerate(family_labels(groups))}
        caption = f"Problems that differ only in {field}. Each kernel's panel has its own scale."
        yield Plot(field, f"TFLOP/s by {field}", caption, dot_chart(parts, labels, "TFLOP/s"))
