"""The tables of the report's page, as cells of text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from convprof.problems.inline import short_fields
from convprof.report.case_rows import config_text
from convprof.report.caveats import mixed_timing
from convprof.report.export import figure
from convprof.report.setups import Setup
from convprof.report.summary import ratio_text, time_or_status
from convprof.results.case import Status
from convprof.results.measurement import KernelResult, rank
from convprof.results.rates import mean_speedup, roofline_share, tflops
from convprof.results.standing import Standing

_MOST_ROWS = 5000  # a browser takes many seconds over more


@dataclass(frozen=True, slots=True)
class Cell:
    text: str = ""
    style: str = ""  # a class of the page
    hint: str = ""
    kernel: str | None = None  # whose colour it carries


@dataclass(frozen=True, slots=True)
class Table:
    headings: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    left_out: int = 0


def kernel_table(setup: Setup) -> Table:
    rows = []
    for kernel in setup.kernels:
        ran = [(problem, problem.kernels[kernel]) for problem in setup.standings if kernel in problem.kernels]
        peer = ran[0][1].best.case.peer
        total_us = sum(problem.problem.count * (result.best.time_us or 0) for problem, result in ran)
        mean, compared = mean_speedup(problem.over_peer(result) for problem, result in ran if not peer)
        tally = Counter(config.case.status for _, result in ran for config in result.configs)
        rows.append(
            [
                Cell(f"{kernel} (peer)" if peer else kernel, "text", kernel=kernel),
                Cell(f"{sum(result.best.ok for _, result in ran):,} of {len(setup.standings):,}"),
                Cell(figure(total_us) if total_us else ""),
                Cell(f"{ratio_text(mean)} over {compared:,}" if mean else ""),
                Cell(", ".join(f"{tally[status]:,} {status}" for status in Status if tally[status]), "text"),
            ]
        )
    numbers = map(Cell, ("problems ok", "µs × count of those", "mean speed-up"))
    return _table([Cell("kernel", "text"), *numbers, Cell("cases", "text")], rows)


def problem_table(setup: Setup) -> Table:
    headings = [
        Cell("problem", "text"),
        Cell("count"),
        *(Cell(f"{kernel} µs", kernel=kernel) for kernel in setup.kernels),
        *map(Cell, ("peer's default µs", "speed-up", "TFLOP/s", "roof")),
        Cell("limit", "text"),
        Cell("fields", "text"),
    ]
    mixed = mixed_timing(setup)
    rows = [
        _problem_row(problem, setup.labels[problem.id] + " †" * (problem.id in mixed), setup.kernels)
        for problem in setup.standings[:_MOST_ROWS]
    ]
    return _table(headings, rows, len(setup.standings) - len(rows))


def _problem_row(standing: Standing, label: str, kernels: Sequence[str]) -> list[Cell]:
    problem, peer = standing.problem, standing.peer
    winner = min(standing.kernels.values(), key=lambda result: rank(result.best))
    time_us, case = winner.best.time_us, winner.best.case
    rate, share = tflops(problem.flops, time_us), roofline_share(case.floor_us, time_us)
    return [
        Cell(label, "name"),
        Cell(f"{problem.count:,}"),
        *(_outcome(standing.kernels.get(kernel), winner) for kernel in kernels),
        Cell(time_or_status(peer.default) if peer and peer.best.time_us and peer.default else ""),
        Cell(ratio_text(standing.over_peer(standing.own))),
        Cell(figure(rate) if rate else ""),
        Cell(f"{share:.0%}" if share else ""),
        Cell(case.limit or "", "text"),
        Cell(" ".join(map("=".join, short_fields(problem).items())), "fields"),
    ]


def _outcome(result: KernelResult | None, winner: KernelResult) -> Cell:
    if not result:
        return Cell()
    case = result.best.case
    style = "failed" if case.status.failed else "best" if result is winner and result.best.time_us else ""
    facts = config_text(case.config), case.reason, case.timer, case.cache, *case.warnings
    return Cell("⚠ " * bool(case.warnings) + time_or_status(result.best), style, "; ".join(filter(None, facts)))


def _table(headings: Sequence[Cell], rows: Sequence[Sequence[Cell]], left_out: int = 0) -> Table:
    """Empty columns are dropped."""
    kept = [index for index in range(len(headings)) if any(row[index].text for row in rows)]
    return Table([headings[index] for index in kept], [[row[index] for index in kept] for row in rows], left_out)
