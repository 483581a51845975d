"""The host's side of given.cuh: the numbers that a function gets with each launch, where others are compiled in."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from convprof.kernel import Operands, always_equal, bounds, fitting, is_fixed, pack

_TYPE_NAMES = {ctypes.c_int32: "int", ctypes.c_uint32: "u32", ctypes.c_int64: "i64"}
_MOST_ASSUMED = 2  # a least value beyond this tells the compiler nothing more


@dataclass(frozen=True, slots=True)
class Given:
    function: str
    scalars: int
    extents: list[int] = field(default_factory=list)  # symbols, each of which gets a word

    def macros(self, is_dynamic: bool) -> str:
        counts = {"SCALARS": self.scalars, "EXTENTS": len(self.extents)}
        present = [name for name, count in counts.items() if count]
        lines = [
            f"DYNAMIC_SHAPES {int(is_dynamic)}",
            "GIVEN " + "".join(f"Words<{counts[each]}>, " for each in present),
        ]
        lines += (f'{name}_PARAMETER "{self.function}_param_{index}"' for index, name in enumerate(present))
        lines += [f"FUNCTION_{self.function} 1"] * bool(self.scalars)
        return "".join(f"#define {line}\n" for line in lines)

    def arguments(self, operands: Operands) -> list[bytes]:
        scalars = [operands.packed_scalars()] if self.scalars else []
        return scalars + ([pack(ctypes.c_int64 * len(self.extents), (*self.extents,))] if self.extents else [])


_GIVEN: ContextVar[Given] = ContextVar("given")


@contextmanager
def giving(given: Given) -> Iterator[None]:
    """In this scope, `number_text` adds each symbol to `given`."""
    token = _GIVEN.set(given)
    try:
        yield
    finally:
        _GIVEN.reset(token)


def number_text(value: int, ctype: Any = ctypes.c_int32) -> str:
    """As a C++ expression: a literal, or for a symbol the load of its word."""
    if is_fixed(value):
        return str(int(value))
    extents = _GIVEN.get().extents
    index = next((index for index, each in enumerate(extents) if always_equal(each, value)), len(extents))
    extents[index : index + 1] = [fitting(ctype, value)]
    return f"extent<{_TYPE_NAMES[ctype]}, {index}, {max(-1, min(bounds(value)[0], _MOST_ASSUMED))}>()"
