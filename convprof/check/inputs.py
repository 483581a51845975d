"""Input data: a counter hash picks from a palette, so every device sees the same values."""

import hashlib
import random
from enum import Enum
from functools import lru_cache
from math import ceil, floor, log2, sqrt
from typing import Any

import numpy as np

from convprof.backends.device import Array
from convprof.check.numbers import decode, encode
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import ROLES, Problem

_PALETTE_SIZE = 1 << 16
_PICKS_PER_HASH = 4
_OFFSETS = {"WIDE": 48, "UNIFORM": 1024}  # only the timed one is aligned beyond the promised 16 bytes
_USUAL_OFFSET = 2064
LARGEST_OFFSET_BYTES = 4096
_SIGMAS = 8  # how many standard deviations of a sum must fit its type
_WIDE_TERMS = 8  # in each sum. Many more would raise the noise of an fp32 Winograd or FFT kernel to 0.5
_MOST_WIDE_SHARE = 1 / 16
_BEYOND_TF32 = 2049
_IN_EVERY_TYPE = 7
_ALL_24_BITS = 0xAAAAAB  # no sum of two tf32, fp16 or bf16 values makes it, and sums with it stay under 2²⁴
_PLAIN_OUTLIER = 1023
_TRIES = 1000


class Pattern(Enum):
    SIGNS = "±1 inputs"
    WIDE = "larger whole numbers"
    OUTLIER_A = "±1 inputs with one large value in a"
    OUTLIER_B = "±1 inputs with one large value in b"
    UNIFORM = "uniform inputs"


OUTLIERS = {Pattern.OUTLIER_A: "a", Pattern.OUTLIER_B: "b"}


def source(pattern: Pattern, operand: str) -> Pattern:
    """The pattern whose data an operand holds. The other whole-number patterns change one operand of SIGNS."""
    return pattern if pattern is Pattern.UNIFORM or operand == OUTLIERS.get(pattern, "a") else Pattern.SIGNS


def shows_every_fp32_bit(problem: Problem) -> bool:
    return problem.dtype == "fp32" and ELEMENTS[problem.out_dtype].precision_bits >= 24


def outlier(problem: Problem) -> float:
    """A large whole number that the input type holds, also after a filter scale of 2."""
    if shows_every_fp32_bit(problem):
        return _ALL_24_BITS >> problem.filter_scale
    element = ELEMENTS[problem.dtype]
    limit = int(min(_PLAIN_OUTLIER, element.largest)) >> problem.filter_scale
    dropped = max(0, floor(log2(limit)) + 1 - element.precision_bits) if element.precision_bits else 0
    return limit >> dropped << dropped


def outlier_position(problem: Problem, operand: str, key: str) -> tuple[int, ...]:
    """An element of a or b, as [n, d, h, w, c], that takes part in a product. A stride or padding can skip many."""
    rng, role = random.Random(key), ROLES[problem.op]["ab".index(operand)]
    outer, channels, *_ = problem.shape(role)
    position = []
    for axis in range(problem.rank):
        for _ in range(_TRIES):
            at = {"y": rng.randrange(problem.out_size[axis]), "w": rng.randrange(problem.filter[axis])}
            at["x"] = at["y"] * problem.stride[axis] + at["w"] * problem.dilation[axis] - problem.pad[axis][0]
            if 0 <= at["x"] < problem.size[axis]:
                break
        else:
            at["x"] = 0  # nearly every window lies in the padding
        position.append(at[role])
    return (rng.randrange(outer), *[0] * (3 - problem.rank), *position, rng.randrange(channels))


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
    density = min(1.0, largest_sum / reach(problem, Pattern.SIGNS))  # of each operand; a product needs both
    pairs = max(1, int(density * _PALETTE_SIZE / 2))
    values = np.zeros(_PALETTE_SIZE)
    values[: 2 * pairs] = np.tile([1.0, -1.0], pairs)
    if pattern is Pattern.WIDE:
        values[: 2 * ceil(pairs * _wide_share(problem))] *= _wide_value(problem)
    return encode(values, problem.dtype)


def _wide_value(problem: Problem) -> int:
    return _BEYOND_TF32 if shows_every_fp32_bit(problem) else _IN_EVERY_TYPE


def _wide_share(problem: Problem) -> float:
    return min(_MOST_WIDE_SHARE, max(_WIDE_TERMS / problem.terms, 2 / _PALETTE_SIZE))


def reach(problem: Problem, pattern: Pattern) -> float:
    """How large a sum of whole numbers gets when neither operand is thinned."""
    mean_square = 1 + _wide_share(problem) * _wide_value(problem) ** 2 if pattern is Pattern.WIDE else 1
    largest = _SIGMAS * sqrt(problem.terms * mean_square) + (outlier(problem) if pattern in OUTLIERS else 0)
    return largest * (2 if problem.filter_scale else 1)


def _addends(problem: Problem, pattern: Pattern, dtype: str) -> Array:
    """A sum may start at the bias, which beside ±1 therefore has only the bits that every sum can hold."""
    accumulator = ELEMENTS[ELEMENTS[problem.dtype].accumulator]
    if pattern is Pattern.UNIFORM or accumulator.is_integer:
        return uniform_palette(dtype)
    step = min(1.0, 2.0 ** (ceil(log2(reach(problem, pattern))) - accumulator.precision_bits))
    return encode(np.rint(decode(np, uniform_palette(dtype), dtype) / step) * step, dtype)


def _scales(pattern: Pattern) -> Array:
    if pattern is not Pattern.UNIFORM:
        return np.resize([1.0, -1.0, 2.0, -2.0], _PALETTE_SIZE)
    return np.linspace(0.5, 1.5, _PALETTE_SIZE) * np.resize([1, -1], _PALETTE_SIZE)


def offset_bytes(pattern: Pattern, operand: str) -> int:
    """A view's device offset, which differs by pattern and operand, so that none can be taken for granted."""
    return _OFFSETS.get(pattern.name, _USUAL_OFFSET) + 256 * {"b": 1, "out": 2}.get(operand, 0)


@lru_cache
def uniform_palette(dtype: str) -> Array:
    """[-1, 1] with full significands; for integers, the range of int8 or uint8."""
    hashes = mix(np.arange(_PALETTE_SIZE // 2, dtype="uint64"))
    # One value from each of equal slices, and its negative: any bias would grow with the length of a sum.
    half = (np.arange(_PALETTE_SIZE // 2) + hashes / 2.0**64) / (_PALETTE_SIZE // 2)
    values = np.concatenate([half, -half])
    if ELEMENTS[dtype].is_integer:
        values = values * 127.6 + (127.5 if ELEMENTS[dtype].lowest == 0 else 0)
    return encode(values, dtype)


def scalars_of(problem: Problem) -> dict[str, float]:
    """The epilogue's scalars in a check. They rise from 0.6875 in alphabetical order, and fp32 holds them."""
    return {name: 0.6875 + 0.75 * index for index, name in enumerate(problem.scalars)}


def draw(xp: Any, choices: Array, count: int, key: str, slice_elements: int) -> Array:
    """`count` picks from the palette `choices`, which depend only on `key` and their position."""
    first = int.from_bytes(hashlib.sha256(key.encode()).digest()[:6])
    table, out = xp.asarray(choices), xp.empty(count, choices.dtype)
    for start in range(0, count, slice_elements):
        length = min(slice_elements, count - start)
        counters = xp.arange(-(-length // _PICKS_PER_HASH), dtype="uint64")
        counters += np.uint64(first + start // _PICKS_PER_HASH)
        out[start : start + length] = table.take(mix(counters).view("uint16")[:length])
    return out


def mix(counters: Array) -> Array:
    """SplitMix64, in place."""
    counters *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        counters ^= counters >> np.uint64(shift)
        counters *= np.uint64(factor)
    counters ^= counters >> np.uint64(31)
    return counters
