"""The inputs of the self-check program, and what some of its outputs have to be.

Each input element is one of two small whole numbers, picked by a hash of its place in memory. The program can then
make its inputs itself, and a few outputs can be worked out here without computing the rest.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from convprof.backends.device import Array
from convprof.check.bounds import WHOLE_NUMBER_BOUND, Ranged, through_epilogue
from convprof.check.inputs import mix
from convprof.check.numbers import encode
from convprof.check.operands import Layout, layouts_of
from convprof.check.reference import WHOLE, Block, Reference, shape_5d
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import Problem

VALUES = {"a": (1, -1), "b": (1, -1), "bias": (1, -2), "residual": (2, -1), "scales": (1, -2)}
SEEDS = {operand: (index + 1) << 48 for index, operand in enumerate(VALUES)}
_SAMPLES = {"fprop": 32, "dgrad": 32, "wgrad": 8}  # a sum of wgrad reads a whole channel of both inputs
_SLICE_ELEMENTS = 1 << 22


@dataclass(frozen=True, slots=True)
class Sample:
    element: int  # from the output's address
    low_bits: int
    high_bits: int


def values_of(operand: str, dtype: str) -> Array:
    return np.array(VALUES[operand], "float64").clip(ELEMENTS[dtype].lowest)


def other_shapes(problem: Problem) -> list[Problem]:
    """Two that differ wherever the problem is dynamic: a smaller one with odd sizes, and a larger one."""
    found = []
    scalings: list[Callable[[int], int]] = [lambda value: value // 2 | 1, lambda value: value + 8]
    for more, scaled in enumerate(scalings, 1):
        groups = scaled(problem.groups) if problem.is_depthwise else problem.groups
        per_group = {name: getattr(problem, name) // problem.groups for name in "ck"}
        channels = {name: groups * (each if problem.is_depthwise else scaled(each)) for name, each in per_group.items()}
        changes: dict[str, dict[str, Any]] = {
            "n": {"n": problem.n // 2 + more},
            "size": {"size": tuple(map(scaled, problem.size))},
            "channels": channels | {"groups": groups},
            "filter": {"filter": tuple(taps + more for taps in problem.filter)},
            "stride": {"stride": tuple(stride + more % 2 for stride in problem.stride)},
            "pad": {"pad": tuple((before + 1, after + more) for before, after in problem.pad)},
        }
        found.append(problem.varied(changes))
    return [each for each in dict.fromkeys(found) if each != problem]


def samples_of(plain: Problem) -> list[Sample]:
    """The first output, the last and some others. One that has no finite value in its type is left out."""
    layouts, rng = layouts_of(plain), random.Random(0)
    shape, out = shape_5d(layouts["out"].shape), ELEMENTS[plain.out_dtype]
    last = prod(shape) - 1
    samples = []
    for place in sorted({0, last, *(rng.randint(0, last) for _ in range(_SAMPLES[plain.op] - 2))}):
        at = tuple(map(int, np.unravel_index(place, shape)))
        with np.errstate(all="ignore"):
            result = _output(plain, layouts, at)
            ends = np.array([result.value - result.error, result.value + result.error]).reshape(2)
        if np.isfinite(ends).all() and (out.is_integer or abs(ends).max() < out.largest):
            element = sum(index * stride for index, stride in zip(at, _strides_5d(layouts["out"]), strict=True))
            samples.append(Sample(element, *map(int, encode(ends, plain.out_dtype))))
    return samples


def _one(index: int) -> range:
    return range(index, index + 1)


def _output(plain: Problem, layouts: dict[str, Layout], at: tuple[int, ...]) -> Ranged:
    total = _sum(plain, layouts, at)
    if not plain.epilogue:
        return Ranged(total, WHOLE_NUMBER_BOUND)
    variables = {"acc": Ranged(total, ELEMENTS[plain.math_dtype].roundoff * abs(total))}
    for operand, place in (("bias", (0, 0, 0, 0, at[4])), ("residual", at)):
        if plain.uses(operand):
            variables[operand] = Ranged(_input(layouts, operand, [*map(_one, place)]).ravel(), 0.0)
    return through_epilogue(np, plain, variables)


def _sum(plain: Problem, layouts: dict[str, Layout], at: tuple[int, ...]) -> Array:
    """The accumulator of one output, from a problem that has only the channels and filters that it needs."""
    outer, *_, channel = at
    group_c, group_k, images = plain.c // plain.groups, plain.k // plain.groups, range(plain.n)

    def group(index: int, size: int) -> range:
        return range(index * size, (index + 1) * size)

    # The outermost and the channel indices that are read of a, and of b.
    if plain.op == "fprop":
        a, b, c, k = (images, group(channel // group_k, group_c)), (_one(channel), range(group_c)), group_c, 1
    elif plain.op == "dgrad":
        filters = group(channel // group_c, group_k)
        a, b, c, k = (images, filters), (filters, _one(channel % group_c)), 1, group_k
    else:
        a, b, c, k = (images, _one(outer // group_k * group_c + channel)), (images, _one(outer)), 1, 1

    def read(operand: str, outers: range, channels: range, block: Block) -> Array:
        extents = shape_5d(layouts[operand].shape)[1:4]
        pixels = [range(extent)[part] for extent, part in zip(extents, block[1:], strict=True)]
        return _input(layouts, operand, [outers[block[0]], *pixels, channels])

    reference = Reference(np, replace(plain, c=c, k=k, groups=1, view=None), _SLICE_ELEMENTS)
    readers = partial(read, "a", *a), partial(read, "b", *b)
    if plain.op == "wgrad":
        return reference.compute(*readers, WHOLE)[(0, *at[1:4])]
    total = reference.compute(*readers, tuple(slice(index, index + 1) for index in at[:4])).ravel()
    if plain.filter_scale:
        total *= _input(layouts, "scales", [*[_one(0)] * 4, _one(channel)]).ravel()
    return total


def _input(layouts: dict[str, Layout], operand: str, indices: list[range]) -> Array:
    """The values at these indices of [n, d, h, w, c]. The self-check program makes the same ones."""
    steps = (
        np.array(each, "uint64") * np.uint64(stride)
        for each, stride in zip(indices, _strides_5d(layouts[operand]), strict=True)
    )
    places = sum(np.meshgrid(*steps, indexing="ij", sparse=True), np.uint64(SEEDS[operand]))
    return values_of(operand, layouts[operand].dtype).take((mix(places) >> np.uint64(63)).astype("intp"))


def _strides_5d(layout: Layout) -> tuple[int, ...]:
    return shape_5d(layout.strides)  # the stride of an absent axis is only ever multiplied by 0
