"""The CPU kernel: im2col on BLAS, a tile of output pixels at a time, in bounded memory."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from convprof.kernel import ELEMENTS, Bound, Built, Config, Operands, Problem, Target, Tensor, as_array, numpy_dtype

DEVICE = "cpu"

Array = Any
_TILE_ELEMENTS = 1 << 20


def configs(problem: Problem, target: Target) -> Sequence[Config]:
    return [{}]


def build(problem: Problem, config: Config, target: Target) -> Built:
    return Built(problem)


def bind(built: Built, operands: Operands) -> Bound:
    problem = built.state
    a, b, out = (_channels_last(tensor) for tensor in (operands.a, operands.b, operands.out))
    convolve = _wgrad if problem.op == "wgrad" else _gather_and_multiply
    return Bound(lambda stream: convolve(problem, a, b, out))


def _channels_last(tensor: Tensor) -> Array:
    return np.moveaxis(as_array(tensor).view(numpy_dtype(tensor.dtype)), 1, -1)


def _sum_type(problem: Problem) -> type:
    """BLAS has no integers, and fp64 holds every int32 sum exactly."""
    return np.float32 if ELEMENTS[problem.dtype].accumulator == "fp32" else np.float64


def _gather_and_multiply(problem: Problem, source: Array, w: Array, out: Array) -> None:
    """fprop gathers from x; dgrad gathers from dy, with the filter's two channel axes swapped."""
    filters = w.astype(_sum_type(problem)).reshape(problem.groups, -1, problem.taps, w.shape[-1])
    filters = filters.transpose((0, 2, 3, 1) if problem.op == "fprop" else (0, 2, 1, 3))
    filters = filters.reshape(problem.groups, -1, filters.shape[-1])
    for pixels in _tiles(problem, out):
        sums = _patches(problem, source, pixels) @ filters
        out[pixels] = _rounded(sums.transpose(1, 0, 2).reshape(len(pixels[0]), -1), problem.out_dtype)


def _wgrad(problem: Problem, x: Array, dy: Array, dw: Array) -> None:
    sums = np.zeros((problem.groups, problem.k // problem.groups, prod(dw.shape[1:])), _sum_type(problem))
    for pixels in _tiles(problem, dy):
        gradients = dy[pixels].astype(sums.dtype).reshape(len(pixels[0]), problem.groups, -1)
        sums += gradients.transpose(1, 2, 0) @ _patches(problem, x, pixels)
    dw[...] = _rounded(sums.reshape(dw.shape), problem.out_dtype)


def _tiles(problem: Problem, tensor: Array) -> Iterator[tuple[Array, ...]]:
    """The indices (n, *position) of successive runs of pixels."""
    total = prod(tensor.shape[:-1])
    step = max(1, _TILE_ELEMENTS // (problem.taps * max(problem.c, problem.k)))
    for start in range(0, total, step):
        yield np.unravel_index(np.arange(start, min(total, start + step)), tensor.shape[:-1])


def _patches(problem: Problem, source: Array, pixels: tuple[Array, ...]) -> Array:
    """What each pixel needs from `source`, as [groups, pixels, taps × channels of a group]."""
    taps = np.indices(problem.filter).reshape(problem.rank, 1, -1)
    indices, inside = [pixels[0][:, None]], np.ones((len(pixels[0]), problem.taps), bool)
    for axis, position in enumerate(pixels[1:]):
        shift = taps[axis] * problem.dilation[axis] - problem.pad[axis][0]
        if problem.op == "dgrad":
            index, remainder = np.divmod(position[:, None] - shift, problem.stride[axis])
            inside &= remainder == 0
        else:
            index = position[:, None] * problem.stride[axis] + shift
        inside &= (index >= 0) & (index < source.shape[1 + axis])
        indices.append(index.clip(0, source.shape[1 + axis] - 1))
    patches = source[tuple(indices)].astype(_sum_type(problem), copy=False)
    patches[~inside] = 0
    patches = patches.reshape(len(inside), problem.taps, problem.groups, -1).transpose(2, 0, 1, 3)
    return patches.reshape(problem.groups, len(inside), -1)


def _rounded(values: Array, dtype: str) -> Array:
    element = ELEMENTS[dtype]
    if element.is_integer:
        values = np.rint(values)
    if element.is_integer or element.bytes == 1:
        values = values.clip(-element.largest - element.is_integer, element.largest)
    with np.errstate(over="ignore"):
        return values.astype(numpy_dtype(dtype))
