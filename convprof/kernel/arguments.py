"""A kernel's arguments as bytes, in which a symbol leaves a gap that each call fills."""

import ctypes
from collections.abc import Iterator
from functools import cache
from typing import Any

from convprof.backends.cuda.launcher import Gap, PackedStruct, members_at, pointer_offsets
from convprof.kernel.symbols import NotFixed, Symbol, exceeds


def pack(ctype: Any, value: Any) -> Any:
    """An argument for `launcher`, from a ctypes type and its number or nested tuples of numbers."""
    try:
        return ctype(*value) if isinstance(value, tuple) else ctype(value)
    except (NotFixed, TypeError, RuntimeError):  # ctypes passes on what a symbol raises as one of these
        content, gaps = bytearray(ctypes.sizeof(ctype)), []
        for offset, member, number in _numbers(ctype, value, 0):
            if isinstance(number, Symbol):
                gaps.append(Gap(offset, ctypes.sizeof(member), fitting(member, number)))
            else:
                content[offset : offset + ctypes.sizeof(member)] = bytes(member(number))
        return PackedStruct(bytes(content), pointer_offsets(ctype), gaps)


def fitting(ctype: Any, value: Any) -> Any:
    """The value, which must fit this integer type. ctypes would drop its high bits in silence."""
    least, most = _limits(ctype)
    if exceeds(value, most) or exceeds(least, value):
        raise OverflowError(f"{value!r} does not fit a field of type {ctype.__name__.removeprefix('c_')}")
    return value


@cache
def _limits(ctype: Any) -> tuple[int, int]:
    count = 256 ** ctypes.sizeof(ctype)
    return (-count // 2, count // 2 - 1) if ctype(-1).value < 0 else (0, count - 1)


def _numbers(ctype: Any, value: Any, offset: int) -> Iterator[tuple[int, Any, Any]]:
    if (members := members_at(ctype)) is None:
        yield offset, ctype, value
        return
    for (start, member), each in zip(members, value, strict=True):
        yield from _numbers(member, each, offset + start)
