"""Nested lists of numbers as a C struct: the bytes of an argument, or the text of a constant."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias


class Wide(int):
    """An i64. These must come first in a struct."""


@dataclass(frozen=True, slots=True)
class Divisor:
    """With the factor and shift that divide a number under 2^31 by it."""

    value: int


Fields: TypeAlias = "int | Divisor | Sequence[Fields]"


def _scalars(fields: Fields) -> Iterator[tuple[str, int]]:
    if isinstance(fields, Divisor):
        shift = (fields.value - 1).bit_length()
        yield from (("i", fields.value), ("I", 2**32 * (2**shift - fields.value) // fields.value + 1), ("i", shift))
    elif isinstance(fields, int):
        yield "q" if isinstance(fields, Wide) else "i", int(fields)
    else:
        for field in fields:
            yield from _scalars(field)


def packed(fields: Fields) -> bytes:
    return struct.pack(_format(fields), *(value for _, value in _scalars(fields)))


def _format(fields: Fields) -> str:
    """A list that holds an i64 is padded to whole 8 bytes, as its struct is."""
    if not isinstance(fields, Sequence):
        return "".join(code for code, _ in _scalars(fields))
    text = "".join(map(_format, fields))
    return text + "0q" * ("q" in text)


def initializer(fields: Fields) -> str:
    return "{" + ", ".join(f"{value}{'u' * (code == 'I')}" for code, value in _scalars(fields)) + "}"


def constants(values: Mapping[str, int], macros: Mapping[str, object]) -> str:
    """The text of a header. The names of `values` are put in capitals."""
    lines = [f"constexpr int {name.upper()} = {int(value)};\n" for name, value in values.items()]
    return "".join([*lines, *(f"#define {name} {text}\n" for name, text in macros.items())])


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
