"""The CPU kernel: im2col on BLAS, a tile of output pixels at a time, in bounded memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from convprof.kernel import (
    ELEMENTS,
    Bound,
    Built,
    Config,
    Operands,
    Problem,
    Target,
    Tensor,
    as_array,
    evaluate,
    numpy_dtype,
)

DEVICE = "cpu"
FEATURES = ("epilogue", "view", "filter_scale", "scalars", "dynamic", "statistics")
DETERMINISTIC = True

Array = Any
_TILE_ELEMENTS = 1 << 20


def configs(problem: Problem, target: Target) -> Sequence[Config]:
    return [{}]


def build(problem: Problem, config: Config, target: Target) -> Built:
    filter_bytes = prod(problem.shape("w")) * ELEMENTS[problem.dtype].bytes
    return Built(problem, prepared_bytes=filter_bytes if problem.filter_scale else 0)


def bind(built: Built, operands: Operands) -> Bound:
    problem: Problem = built.state
    filters = replace(operands.b, pointer=operands.prepared) if operands.scales else operands.b
    terms = {name: _channels_last(tensor) for name in ("bias", "residual") if (tensor := getattr(operands, name))}

    def prepare(stream: int) -> None:
        assert operands.scales
        scales = as_array(operands.scales).reshape(-1, *[1] * (problem.rank + 1))
        product = _channels_last(operands.b).astype(numpy_dtype(problem.math_dtype)) * scales
        _channels_last(filters)[...] = _rounded(product, problem.dtype)

    def launch(stream: int) -> None:
        a, b = _channels_last(operands.a, operands.a_offset), _channels_last(filters, operands.b_offset)
        out = _channels_last(operands.out, operands.out_offset)
        if problem.op == "wgrad":
            _wgrad(problem, a, b, out)
        else:
            _gather_and_multiply(problem, a, b, out, terms, operands.scalars)
        if operands.statistics:
            _sum_outputs(problem, out, as_array(operands.statistics))

    return Bound(launch, prepare if operands.scales else None)


def _channels_last(tensor: Tensor, offset: Tensor | None = None) -> Array:
    if offset:
        tensor = replace(tensor, pointer=tensor.pointer + int(as_array(offset)[0]))
    array = as_array(tensor).view(numpy_dtype(tensor.dtype))
    return np.moveaxis(array, 1, -1) if array.ndim > 1 else array


def _accumulator_type(problem: Problem) -> type:
    """BLAS has no integers, and fp64 holds every int32 accumulator exactly."""
    return np.float32 if ELEMENTS[problem.dtype].accumulator == "fp32" else np.float64


def _gather_and_multiply(
    problem: Problem, source: Array, w: Array, out: Array, terms: dict[str, Array], scalars: Mapping[str, float]
) -> None:
    """fprop gathers from x; dgrad gathers from dy, with the filter's two channel axes swapped."""
    filters = w.astype(_accumulator_type(problem)).reshape(problem.groups, -1, problem.taps, w.shape[-1])
    filters = filters.transpose((0, 2, 3, 1) if problem.op == "fprop" else (0, 2, 1, 3))
    filters = filters.reshape(problem.groups, -1, filters.shape[-1])
    for pixels in _tiles(problem, out):
        acc = (_im2col(problem, source, pixels) @ filters).transpose(1, 0, 2).reshape(len(pixels[0]), -1)
        if problem.epilogue:
            values = {"acc": acc} | {name: term[pixels] if term.ndim > 1 else term for name, term in terms.items()}
            math = numpy_dtype(problem.math_dtype)
            with np.errstate(all="ignore"):
                acc = evaluate(
                    np, problem.epilogue.tree, {name: each.astype(math) for name, each in values.items()}, scalars
                )
        out[pixels] = _rounded(acc, problem.out_dtype)


def _wgrad(problem: Problem, x: Array, dy: Array, dw: Array) -> None:
    acc = np.zeros((problem.groups, problem.k // problem.groups, prod(dw.shape[1:])), _accumulator_type(problem))
    for pixels in _tiles(problem, dy):
        gradients = dy[pixels].astype(acc.dtype).reshape(len(pixels[0]), problem.groups, -1)
        acc += gradients.transpose(1, 2, 0) @ _im2col(problem, x, pixels)
    dw[...] = _rounded(acc.reshape(dw.shape), problem.out_dtype)


def _sum_outputs(problem: Problem, out: Array, statistics: Array) -> None:
    sums = np.zeros(statistics.shape)
    with np.errstate(all="ignore"):
        for pixels in _tiles(problem, out):
            values = out[pixels].astype(sums.dtype)
            np.add.at(sums, pixels[0] % len(sums), np.stack([values, values * values], axis=1))
        statistics[...] = sums


def _tiles(problem: Problem, tensor: Array) -> Iterator[tuple[Array, ...]]:
    """The indices (n, *position) of successive runs of pixels."""
    total = prod(tensor.shape[:-1])
    step = max(1, _TILE_ELEMENTS // (problem.taps * max(problem.c, problem.k)))
    for start in range(0, total, step):
        yield np.unravel_index(np.arange(start, min(total, start + step)), tensor.shape[:-1])


def _im2col(problem: Problem, source: Array, pixels: tuple[Array, ...]) -> Array:
    """The inputs that each pixel reads from `source`, as [groups, pixels, taps × channels of a group]."""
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
    patches = source[tuple(indices)].astype(_accumulator_type(problem), copy=False)
    patches[~inside] = 0
    patches = patches.reshape(len(inside), problem.taps, problem.groups, -1).transpose(2, 0, 1, 3)
    return patches.reshape(problem.groups, len(inside), -1)


def _rounded(values: Array, dtype: str) -> Array:
    element = ELEMENTS[dtype]
    if element.is_integer:
        values = np.rint(values, dtype="float64")
    if element.is_integer or element.bytes == 1:
        values = values.clip(element.lowest, element.largest)
    with np.errstate(all="ignore"):
        return values.astype(numpy_dtype(dtype))
