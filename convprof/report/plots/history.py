"""The same cases through several runs."""

from collections.abc import Iterator
from math import ceil

import numpy as np
from matplotlib.collections import LineCollection

from convprof.report.caveats import changed_timing
from convprof.report.plots.canvas import Plot, log_scale, marks, panels, shown
from convprof.report.plots.palette import INK, Palette
from convprof.report.remarks import counted
from convprof.report.setups import Setup, timed_best
from convprof.results.frame import run_frame
from convprof.results.header import Header

_MOST_TICKS = 9


def history(setup: Setup, palette: Palette) -> Iterator[Plot]:
    if len(setup.runs) < 2:
        return
    best = timed_best(run_frame(setup.runs))
    best = best[best.duplicated(["id", "kernel"], keep=False)]
    kernels = [kernel for kernel in setup.kernels if kernel in set(best["kernel"])]
    if not kernels:
        return
    figure, all_axes = panels(len(kernels), 2.2, across=1)
    ticks = range(len(setup.runs))[::-1][:: ceil(len(setup.runs) / _MOST_TICKS)]
    for axes, kernel in zip(all_axes, kernels, strict=True):
        times = best[best["kernel"] == kernel].pivot(index="run_index", columns="id", values="time_us").sort_index()
        ratios = times / times.bfill().iloc[0]
        look, many = palette[kernel], ratios.shape[1] > 100
        lines = [column.dropna().reset_index().to_numpy(float) for _, column in ratios.items()]
        axes.add_collection(
            LineCollection(lines, colors=look.colour, linewidths=0.6, alpha=0.05 if many else 0.4, rasterized=many)
        )
        # A mean over a changing set of problems would move with no change in the kernel.
        throughout = ratios.dropna(axis=1)
        title = shown(kernel)
        if throughout.shape[1]:
            means = np.exp(np.log(throughout.to_numpy()).mean(axis=1))
            axes.plot(list(ratios.index), means, **marks(look, linestyle="-", linewidth=2.2, alpha=1))
            title += f": mean of {counted(throughout.shape[1], 'problem')}"
        axes.axhline(1, color=INK, linewidth=0.8, zorder=1.8)
        log_scale(axes.yaxis, ratios.min().min(), ratios.max().max(), "×", crowded=True)
        axes.set(title=title, ylabel="time over the first", xlim=(-0.3, len(setup.runs) - 0.7))
        axes.set_xticks(ticks, [_tick(index, setup.runs[index].header) for index in ticks])
        axes.tick_params(labelbottom=axes is all_axes[-1])
    caption = (
        "Each problem's time over its first (thin), and the geometric mean of those in all of the kernel's runs "
        "(thick); lower is faster. Lines pass over runs in which a case has no time. "
        "Identical code can differ by 10% between runs: convprof gate sees less."
    )
    caption += changed_timing(best)
    yield Plot("history", "History", caption, figure)


def _tick(index: int, header: Header) -> str:
    lines = f"run {index + 1}", header.created[:10], (header.git_revision or "")[:8]
    return "\n".join(map(shown, filter(None, lines)))
