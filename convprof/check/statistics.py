"""Judges a kernel's statistics, against the output that it stored."""

from collections.abc import Iterable
from math import prod, sqrt

import numpy as np

from convprof.backends.device import Array
from convprof.check.numbers import decode
from convprof.check.operands import Arena
from convprof.check.reference import Block
from convprof.problems.elements import ELEMENTS

_FEWEST_TERMS = 4096  # a shorter sum gets the bound of this one


def _sums_of_output(arena: Arena, blocks: Iterable[Block]) -> Array:
    """On the host and in fp64, as [copy, set, power, channel]."""
    problem, xp = arena.problem, arena.device.xp
    images, channels = arena.out.layout.shape[:2]
    sums = xp.zeros((arena.copies, images, 2, channels))
    with np.errstate(all="ignore"):
        for block in blocks:
            values = decode(xp, arena.out.elements[(slice(None), *block)], problem.out_dtype)
            values = values.reshape(*values.shape[:2], -1, channels)
            ones = xp.ones((1, values.shape[2]))  # on a GPU, a product is much quicker than `sum`
            sums[:, block[0], :1] += ones @ values
            sums[:, block[0], 1:] += ones @ (values * values)
        return arena.device.to_host(sums.sum(axis=1, keepdims=True) if problem.statistics == "batch" else sums)


def statistics_fault(arena: Arena, blocks: Iterable[Block]) -> str | None:
    """`blocks` cover the output."""
    problem, fp32, exact = arena.problem, ELEMENTS["fp32"], _sums_of_output(arena, blocks)
    bits = arena.device.to_host(arena.outputs["statistics"].elements)[:, :, 0, 0].swapaxes(-1, -2)
    terms = prod(arena.out.layout.shape) // prod(problem.statistics_shape[::2])
    with np.errstate(all="ignore"):
        got, squares = decode(np, bits, "fp32"), exact[:, :, 1:]
        scale = np.concatenate([abs(exact[:, :, :1]) + np.sqrt(squares), squares], axis=2)
        bound = 4 * fp32.roundoff * sqrt(max(terms, _FEWEST_TERMS)) * scale + terms * 2.0**fp32.min_exponent
        may_overflow = ~(squares < min(ELEMENTS[problem.out_dtype].largest, sqrt(fp32.largest / 2)) ** 2)
        off = ~(abs(got - exact) <= bound) & ~(may_overflow & ~np.isfinite(got))
    if not off.any():
        return None
    copy, image, power, channel = place = tuple(np.argwhere(off)[0])
    what = f"the sum of {'the squares of ' * power}channel {channel}"
    where = f" in image {image}" * (problem.statistics == "image")
    return (
        f"its output is right, but {off[copy].sum():,} of its {off[copy].size:,} statistics are off: "
        f"{what}{where} is {got[place]:.7g}, and should be {exact[place]:.7g}"
    )
