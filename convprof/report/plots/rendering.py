"""From figures to files, with users' text left as text."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

from matplotlib import font_manager, style
from matplotlib.figure import Figure
from matplotlib.text import Text

_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # the viewer's fonts then supply what matplotlib's lacks
    "svg.hashsalt": "convprof",  # the same runs give the same bytes
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 9.5,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "#888888",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#dddddd",
    "grid.linewidth": 0.6,
    "ytick.major.size": 0,
    "savefig.dpi": 130,
}


@contextmanager
def plot_style() -> Iterator[None]:
    """Figures are both made and saved inside this. It sets the user's matplotlibrc aside."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not support")
        yield


def as_svg(figure: Figure) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def as_png(figure: Figure) -> bytes:
    """This changes the figure: a character that the font lacks becomes its escape, as boxes would all look alike."""
    known = font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap()

    def spelled(text: Text) -> str:
        return "".join(char if char.isascii() or ord(char) in known else ascii(char)[1:-1] for char in text.get_text())

    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        labels = axis.get_majorticklabels()
        if any(spelled(label) != label.get_text() for label in labels):
            axis.set_ticks(axis.get_majorticklocs(), list(map(spelled, labels)))
    for text in figure.findobj(Text):
        text.set_text(spelled(text))
    buffer = BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
