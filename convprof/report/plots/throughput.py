"""TFLOP/s on each problem, by kernel."""

from collections.abc import Iterator

from convprof.report.plots.canvas import Plot
from convprof.report.plots.dots import Dots, Panel, dot_chart
from convprof.report.plots.palette import Palette
from convprof.report.setups import Setup


def throughput(setup: Setup, palette: Palette) -> Iterator[Plot]:
    rates = setup.by_kernel("tflops")
    dots = [Dots(kernel, palette[kernel], rates[kernel].dropna()) for kernel in rates.columns]
    caption = "Each kernel's best config; higher is faster. A kernel has no mark where it has no checked time."
    yield Plot("tflops", "TFLOP/s by problem", caption, dot_chart([Panel("", dots)], setup.labels, "TFLOP/s"))
