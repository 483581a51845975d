"""CSV, TSV and other tables whose header names the fields of a problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache

from convprof.problems.fields import FLAG_FIELDS, Key, find_key, is_foreign, likely_spelling
from convprof.problems.importers.cells import (
    Heading,
    column_names,
    find_heading,
    require_width,
    table_rows,
    whole_number_text,
)
from convprof.problems.importers.findings import Findings
from convprof.problems.importers.lines import Lines
from convprof.problems.mistakes import Mistake, Place, shortened
from convprof.problems.values import integer_bounds

_MOST_TITLE_LINES = 100
_LEAST_FIELDS = 3
_SLIP_SIMILARITY = 0.8  # stirde and strides are this like stride, but comment is not this like count


@dataclass(frozen=True, slots=True)
class _Column:
    index: int
    spelling: str
    key: Key


def table_heading(lines: Sequence[str]) -> Heading | None:
    start = lines[:_MOST_TITLE_LINES]
    # A comment may list the columns, and stands for the header only if there is no other.
    uncommented = ["" if line.startswith("# ") else line for line in start]
    return find_heading(uncommented, _is_header) or find_heading(start, _is_header)


def read_table(lines: Lines, heading: Heading, findings: Findings) -> None:
    columns: list[_Column] = []
    width = 0
    for place, cells in table_rows(lines, heading, findings):
        # Tables pasted one under another each bring their header.
        if not width or (not any(map(str.isdigit, cells)) and _is_header(column_names(cells))):
            columns, width = _columns(column_names(cells), place, findings), len(cells)
            if not columns:
                return
            continue
        try:
            require_width(cells, columns[-1].index + 1, width)
            fields = [
                _field(each.spelling, cells[each.index], heading.delimiter) for each in columns if cells[each.index]
            ]
            findings.add(tuple(fields), place)
        except Mistake as mistake:
            findings.mistake(place, str(mistake))


def _is_header(names: Sequence[str]) -> bool:
    return len({name for name in names if find_key(name) or is_foreign(name)}) >= _LEAST_FIELDS


def _columns(names: Sequence[str], place: Place, findings: Findings) -> list[_Column]:
    """None at all if the header has a mistake, which every row would repeat."""
    columns = [_Column(index, name, key) for index, name in enumerate(names) if (key := find_key(name))]
    by_key: dict[Key, _Column] = {}
    mistakes = [
        f"the columns {by_key[column.key].spelling} and {column.spelling} give the same field; keep one"
        for column in columns
        if by_key.setdefault(column.key, column) is not column
    ]
    extras = [name for name in dict.fromkeys(names) if name and not find_key(name)]
    for name in extras:
        if meant := _meant(name, list(by_key)):
            mistakes.append(f"column {shortened(name)}: did you mean {meant}? If not, rename or remove it")
    for message in mistakes:
        findings.mistake(place, message)
    if extras and not mistakes:
        findings.note(place, f"ignored the columns that are no fields: {shortened(', '.join(extras), 300)}")
    return [] if mistakes else columns


def _meant(name: str, given: Sequence[Key]) -> str | None:
    """The field that an unknown column seems to be, unless another column gives it."""
    likely = likely_spelling(name)
    key = find_key(likely or "")
    if not likely or not key or any(each == key or each in key.outer() or key in each.outer() for each in given):
        return None
    if name.startswith("out") and not likely.startswith("output_pad"):
        return None  # a size that follows from the others, such as out_h
    return likely if is_foreign(name) or SequenceMatcher(None, name, likely).ratio() >= _SLIP_SIMILARITY else None


@lru_cache(maxsize=4096)
def _field(spelling: str, cell: str, delimiter: str) -> tuple[str, str]:
    key = find_key(spelling)
    assert key
    if not (integer_bounds(key) or key.field in ("count", *FLAG_FIELDS)):
        return spelling, cell
    # In a padding, 1,0 may well be two numbers.
    decimal_comma = delimiter != "," and (key.field not in ("pad", "output_pad") or (key.axis > 0 and delimiter == ";"))
    try:
        return spelling, whole_number_text(cell, decimal_comma)
    except Mistake as mistake:
        raise Mistake(f"{spelling}: {mistake}") from None
