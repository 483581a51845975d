"""Input data: a counter hash picks from a palette, so every device sees the same values."""

import hashlib
from enum import Enum
from functools import lru_cache
from math import ceil, log2, sqrt
from typing import Any

import numpy as np

from convprof.check.numbers import decode, encode
from convprof.devices.device import Array
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import Problem

_PALETTE_SIZE = 1 << 16
_PICKS_PER_HASH = 4
_OFFSETS = {"SIGNS": 2064, "WIDE": 48, "UNIFORM": 1024}  # only the timed one is aligned beyond the promised 16 bytes
LARGEST_OFFSET_BYTES = 4096
_SIGMAS = 8  # how many standard deviations of a sum must fit its type
_BEYOND_TF32 = 2049
_SHARE_BEYOND_TF32 = 1 / 16


class Pattern(Enum):
    SIGNS = "±1 inputs"
    WIDE = "whole numbers that TF32 cannot hold"
    UNIFORM = "uniform inputs"


def patterns(problem: Problem) -> tuple[Pattern, ...]:
    """In the order of checking. The last is the data that is timed."""
    wide = problem.dtype == "fp32" and ELEMENTS[problem.out_dtype].precision_bits >= 24
    return (Pattern.SIGNS, *([Pattern.WIDE] if wide else []), Pattern.UNIFORM)


def palette(problem: Problem, pattern: Pattern, operand: str) -> Array:
    """The bits that an operand is drawn from."""
    if operand in ("bias", "residual"):
        return _addends(problem, pattern, problem.bias_dtype if operand == "bias" else problem.out_dtype)
    if operand == "scales":
        return encode(_scales(pattern), "fp32")
    if pattern is Pattern.UNIFORM:
        return uniform_palette(problem.dtype)
    out = ELEMENTS[problem.out_dtype]
    # Before an integer output, an epilogue is there to scale the sums down.
    largest_sum = 2.0**24 if problem.epilogue and out.is_integer else min(2.0**24, out.largest)
    largest_sum /= 2 if problem.filter_scale else 1
    density = min(1.0, largest_sum / _reach(problem, pattern))  # of each operand; a product needs both
    pairs = max(1, int(density * _PALETTE_SIZE / 2))
    values = np.zeros(_PALETTE_SIZE)
    values[: 2 * pairs] = np.tile([1.0, -1.0], pairs)
    if pattern is Pattern.WIDE and operand == "a":
        values[: 2 * int(pairs * _SHARE_BEYOND_TF32)] *= _BEYOND_TF32
    return encode(values, problem.dtype)


def _reach(problem: Problem, pattern: Pattern) -> float:
    """How large a sum of whole numbers gets when neither operand is thinned."""
    variance = problem.terms * (1 + _SHARE_BEYOND_TF32 * _BEYOND_TF32**2 if pattern is Pattern.WIDE else 1)
    return _SIGMAS * sqrt(variance)


def _addends(problem: Problem, pattern: Pattern, dtype: str) -> Array:
    """A sum may start at the bias, which beside whole numbers therefore has only the bits that every sum can hold."""
    accumulator = ELEMENTS[ELEMENTS[problem.dtype].accumulator]
    if pattern is Pattern.UNIFORM or accumulator.is_integer:
        return uniform_palette(dtype)
    reach = _reach(problem, pattern) * (2 if problem.filter_scale else 1)
    step = min(1.0, 2.0 ** (ceil(log2(reach)) - accumulator.precision_bits))
    return encode(np.rint(decode(np, uniform_palette(dtype), dtype) / step) * step, dtype)


def _scales(pattern: Pattern) -> Array:
    if pattern is not Pattern.UNIFORM:
        return np.resize([1.0, -1.0, 2.0, -2.0], _PALETTE_SIZE)
    return np.linspace(0.5, 1.5, _PALETTE_SIZE) * np.resize([1, -1], _PALETTE_SIZE)


def offset_bytes(pattern: Pattern, operand: str) -> int:
    """A view's device offset: another for each pattern and operand, so that none can be taken for granted."""
    return _OFFSETS[pattern.name] + 256 * {"b": 1, "out": 2}.get(operand, 0)


@lru_cache
def uniform_palette(dtype: str) -> Array:
    """[-1, 1] with full significands; for integers, the range of int8."""
    hashes = _mix(np.arange(_PALETTE_SIZE // 2, dtype="uint64"))
    # One value from each of equal slices, and its negative: any bias would grow with the length of a sum.
    half = (np.arange(_PALETTE_SIZE // 2) + hashes / 2.0**64) / (_PALETTE_SIZE // 2)
    values = np.concatenate([half, -half])
    return encode(values * 127.6 if ELEMENTS[dtype].is_integer else values, dtype)


def draw(xp: Any, choices: Array, count: int, key: str, slice_elements: int) -> Array:
    """`count` picks from the palette `choices`, which depend only on `key` and their position."""
    first = int.from_bytes(hashlib.sha256(key.encode()).digest()[:6])
    table, out = xp.asarray(choices), xp.empty(count, choices.dtype)
    for start in range(0, count, slice_elements):
        length = min(slice_elements, count - start)
        counters = xp.arange(-(-length // _PICKS_PER_HASH), dtype="uint64")
        counters += np.uint64(first + start // _PICKS_PER_HASH)
        out[start : start + length] = table.take(_mix(counters).view("uint16")[:length])
    return out


def _mix(counters: Array) -> Array:
    """SplitMix64, in place."""
    counters *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        counters ^= counters >> np.uint64(shift)
        counters *= np.uint64(factor)
    counters ^= counters >> np.uint64(31)
    return counters
