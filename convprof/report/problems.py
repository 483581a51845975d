"""Problems as labels, as flat rows and as the table of the `problems` command."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from convprof.problems.inline import short_fields
from convprof.problems.problem import Problem
from convprof.problems.sweeps import generated_name
from convprof.problems.values import value_text
from convprof.report.tables import Row, counted, figure, write_table
from convprof.store.case import Case


def problem_labels(cases: Iterable[Case]) -> dict[str, str]:
    return labels_by_id((case.id, case.problem) for case in cases)


def labels_by_id(identified: Iterable[tuple[str, Problem]]) -> dict[str, str]:
    """Each problem's label by its id: its name, and if that is shared, the fields that tell the problems apart."""
    by_name: dict[str, dict[str, Problem]] = {}
    for problem_id, problem in identified:
        by_name.setdefault(problem.name or generated_name(problem), {})[problem_id] = problem
    labels: dict[str, str] = {}
    for name, problems in by_name.items():
        labels.update(dict.fromkeys(problems, name) if len(problems) == 1 else _told_apart(name, problems))
    # Problems written by a later release may differ only in fields that this one does not know.
    uses = Counter(labels.values())
    return {key: label if uses[label] == 1 else f"{label} {key}" for key, label in labels.items()}


def _told_apart(name: str, problems: Mapping[str, Problem]) -> dict[str, str]:
    fields = {key: short_fields(problem).items() for key, problem in problems.items()}
    shared = set.intersection(*map(set, fields.values()))
    return {
        key: " ".join([name, *("=".join(pair) for pair in pairs if pair not in shared)])
        for key, pairs in fields.items()
    }


# A placeholder that supplies the column names when there are no rows.
ANY_PROBLEM = Problem.from_stated({"c": 1, "k": 1, "size": [1], "filter": [1]})


def problem_row(problem: Problem) -> dict[str, Any]:
    """Transposed problems appear as the user stated them, not as kernels see them."""
    return {
        "name": problem.name,
        "id": problem.id,
        "op": problem.op,
        "dtype": problem.dtype,
        "out_dtype": problem.out_dtype,
        "layout": problem.layout,
        "n": problem.n,
        "c": problem.c,
        "k": problem.k,
        "size": list(problem.size),
        "filter": list(problem.filter),
        "pad": [list(pair) for pair in problem.pad],
        "stride": list(problem.stride),
        "dilation": list(problem.dilation),
        "groups": problem.groups,
        "transposed": problem.transposed,
        "output_pad": list(problem.output_pad),
        "epilogue": problem.epilogue.stated() if problem.epilogue else None,
        "filter_scale": problem.filter_scale,
        "view": problem.view.stated() if problem.view else None,
        "dynamic": "+".join(problem.dynamic) or None,
        "statistics": problem.statistics,
        "out_size": list(problem.out_size),
        "count": problem.count,
        "flops": problem.flops,
        "bytes": problem.bytes,
    }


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
_FEATURES = ("dynamic", "statistics", "filter_scale", "view", "epilogue")


def write_problem_table(problems: Sequence[Problem], stream: TextIO) -> None:
    used = {field for problem in problems for field in problem.stated()}
    # Features come last, as one long expression would push every other column off the screen.
    columns = (*_FIRST, *filter(used.__contains__, _DEFAULTS), *_LAST, *filter(used.__contains__, _FEATURES))
    write_table(columns, map(_row, problems), stream, right=("groups",))
    uses = sum(problem.count for problem in problems)
    flops = sum(problem.count * problem.flops for problem in problems)
    stream.write(f"\n{counted(len(problems), 'problem')}, {counted(uses, 'use')}, {figure(flops / 1e9)} GFLOP in all\n")


def _row(problem: Problem) -> Row:
    always = ("name", "op", "dtype", "out_dtype", "layout", "n", "c", "k", "count")
    fields = {field: getattr(problem, field) for field in always}
    return {**_DEFAULTS, **short_fields(problem), **fields, "out_size": value_text(problem.out_size)}
