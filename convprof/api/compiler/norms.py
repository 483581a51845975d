"""Finds the batch, group or instance norm after a layer, and gives it its mean and variance from the kernel's sums."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import torch
from torch.fx import Node

from convprof.api.compiler.graphs import CONVERT, aten, emit, value, varying_axes
from convprof.backends.pytorch import InductorHooks

# A variance from fp32 sums loses bits if the mean is much larger than the spread. These types have lost more by then.
_NARROW = (torch.float16, torch.bfloat16)
_KEEP_THE_ORDER = (CONVERT, aten.clone.default, aten.reshape.default, aten.view.default)  # of the elements


@dataclass(frozen=True)
class Norm:
    var_mean: Node
    statistics: str  # as a problem states them
    channels: int  # that share a mean
    count: int  # of the elements that do

    def replace_by(self, sums: Node, hooks: InductorHooks) -> None:
        """`sums` has the shape [image, power, channel]."""
        with self.var_mean.graph.inserting_before(self.var_mean):
            if self.channels > 1:
                grouped = emit(aten.reshape.default, sums, [len(value(sums)), 2, -1, self.channels])
                sums = emit(aten.sum.dim_IntList, grouped, [3])
            means = emit(aten.div.Tensor, sums, self.count)
            mean, square = (emit(aten.select.int, means, 1, power) for power in range(2))
            variance = emit(aten.clamp_min.default, emit(aten.sub.Tensor, square, emit(aten.mul.Tensor, mean, mean)), 0)
            for pick in self.var_mean.users:
                found = (variance, mean)[pick.args[1]]
                pick.replace_all_uses_with(shaped := emit(aten.reshape.default, found, [*value(pick).shape]))
                roots = [root for user in shaped.users for root in user.users if root.target is aten.rsqrt.default]
                for node in (shaped, *roots):
                    _store(node, hooks)


def _store(node: Node, hooks: InductorHooks) -> None:
    """Inductor would otherwise work a small tensor out again: for each element of the large one, and in a launch of
    its own for a running statistic.
    """
    with node.graph.inserting_after(node):
        stored = emit(hooks.stored_with_strides, node, value(node).contiguous().stride())
    node.replace_all_uses_with(stored, lambda user: user is not stored)


def norm_after(output: Node) -> Norm | None:
    if value(output).dtype not in _NARROW or any(varying_axes(output)):
        return None
    n, k, *size = value(output).shape
    for node in _reductions(output, value(output).dtype):
        source, axes = node.args
        shape = tuple(value(source).shape)
        axes = sorted({axis % len(shape) for axis in axes})
        count, kept = prod(shape[axis] for axis in axes), [axis for axis in range(len(shape)) if axis not in axes]
        if shape == (n, k, *size) and kept == [1]:
            return Norm(node, "batch", 1, count)
        is_contiguous = all(shape[axis] == 1 for axis in axes if axis < max(kept, default=0))
        if is_contiguous and count % prod(size) == 0 and k * prod(size) % count == 0:
            return Norm(node, "image" if n > 1 else "batch", count // prod(size), count)
    return None


def _reductions(node: Node, dtype: torch.dtype) -> Iterator[Node]:
    """The biased variances in fp32 of the node's elements, however they are shaped."""
    for user in node.users:
        if user.target in _KEEP_THE_ORDER and value(user).dtype in (dtype, torch.float32):
            yield from _reductions(user, dtype)
        elif user.target is aten.var_mean.correction and value(node).dtype is torch.float32:
            has_axes = len(user.args) == 2 and user.args[1] and user.kwargs.get("correction") == 0
            if has_axes and all(pick.target is operator.getitem for pick in user.users):
                yield user
