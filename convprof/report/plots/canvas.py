"""What all plots share: panels, marks, scales and legends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from convprof.report.plots.palette import Look
from convprof.text import printable

WIDTH = 10.0  # inches
_LONGEST_NAME = 72
_MOST_VECTOR_MARKS = 1500  # more are drawn as a bitmap, which keeps the page small


@dataclass(frozen=True, slots=True)
class Plot:
    name: str  # of its file
    title: str
    caption: str
    figure: Figure


def shown(text: str) -> str:
    """A user's text for a plot. One that would crowd out the data loses its middle."""
    text, half = printable(text), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"


def panels(count: int, height: float, across: int = 3, width: float = WIDTH) -> tuple[Figure, list[Axes]]:
    """`height` is that of one row of panels."""
    rows = math.ceil(count / across)
    figure = Figure(figsize=(width, 1.0 + rows * height), layout="constrained")
    return figure, [figure.add_subplot(rows, min(count, across), index + 1) for index in range(count)]


def marks(look: Look, count: int = 1, **overrides: object) -> dict[str, Any]:
    """Keywords of `Axes.plot` for that many points."""
    return {
        "color": look.colour,
        "marker": look.marker,
        "markerfacecolor": "none" if look.hollow else look.colour,
        "markeredgewidth": 0.8 if look.hollow else 0,
        "markersize": (6.5 if count <= 100 else 3.8) * (0.85 if look.marker in "Ds" else 1),
        "alpha": 0.85,
        "linestyle": "none",
        "rasterized": count > _MOST_VECTOR_MARKS,
        **overrides,
    }


def legend(figure: Figure, looks: Mapping[str, Look]) -> None:
    handles = [Line2D([], [], **marks(look)) for look in looks.values()]
    labels = list(map(shown, looks))
    fits = sum(len(label) + 8 for label in labels) <= 120
    columns = len(labels) if fits else max(1, 120 // (max(map(len, labels)) + 8))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


def log_scale(axis: Axis, low: float, high: float, unit: str = "", crowded: bool = False) -> None:
    """Ticks are plain numbers, and fall between the powers of ten when the range is short."""
    axes, span = axis.axes, high / low
    margin = max(span**0.06, 1.03)
    name = "x" if axis is axes.xaxis else "y"
    axes.set(**{f"{name}scale": "log", f"{name}lim": (low / margin, high * margin)})
    if span < 3:
        axis.set_major_locator(MaxNLocator(5 if crowded else 7, steps=[1, 2, 5, 10]))
    elif span < (100 if crowded else 1000):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    else:
        axis.set_major_locator(LogLocator(numticks=5 if crowded else 10))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}{unit}"))
