"""The summary's table of the kernels that prepare their filters."""

from collections.abc import Mapping, Sequence
from typing import TextIO

from convprof.report.export import figure
from convprof.report.grid import Column, write_grid
from convprof.results.payoff import Payoffs
from convprof.results.standing import Standing
from convprof.text import printable


def write_prepared(problems: Sequence[Standing], labels: Mapping[str, str], stream: TextIO) -> None:
    """A line for each best config that has a prepare time, and nothing if there is none."""
    results = [result for problem in problems for result in problem.kernels.values()]
    bests = [each.best for each in results if each.best.time_us is not None and each.best.case.prepare_us is not None]
    if not bests:
        return
    payoffs = list(map(Payoffs(results).of, bests))
    calls = [f"{each.calls:,} call{'s' * (each.calls != 1)}" if each.calls else "never" for each in payoffs]
    columns = [
        Column("kernel", [printable(best.case.kernel) for best in bests], to_right=False),
        Column("prepare µs", [figure(best.case.prepare_us or 0.0) for best in bests]),
        Column("steady µs", [figure(best.time_us or 0.0) for best in bests]),
        Column("pays after", calls),
        Column("against", [printable(each.against or "preparing every call") for each in payoffs], to_right=False),
    ]
    stream.write("\n")
    write_grid(Column("problem", [labels[best.case.id] for best in bests]), columns, stream)
