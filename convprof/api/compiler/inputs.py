"""Finds padding and nearest upsampling before a convolution, which it can do without storing the larger tensor."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Node, map_arg

from convprof.api.compiler.graphs import CONVERT, aten, emit, math_type, prims, value
from convprof.api.geometry import Geometry
from convprof.backends.pytorch import InductorHooks
from convprof.problems.problem import Axes

_INDEX_ARITHMETIC = (aten.add.Tensor, aten.mul.Tensor, aten.unsqueeze.default, CONVERT)


@dataclass(frozen=True)
class Input:
    """A tensor, and a convolution of it that gives the same result as the graph's."""

    node: Node
    geometry: Geometry
    filter_shape: Axes
    upsampling: Axes = ()  # by axis. The convolution is then a transposed one, with a larger filter

    def emit_filter(self, w: Node) -> Node:
        """Each tap becomes the sum of the taps that met the same element of the smaller tensor.

        A sum of padded filters would do too, but Inductor's code for that is wrong on a CPU with channels last.
        """
        for axis, factor in enumerate(self.upsampling, 2):
            firsts = reversed(range(1 - factor, value(w).shape[axis]))
            windows = [emit(aten.slice.Tensor, w, axis, max(first, 0), first + factor) for first in firsts]
            w = emit(aten.cat.default, [emit(aten.sum.dim_IntList, each, [axis], True) for each in windows], axis)
        return emit(aten.permute.default, w, [1, 0, *range(2, value(w).dim())])


def smallest_input(given: Input, hooks: InductorHooks) -> Input:
    return given if given.geometry.transposed else _before_upsampling(_before_padding(given), hooks)


def _before_padding(given: Input) -> Input:
    node, geometry = given.node, given.geometry
    if node.target is not aten.constant_pad_nd.default or len(node.users) > 1 or node.kwargs:
        return given
    source, amounts, *fill = node.args
    spare = 2 * len(geometry.pad) - len(amounts)
    if any(fill) or spare < 0 or not all(isinstance(each, int) and each >= 0 for each in amounts):
        return given
    amounts = [*amounts, *[0] * spare]  # from the last axis to the first
    pairs = zip(geometry.pad, amounts[-2::-2], amounts[::-2], strict=True)
    pad = tuple((before + more_before, after + more_after) for (before, after), more_before, more_after in pairs)
    return replace(given, node=source, geometry=replace(geometry, pad=pad))


def _before_upsampling(given: Input, hooks: InductorHooks) -> Input:
    """Inductor writes an upsampling as indexing, in fp32 for a 16-bit tensor."""
    geometry, (k, c, *taps), dtype = given.geometry, given.filter_shape, value(given.node).dtype
    pad = tuple((size - 1 - before, size - 1 - after) for size, (before, after) in zip(taps, geometry.pad, strict=True))
    node = _unconverted(given.node)
    node = node.args[0] if node.target is aten.clone.default else node  # which makes it channels last
    is_plain = {*geometry.stride, *geometry.dilation, geometry.groups} == {1} and min(map(min, pad)) >= 0
    if not is_plain or node.target is not hooks.unchecked_index:
        return given
    indexed, indices = node.args
    source = indexed if value(indexed).dtype == dtype else _unconverted(indexed)
    if value(source).dtype != dtype or value(node).dtype not in (dtype, math_type(dtype)):
        return given
    sizes, grown = value(source).shape[2:], value(node).shape[2:]
    if list(indices[:2]) != [None, None] or not len(indices) - 2 == len(sizes) == len(grown):
        return given
    if not all(isinstance(size, int) for size in sizes):
        return given
    factors = tuple(large // small for large, small in zip(grown, sizes, strict=True))
    with hooks.real_tensors():
        for axis, (index, size, factor) in enumerate(zip(indices[2:], sizes, factors, strict=True)):
            repeated = torch.arange(size, device="cpu").repeat_interleave(factor)
            found = _computed(index)
            if found is None or not torch.equal(found, repeated.view(-1, *[1] * (len(sizes) - 1 - axis))):
                return given
    shape = (c, k, *(size + factor - 1 for size, factor in zip(taps, factors, strict=True)))
    return Input(source, replace(geometry, stride=factors, pad=pad, transposed=True), shape, factors)


def _unconverted(node: Node) -> Any:
    return node.args[0] if node.target is CONVERT else node


def _computed(index: Any) -> Any:
    """The value of an index, if it depends on no input of the graph."""
    if isinstance(index, Node) and index.op == "get_attr":  # freezing has computed it
        return attrgetter(index.target)(index.graph.owning_module).cpu()
    if not isinstance(index, Node) or index.target not in (prims.iota.default, *_INDEX_ARITHMETIC):
        return None
    operands = {each: _computed(each) for each in index.all_input_nodes}
    if any(each is None for each in operands.values()):
        return None
    on_cpu = {"device": torch.device("cpu")} if index.target is prims.iota.default else {}
    return index.target(*map_arg(index.args, operands.get), **{**index.kwargs, **on_cpu})
