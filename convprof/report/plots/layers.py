"""Where a model's time goes."""

from collections.abc import Iterator

from convprof.report.export import figure as figure_text
from convprof.report.plots.canvas import Plot, legend, panels, shown
from convprof.report.plots.dots import name_rows, width_for
from convprof.report.plots.palette import Palette
from convprof.report.setups import Setup

_MOST_LAYERS = 30


def layers(setup: Setup, palette: Palette) -> Iterator[Plot]:
    winners = setup.best.sort_values("time_us").drop_duplicates(["id", "peer"])
    counts = {key: problem.count for key, problem in setup.problems.items()}
    winners = winners.assign(total_us=winners["time_us"] * winners["id"].map(counts).astype(float))
    costs = winners.groupby("id")["total_us"].min().sort_values(ascending=False)
    if len(costs) < 2:
        return
    places = {key: place for place, key in enumerate(costs.index[:_MOST_LAYERS])}
    winners = winners[winners["id"].isin(list(places))]
    sides = sorted(set(winners["peer"]))
    names = [shown(setup.labels[key]) + (f"  ×{counts[key]:,}" if counts[key] != 1 else "") for key in places]
    figure, (axes,) = panels(1, 0.6 + (0.1 + 0.11 * len(sides)) * len(places), width=width_for(names))
    # One slow fallback must not flatten every other bar.
    longest = min(winners["total_us"].max(), 3 * costs.iloc[0])
    thickness = 0.8 / len(sides)
    for index, side in enumerate(sides):
        rows = winners[winners["peer"] == side]
        bars = axes.barh(
            rows["id"].map(places) + (index - (len(sides) - 1) / 2) * thickness,
            rows["total_us"].clip(upper=longest),
            thickness,
            color=[palette[kernel].colour for kernel in rows["kernel"]],
        )
        notes = [
            f"{'▸ ' if total_us > longest else ''}{figure_text(total_us)}  {shown(kernel)}"
            for total_us, kernel in zip(rows["total_us"], rows["kernel"], strict=True)
        ]
        axes.bar_label(bars, notes, padding=3, fontsize=7.5)
    name_rows(axes, names, len(names))
    axes.set(xlabel="µs × count", xlim=(0, longest * 1.16))
    legend(figure, {kernel: palette[kernel] for kernel in setup.kernels if kernel in set(winners["kernel"])})
    who = "the fastest own kernel and the fastest peer" if len(sides) > 1 else "the fastest kernel"
    caption = f"Time × count of {who}, costliest problem first."
    if len(costs) > len(places):
        share = costs.iloc[: len(places)].sum() / costs.sum()
        caption += f" These {len(places)} of {len(costs):,} problems take {share:.0%} of the time."
    if winners["total_us"].max() > longest:
        caption += " A bar marked ▸ is cut short."
    yield Plot("layers", "Time per layer", caption, figure)
