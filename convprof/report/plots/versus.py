"""One device against another, or one timing mode against another."""

from collections.abc import Iterator, Sequence

import pandas as pd

from convprof.report.caveats import changed_timing
from convprof.report.plots.canvas import Plot
from convprof.report.plots.dots import Dots, Panel, dot_chart
from convprof.report.plots.palette import NEUTRAL, Palette
from convprof.report.setups import Setup
from convprof.report.summary import ratio_text
from convprof.results.rates import mean_speedup


def versus(setups: Sequence[Setup], palette: Palette) -> Iterator[Plot]:
    """Each setup against the first that timed some of its problems, in the same mode if there is one."""
    for index, new in enumerate(setups):
        earlier = [setup for setup in setups[:index] if set(setup.best["id"]) & set(new.best["id"])]
        if earlier:
            base = min(earlier, key=lambda setup: (setup.mode != new.mode, setup.device != new.device))
            yield _against(base, new, palette)


def _against(base: Setup, new: Setup, palette: Palette) -> Plot:
    base_us, new_us = base.by_kernel("time_us"), new.by_kernel("time_us")
    dots = [
        Dots(kernel, palette[kernel], ratios)
        for kernel in new_us.columns
        if kernel in base_us.columns and len(ratios := (base_us[kernel] / new_us[kernel]).dropna())
    ]
    fastest = (base_us.min(axis=1) / new_us.min(axis=1)).dropna()
    if len(dots) != 1 or not dots[0].values.sort_index().equals(fastest.sort_index()):
        dots.append(Dots("each side's fastest kernel", NEUTRAL[2], fastest))
    mean, compared = mean_speedup(fastest)
    heading = f"fastest against fastest: {ratio_text(mean)} over {compared:,}"
    figure = dot_chart([Panel(heading, dots)], new.labels, "speed-up", ratio=True)
    caption = f"Time on [{base.title}] over time on [{new.title}]; above 1× the latter is faster."
    if base.mode == new.mode:
        title = f"{new.device} against {base.device} ({new.mode})"
        caption += changed_timing(pd.concat([base.best, new.best]))
    else:
        title = f"{new.device} ({new.mode}) against {base.device} ({base.mode})"
        caption += " The timing modes differ"
        caption += "." if base.device == new.device else ", so this is not the effect of the device alone."
    return Plot("versus", title, caption, figure)
