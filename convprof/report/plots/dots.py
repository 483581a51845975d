"""Values by problem: a named row each while that is legible, and a sorted cloud beyond."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from convprof.report.export import text_width
from convprof.report.plots.canvas import WIDTH, legend, log_scale, marks, panels, shown
from convprof.report.plots.palette import INK, Look

MOST_ROWS = 60
_WIDEST_LINEAR = 30  # the ratio between the problems' leading values beyond which a rate gets a log scale


@dataclass(frozen=True, slots=True)
class Dots:
    label: str
    look: Look
    values: "pd.Series[float]"  # positive, by the key of a row, which may recur


@dataclass(frozen=True, slots=True)
class Panel:
    title: str
    dots: Sequence[Dots]

    @property
    def values(self) -> "pd.Series[float]":
        return pd.concat([dots.values for dots in self.dots])


def dot_chart(parts: Sequence[Panel], labels: Mapping[str, str], measure: str, ratio: bool = False) -> Figure:
    """Each panel has a scale of its own, so that a slow kernel does not flatten the others."""
    used = {key for part in parts for key in part.values.index}
    rows = {key: shown(label) for key, label in labels.items() if key in used}
    named = len(rows) <= MOST_ROWS
    across = 2 if len(parts) == 4 else 3
    if named:
        figure, all_axes = panels(len(parts), 0.7 + 0.21 * len(rows), across, width_for(list(rows.values())))
    else:
        figure, all_axes = panels(len(parts), 3.8, across)
    for index, (axes, part) in enumerate(zip(all_axes, parts, strict=True)):
        values = part.values
        leading = values.groupby(level=0).max().sort_values()
        _draw(axes, part, list(rows if named else leading.index), named)
        axis = axes.xaxis if named else axes.yaxis
        axis.set_label_text(measure)
        if ratio:
            log_scale(axis, min(values.min(), 1), max(values.max(), 1), "×", named and len(parts) > 1)
            (axes.axvline if named else axes.axhline)(1, color=INK, linewidth=0.8, zorder=1.8)
        elif leading.max() > _WIDEST_LINEAR * leading.min():
            log_scale(axis, values.min(), values.max(), crowded=named and len(parts) > 1)
        else:
            (axes.set_xlim if named else axes.set_ylim)(0, values.max() * 1.06)
        if named:
            name_rows(axes, [] if index % across else list(rows.values()), len(rows))
        else:
            axes.set_xlabel(f"{len(leading):,} problems, sorted by their highest value")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set_title(shown(part.title))
    legend(figure, {dots.label: dots.look for part in parts for dots in part.dots})
    return figure


def width_for(names: Sequence[str]) -> float:
    """Inches for a plot with these beside it."""
    return max(WIDTH, 7.5 + 0.085 * max(map(text_width, names)))


def name_rows(axes: Axes, names: Sequence[str], rows: int) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(rows - 0.5, -0.5)
    axes.grid(False, axis="y")
    for row in range(0, rows, 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f3f3f3", linewidth=0, zorder=0)


def _draw(axes: Axes, part: Panel, order: Sequence[str], named: bool) -> None:
    places = {key: place for place, key in enumerate(order)}
    for index, dots in enumerate(part.dots):
        # Equal values must not hide each other.
        shift = (index - (len(part.dots) - 1) / 2) * 0.5 / len(part.dots) if named else 1
        along = [places[key] + shift for key in dots.values.index]
        x, y = (dots.values, along) if named else (along, dots.values)
        axes.plot(x, y, **marks(dots.look, len(along)))
