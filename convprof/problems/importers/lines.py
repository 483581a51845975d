"""Streams a source as numbered lines, in memory that does not grow with its length."""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, TypeAlias

from convprof.problems.decode import encoding_of
from convprof.problems.limits import MAX_LINE_LENGTH
from convprof.problems.mistakes import Mistake

Lines: TypeAlias = Iterator[tuple[int, str]]

HEAD_LINES = 100_000

# What word processors and web pages put in place of plain marks.
_SPACES = dict.fromkeys("\xa0\u2009\u202f", " ") | dict.fromkeys("\ufeff\u200b", "")
_PLAIN_SPACES = str.maketrans(_SPACES)
_PLAIN_MARKS = str.maketrans(
    {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2013": "-", "\u2014": "--"}
)


class _Rejoined(io.RawIOBase):
    """A pipe cannot be rewound to the bytes that were read to recognise it."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def from_start(head: bytes, rest: BinaryIO) -> BinaryIO:
    return io.BufferedReader(_Rejoined(head, rest), 2**16)


def read_lines(head: bytes, rest: BinaryIO) -> Lines:
    """The lines of `head` and then `rest`, without their ends."""
    encoding = encoding_of(head)
    errors = "surrogateescape" if encoding == "utf-8-sig" else "replace"
    number = 0
    with io.TextIOWrapper(from_start(head, rest), encoding, errors) as text:
        while line := text.readline(MAX_LINE_LENGTH + 1):
            number += 1
            line = line.rstrip("\n")
            if len(line) > MAX_LINE_LENGTH:
                raise Mistake(f"line {number:,} is over {MAX_LINE_LENGTH:,} characters long, the limit; remove it")
            yield number, (line if line.isascii() else _repaired(line)).removesuffix("\x1a")


def head_lines(head: bytes) -> list[str]:
    """As much of the start of a source as can be read as lines, to recognise it by."""
    lines: list[str] = []
    with suppress(Mistake):
        lines.extend(line for _, line in islice(read_lines(head, io.BytesIO()), HEAD_LINES))
    return lines


def continued(lines: Lines) -> Lines:
    """With each line that ends in a backslash joined to the next, under the number of the first."""
    first, start = 0, ""
    for number, line in lines:
        if not line.isascii():
            line = line.translate(_PLAIN_MARKS)
        line = line.rstrip()
        if line.endswith("\\") and not (not first and line.lstrip().startswith("#")):
            first = first or number
            start += line[:-1]
            if len(start) > MAX_LINE_LENGTH:
                raise Mistake(f"line {first:,} continues for over {MAX_LINE_LENGTH:,} characters, the limit")
        else:
            yield first or number, start + line
            first, start = 0, ""
    if first:
        yield first, start


def _repaired(line: str) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:
        # Not UTF-8. This is how Excel saves CSV in western Europe and America.
        line = line.encode(errors="surrogateescape").decode("cp1252", "replace")
    return line.translate(_PLAIN_SPACES)
