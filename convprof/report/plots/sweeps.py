"""Curves over a field that varies while the others stay."""

from collections.abc import Iterator, Sequence
from math import ceil, prod
from textwrap import fill

import pandas as pd
from matplotlib.axes import Axes

from convprof.problems.problem import Problem
from convprof.problems.values import value_text
from convprof.report.plots.canvas import Plot, legend, log_scale, marks, panels, shown
from convprof.report.plots.families import Family, families, family_labels
from convprof.report.plots.palette import Palette
from convprof.report.setups import Setup

# By the name of the sweep: the field along the axis, then those that may move with it.
_SWEEPS = {
    "n": ("n",),
    "c": ("c",),
    "k": ("k",),
    "channels": ("c", "k", "groups"),
    "groups": ("groups",),
    **{field: (field, "pad") for field in ("size", "filter", "stride", "dilation")},
}
_MOST_CURVES = 24


def sweeps(setup: Setup, palette: Palette) -> Iterator[Plot]:
    rates = setup.by_kernel("tflops")
    timed = {key: setup.problems[key] for key in rates.index}
    for name, varied in _SWEEPS.items():
        curves = _curves(timed, name, varied)
        if not curves:
            continue
        drawn = sorted(zip(curves, family_labels(curves), strict=True), key=lambda pair: -len(pair[0]))[:_MOST_CURVES]
        across = min(len(drawn), 2 if len(drawn) == 4 else 3 if len(drawn) <= 9 else 4)
        figure, all_axes = panels(len(drawn), (4.0, 3.0, 2.5, 1.9)[across - 1], across)
        for axes, (curve, label) in zip(all_axes, drawn, strict=True):
            _draw(axes, curve, varied[0], rates, palette, most_ticks=24 // across if across < 4 else 4)
            axes.set_title(fill(shown(label), 120 // across, break_on_hyphens=False), fontsize=8.5)
        for axes in all_axes[::across]:
            axes.set_ylabel("TFLOP/s")
        for axes in all_axes[-across:]:
            axes.set_xlabel("c (k grows with it)" if name == "channels" else name)
        present = rates.loc[[key for curve, _ in drawn for key in curve]].dropna(axis=1, how="all")
        legend(figure, {kernel: palette[kernel] for kernel in present.columns})
        caption = f"Each panel holds problems that differ only in {name}{' and padding' * ('pad' in varied)}."
        if len(drawn) < len(curves):
            caption += f" These are the {len(drawn)} longest of {len(curves):,} curves."
        yield Plot(f"sweep-{name}", f"TFLOP/s against {name}", caption, figure)


def _curves(problems: Family, name: str, varied: Sequence[str]) -> list[Family]:
    found = []
    for group in families(problems, varied):
        if name == "channels":
            found += _in_proportion(group)
        else:
            found += [group] if _is_curve(group, name) else families(group, [name])
    found = [curve for curve in found if _is_curve(curve, varied[0])]
    # Two layers of a model often differ in one field by chance, so pairs count only if every problem is on a curve.
    return found if sum(map(len, found)) == len(problems) else [curve for curve in found if len(curve) > 2]


def _in_proportion(group: Family) -> list[Family]:
    parts: dict[tuple[float, int], dict[str, Problem]] = {}
    for key, problem in group.items():
        groups = 0 if problem.groups == problem.c > 1 else problem.groups
        parts.setdefault((problem.k / problem.c, groups), {})[key] = problem
    return list(parts.values())


def _is_curve(group: Family, field: str) -> bool:
    return 1 < len(group) == len({getattr(problem, field) for problem in group.values()})


def _draw(axes: Axes, curve: Family, field: str, rates: pd.DataFrame, palette: Palette, most_ticks: int) -> None:
    values = {key: getattr(problem, field) for key, problem in curve.items()}
    places = {key: prod(value) if isinstance(value, tuple) else value for key, value in values.items()}
    keys = sorted(places, key=places.__getitem__)
    along = [places[key] for key in keys]
    table = rates.loc[keys].dropna(axis=1, how="all")
    for kernel in table.columns:
        axes.plot(along, table[kernel], **marks(palette[kernel], 4 * len(keys), linestyle="-"))
    log_scale(axes.xaxis, along[0], along[-1])
    # Ticks fall on measured points, but no closer than their labels allow.
    ticks = keys[:1]
    longest = max(len(value_text(value)) for value in values.values())
    gap = (along[-1] / along[0]) ** (ceil(longest / 4) / (most_ticks + 3))
    for key in keys[1:]:
        if places[key] > places[ticks[-1]] * gap:
            ticks.append(key)
    axes.set_xticks([places[key] for key in ticks], [value_text(values[key]) for key in ticks])
    log_scale(axes.yaxis, table.min().min(), table.max().max(), crowded=True)
