"""Rows as JSON, CSV, Markdown or a table that fits the terminal. Users' text stays text in each."""

import csv
import json
import math
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TextIO

from rich.cells import cell_len

from convprof.text import printable

Row = Mapping[str, Any]  # JSON values

FOR_PROGRAMS = ("json", "csv")  # the formats that hold every key; the others are brief, for people
GAP = "  "  # between the columns of a table
ROUGH = "~"  # before a figure that rests on the search's rough time

_strict_json = json.JSONEncoder(allow_nan=False).encode
_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA = re.compile(r"\s*[=+\-@]")
# An underscore inside a word is plain in Markdown, and most keys have one.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|[<>&]")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def write_rows(output_format: str, columns: Sequence[str], rows: Iterable[Row], stream: TextIO) -> None:
    if output_format == "json":
        write_json(rows, stream)
    elif output_format == "csv":
        write_csv(columns, rows, stream)
    else:
        (write_markdown if output_format == "markdown" else write_table)(columns, rows, stream)


def write_json(rows: Iterable[Row], stream: TextIO) -> None:
    """A list with one row to a line, written as the rows arrive."""
    stream.write("[")
    separator = "\n"
    for row in rows:
        try:
            text = _strict_json(row)
        except ValueError:
            text = _strict_json(_finite(row))
        stream.write(separator + text)
        separator = ",\n"
    stream.write("\n]\n")


def write_csv(columns: Sequence[str], rows: Iterable[Row], stream: TextIO) -> None:
    """Lists and mappings become JSON text, and text that a spreadsheet would run gets a leading apostrophe."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_csv_cell(row.get(column)) for column in columns] for row in rows)


def write_markdown(columns: Sequence[str], rows: Iterable[Row], stream: TextIO, right: Collection[str] = ()) -> None:
    """Columns of numbers, and those named in `right`, are aligned to the right."""
    lines, to_right = _cells(columns, rows, right)
    lines.insert(1, ["---:" if flush else "---" for flush in to_right])
    for line in lines:
        stream.write(f"| {' | '.join(map(markdown_text, line))} |\n")


def write_table(columns: Sequence[str], rows: Iterable[Row], stream: TextIO, right: Collection[str] = ()) -> None:
    """Nothing is wrapped or shortened. Columns of numbers, and those named in `right`, are aligned to the right."""
    # rich's Table takes minutes for 100,000 rows, and reads brackets as markup.
    cells, to_right = _cells(columns, rows, right)
    widths = [max(text_width(line[index]) for line in cells) for index in range(len(columns))]
    lines = (GAP.join(map(padded, line, widths, to_right)).rstrip() for line in cells)
    stream.write(bold(next(lines), stream) + "\n")
    stream.writelines(line + "\n" for line in lines)


def write_paragraph(markdown: bool, stream: TextIO, text: str, heading: bool = False) -> None:
    """One line of prose, for a terminal or as Markdown."""
    if markdown:
        stream.write(f"{'### ' * heading}{markdown_text(printable(text.strip()))}\n\n")
    else:
        stream.write(f"{bold(printable(text), stream) if heading else printable(text)}\n")


def filled_columns(rows: Sequence[Row], with_no_rows: Sequence[str] = ()) -> list[str]:
    """The columns in which at least one row has a value."""
    return [key for key in rows[0] if any(row[key] is not None for row in rows)] if rows else list(with_no_rows)


def padded(text: str, width: int, to_right: bool = False) -> str:
    padding = " " * (width - text_width(text))
    return padding + text if to_right else text + padding


def text_width(text: str) -> int:
    """How many columns of a terminal printable text takes."""
    return len(text) if text.isascii() else cell_len(text)


def bold(text: str, stream: TextIO) -> str:
    plain = not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain else f"\x1b[1m{text}\x1b[0m"


def figure(value: float) -> str:
    """At least three significant digits, and no exponent for any plausible time or rate."""
    if not 1e-4 <= abs(value) < 1e15:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value) * 1.0005)))}f}"


def ratio_text(ratio: float | None, rough: bool = False) -> str:
    if ratio is None:
        return ""
    return ROUGH * rough + (f"{ratio:.2g}×" if ratio < 0.1 else f"{ratio:,.{0 if rough and ratio >= 10 else 2}f}×")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _cells(columns: Sequence[str], rows: Iterable[Row], right: Collection[str]) -> tuple[list[list[str]], list[bool]]:
    """The heading and the rows as printable text, and which columns align to the right."""
    lines = [[printable(column) for column in columns]]
    to_right = [column in right for column in columns]
    for row in rows:
        line = []
        for index, value in enumerate(map(row.get, columns)):
            if type(value) is int:
                to_right[index] = True
                line.append(f"{value:,}")
            elif isinstance(value, float):
                to_right[index] = True
                line.append(figure(value) if math.isfinite(value) else "")
            else:
                line.append("" if value is None else printable(value if isinstance(value, str) else _json_text(value)))
        lines.append(line)
    return lines, to_right


def _csv_cell(value: Any) -> Any:
    if value is None or type(value) is int:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if not isinstance(value, str):
        return _json_text(value)
    if not value.isprintable():
        value = _CONTROL.sub(lambda match: printable(match[0]), value)
    return f"'{value}" if _FORMULA.match(value) else value


def _json_text(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return _compact_json(_finite(value))


def markdown_text(text: str) -> str:
    return _MARKUP.sub(lambda match: _ENTITIES.get(match[0], "\\" + match[0]), text)


def _finite(value: Any) -> Any:
    """`value` with null for NaN and the infinities, which JSON lacks."""
    if isinstance(value, (int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return value


_LEAST_LABEL_WIDTH = 12


@dataclass(frozen=True, slots=True)
class Column:
    heading: str
    cells: Sequence[str]  # printable
    to_right: bool = True
    group: str = ""  # a heading above it and its neighbours
    spare: bool = False  # whether it may be left out when the terminal is narrow


def grid_width(labels: Column, columns: Sequence[Column]) -> int:
    return _width(labels) + sum(len(GAP) + _width(column) for column in columns if any(column.cells))


def write_grid(labels: Column, columns: Sequence[Column], stream: TextIO, trailing: Column | None = None) -> None:
    """Empty columns are left out. A label that does not fit gets a line of its own, but `trailing` may overflow."""
    longest = _width(labels)
    sized, room = _fitted([(column, _width(column)) for column in columns if any(column.cells)], longest)
    label_width = min(longest, max(room, _LEAST_LABEL_WIDTH))
    sized += [(trailing, _width(trailing))] if trailing and any(trailing.cells) else []
    if any(column.group for column, _ in sized):
        stream.write(bold(GAP.join((" " * label_width, *_group_headings(sized))).rstrip(), stream) + "\n")
    headings = (padded(column.heading, width, column.to_right) for column, width in sized)
    stream.write(bold(GAP.join((padded(labels.heading, label_width), *headings)).rstrip(), stream) + "\n")
    for index, label in enumerate(labels.cells):
        if text_width(label) > label_width:
            stream.write(label + "\n")
            label = ""
        cells = (padded(column.cells[index], width, column.to_right) for column, width in sized)
        stream.write(GAP.join((padded(label, label_width), *cells)).rstrip() + "\n")


def _width(column: Column) -> int:
    return max(map(text_width, (column.heading, *column.cells)))


def _fitted(sized: list[tuple[Column, int]], longest_label: int) -> tuple[list[tuple[Column, int]], int]:
    """The columns to show, and the room that they leave for labels. Spare columns are dropped only if that helps."""
    terminal = shutil.get_terminal_size((100, 24)).columns
    spare = [entry for entry in sized if entry[0].spare]
    choices = [[entry for entry in sized if entry not in spare[:dropped]] for dropped in range(len(spare) + 1)]
    rooms = [terminal - sum(width + len(GAP) for _, width in choice) for choice in choices]
    needed = longest_label if longest_label <= rooms[-1] else _LEAST_LABEL_WIDTH
    index = next((index for index, room in enumerate(rooms) if room >= needed), -1)
    return choices[index], rooms[index]


def _group_headings(sized: list[tuple[Column, int]]) -> list[str]:
    headings = []
    for group, members in groupby(sized, key=lambda entry: entry[0].group):
        span = sum(width + len(GAP) for _, width in members) - len(GAP)
        title = f"{group} " if group else ""
        headings.append(title + ("-" if group else " ") * (span - text_width(title)))
    return headings
