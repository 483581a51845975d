"""A table with grouped headings, fitted to the terminal without shortening anything."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TextIO

from convprof.report.export import GAP, bold, padded, text_width

_LEAST_LABEL_WIDTH = 12


@dataclass(frozen=True, slots=True)
class Column:
    heading: str
    cells: Sequence[str]  # printable
    to_right: bool = True
    group: str = ""  # a heading above it and its neighbours
    spare: bool = False  # may be left out for want of room


def write_grid(labels: Column, columns: Sequence[Column], stream: TextIO) -> None:
    """Empty columns are left out. A label that does not fit gets a line of its own."""
    longest = _width(labels)
    sized, room = _fitted([(column, _width(column)) for column in columns if any(column.cells)], longest)
    label_width = min(longest, max(room, _LEAST_LABEL_WIDTH))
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
    """The columns to show, and the room that they leave for labels. Spare ones go only if that helps."""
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
