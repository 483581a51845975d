"""cutlass_profiler's table of results, from its --output file or from what it prints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from convprof.problems.importers.cells import (
    Heading,
    column_names,
    find_heading,
    require_width,
    table_rows,
    whole_number_text,
)
from convprof.problems.importers.cutlass_arguments import INTEGERS, ops_in, problem_fields
from convprof.problems.importers.findings import Fields, Findings, Skipped
from convprof.problems.importers.lines import Lines
from convprof.problems.mistakes import Mistake, Place, shortened
from convprof.problems.problem import OPS
from convprof.problems.values import read_word

_MARKS = {"operation", "disposition", "runtime"}
_REQUIRED = ("operation", "n", "h", "w", "c", "k", "r", "s", "pad_h", "pad_w")


@dataclass(frozen=True, slots=True)
class ResultRow:
    place: Place
    fields: Fields
    cells: Mapping[str, str]  # those that are not empty, by lower-case column


def results_heading(lines: Sequence[str]) -> Heading | None:
    return find_heading([line if "disposition" in line.lower() else "" for line in lines], _MARKS.issubset)


def read_results(lines: Lines, heading: Heading, findings: Findings) -> None:
    """As a source of problems. Each has a row for every kernel, but is used once."""
    for row in result_rows(lines, heading, findings):
        findings.tally(row.fields, row.place, uses=0)


def result_rows(lines: Lines, heading: Heading, findings: Findings) -> Iterator[ResultRow]:
    names: list[str] = []
    for place, cells in table_rows(lines, heading, findings):
        # --append repeats the header, and releases differ in their columns.
        if not names or "disposition" in map(str.lower, cells):
            names = column_names(cells)
            continue
        with findings.at(place):
            require_width(cells, max(index for index, name in enumerate(names) if name) + 1, len(names))
            named = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            yield ResultRow(place, _fields(named, heading.delimiter != ",", place, findings), named)


def _fields(cells: Mapping[str, str], decimal_comma: bool, place: Place, findings: Findings) -> Fields:
    arguments = {name: cell.lower() for name, cell in cells.items()}
    kernel, kind = arguments.get("operation", ""), arguments.get("operationkind", "conv")
    if not kind.startswith("conv"):
        raise Skipped(f"{shortened(kind)} is no convolution")
    if missing := [name for name in _REQUIRED if name not in arguments]:
        raise Mistake(f"{', '.join(missing)}: missing")
    for name in arguments.keys() & INTEGERS:
        arguments[name] = whole_number_text(arguments[name], decimal_comma)
    for name in arguments.keys() & {"alpha", "beta"} if decimal_comma else ():
        arguments[name] = arguments[name].replace(",", ".")
    op = read_word(arguments.get("conv_kind") or "".join(ops_in(kernel)[:1]), OPS, {}, "a conv_kind of ")
    rank = 3 if kind == "conv3d" or "d" in arguments else 2
    return problem_fields(arguments, rank, op, kernel, partial(findings.note, place))
