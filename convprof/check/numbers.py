"""Converts between stored bits and fp64, the same way on every device."""

from functools import cache
from typing import Any

import numpy as np

from convprof.backends.device import Array
from convprof.kernel.arrays import numpy_dtype
from convprof.problems.elements import ELEMENTS


def bits_dtype(dtype: str) -> Any:
    """The unsigned type in which the checker holds an operand."""
    return np.dtype(f"u{ELEMENTS[dtype].bytes}")


def value_range(dtype: str) -> tuple[float, float]:
    element = ELEMENTS[dtype]
    return element.lowest, element.largest


def encode(values: Array, dtype: str) -> Array:
    """Host values, rounded to `dtype` and saturated, as bits."""
    values = (np.rint(values) if ELEMENTS[dtype].is_integer else values).clip(*value_range(dtype))
    return values.astype(numpy_dtype(dtype)).view(bits_dtype(dtype))


def decode(xp: Any, bits: Array, dtype: str) -> Array:
    """A new contiguous fp64 array."""
    if ELEMENTS[dtype].bytes <= 2:
        return value_table(xp, dtype).take(bits)
    return bits.view(numpy_dtype(dtype)).astype("float64", order="C")


@cache
def value_table(xp: Any, dtype: str) -> Array:
    """By the bits of a narrow type. Infinities read as the largest value: an output may overflow or saturate."""
    every = np.arange(256 ** ELEMENTS[dtype].bytes).astype(bits_dtype(dtype))
    with np.errstate(invalid="ignore"):
        return xp.asarray(every.view(numpy_dtype(dtype)).astype("float64").clip(*value_range(dtype)))


def round_whole_numbers(values: Array, dtype: str) -> Array:
    """Whole numbers within the range of `dtype`, rounded to it: to nearest, ties to even."""
    element = ELEMENTS[dtype]
    if element.bytes > 2 or element.is_integer:
        return values
    # Veltkamp's splitting leaves exactly the leading bits.
    scaled = values * (2.0 ** (53 - element.precision_bits) + 1)
    return scaled - (scaled - values)
