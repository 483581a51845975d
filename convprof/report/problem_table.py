"""The table of the `problems` command."""

from collections.abc import Sequence
from typing import TextIO

from convprof.problems.inline import short_fields
from convprof.problems.problem import Problem
from convprof.problems.values import value_text
from convprof.report.export import Row, figure, write_table

_FIRST = ("name", "op", "dtype", "layout", "n", "c", "size", "k", "filter")
# A column that holds only its default is left out, which keeps most tables within 100 columns.
_DEFAULTS = {
    "stride": "1",
    "dilation": "1",
    "pad": "0",
    "groups": "1",
    "transposed": "",
    "output_pad": "",
    "out_dtype": "",
}
_LAST = ("out_size", "count")
_FEATURES = ("filter_scale", "view", "epilogue")


def write_problem_table(problems: Sequence[Problem], stream: TextIO) -> None:
    used = {field for problem in problems for field in problem.stated()}
    # Features come last, as one long expression would push every other column off the screen.
    columns = (*_FIRST, *filter(used.__contains__, _DEFAULTS), *_LAST, *filter(used.__contains__, _FEATURES))
    write_table(columns, map(_row, problems), stream, right=("groups",))
    uses = sum(problem.count for problem in problems)
    flops = sum(problem.count * problem.flops for problem in problems)
    stream.write(
        f"\n{len(problems):,} problem{'s' * (len(problems) != 1)}, {uses:,} use{'s' * (uses != 1)}, "
        f"{figure(flops / 1e9)} GFLOP in all\n"
    )


def _row(problem: Problem) -> Row:
    return {
        **_DEFAULTS,
        **short_fields(problem),
        **{
            field: getattr(problem, field)
            for field in ("name", "op", "dtype", "out_dtype", "layout", "n", "c", "k", "count")
        },
        "out_size": value_text(problem.out_size),
    }
