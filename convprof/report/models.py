"""The device models of one run, side by side."""

from collections.abc import Sequence
from typing import TextIO

from convprof.report.export import bold, figure
from convprof.report.grid import Column, write_grid
from convprof.report.labels import problem_labels
from convprof.results.case import Case
from convprof.results.measurement import Measurement, kernel_results, rank
from convprof.results.rates import mean_speedup, speedup
from convprof.text import printable


def write_models(cases: Sequence[Case], stream: TextIO) -> None:
    """Each model's fastest kernel on each problem, and its speed-up over the first model's."""
    best: dict[str, dict[str, Measurement]] = {}
    for result in kernel_results(cases):
        case = result.best.case
        known = best.setdefault(case.device, {})
        known[case.id] = min(known.get(case.id, result.best), result.best, key=rank)
    labels = problem_labels(cases)
    ids = list(dict.fromkeys(case.id for case in cases))
    models = sorted(best)
    times = {model: [each.time_us if (each := best[model].get(key)) else None for key in ids] for model in models}
    columns = []
    for model in models:
        group, found = printable(model), [best[model].get(key) for key in ids]
        kernels = [printable(each.case.kernel) if each and each.ok else "" for each in found]
        outcomes = [
            "" if not each else figure(each.time_us) if each.time_us else each.case.status.value for each in found
        ]
        columns += [
            Column("kernel", [*kernels, ""], to_right=False, group=group),
            Column("µs", [*outcomes, ""], group=group),
        ]
        if model != models[0]:
            ratios = list(map(speedup, times[model], times[models[0]]))
            cells = [f"{ratio:,.2f}×" if ratio else "" for ratio in (*ratios, mean_speedup(ratios)[0])]
            columns.append(Column("speed-up", cells, group=group))
    stream.write(
        "\n" + bold(printable(f"Each model's fastest kernel; speed-ups are over {models[0]}"), stream) + "\n\n"
    )
    write_grid(Column("problem", [*(printable(labels[key]) for key in ids), "geometric mean"]), columns, stream)
