"""How a dynamic problem's shapes are divided by their alignment, which decides how wide a kernel's accesses can be."""

from dataclasses import replace
from math import gcd

from convprof.kernel import ELEMENTS, Problem, ShapeRange

from .gemm import VECTOR_BYTES, round_up


def ranges_of(problem: Problem) -> list[ShapeRange]:
    """Those that are wholly aligned, those as well aligned as the stated shape, and then all.

    The problem of each is the nearest to the stated one that is aligned no better than its range.
    """
    whole = VECTOR_BYTES // min(ELEMENTS[problem.dtype].bytes, ELEMENTS[problem.out_dtype].bytes)
    # Never both, so that a change of size alone cannot lead to code that prepares the filters in another way.
    has_channels = "channels" in problem.dynamic and problem.channels_last
    has_width = (
        "size" in problem.dynamic and not has_channels and (not problem.channels_last or problem.c == problem.k == 1)
    )
    counts = (
        (problem.groups,) * 2 if problem.is_depthwise else (problem.c // problem.groups, problem.k // problem.groups)
    )
    stated, most = (*counts, problem.size[-1]), [whole if has else 1 for has in (has_channels, has_channels, has_width)]
    found = []
    for multiples in dict.fromkeys([tuple(most), tuple(map(gcd, most, stated)), (1, 1, 1)]):
        c, k, width = map(_aligned_to, stated, multiples, most)
        nearest = replace(
            problem, size=(*problem.size[:-1], width), c=problem.c // counts[0] * c, k=problem.k // counts[1] * k
        )
        found.append(ShapeRange(replace(nearest, groups=c) if problem.is_depthwise else nearest, *multiples))
    return [each for each in found if not each.is_empty]


def _aligned_to(value: int, multiple: int, most: int) -> int:
    value = round_up(value, multiple)
    return value + multiple * (gcd(value, most) > multiple)
