"""Gives the tiny operators that a training step has for every layer one launch for all layers.

Each takes the GPU about a microsecond and the host over ten, which is enough for the host to limit a step.
"""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from convprof.api.compiler.graphs import CONVERT, aten, emit, value, varying_axes
from convprof.api.compiler.operator import LAYER, LAYER_WITH_STATISTICS
from convprof.backends.pytorch import InductorHooks

_CONVOLUTIONS = (LAYER, LAYER_WITH_STATISTICS, aten.convolution.default)


def batch_small_operators(graph: Graph, hooks: InductorHooks) -> None:
    """They read only the graph's inputs, so all can run where the first does."""
    users = [user for node in graph.find_nodes(op="placeholder") for user in node.users if not user.kwargs]
    if len(casts := [*filter(_is_filter_cast, users)]) > 1:
        with graph.inserting_before(min(casts)):
            _replace_each(casts, emit(hooks.copy_each, [*map(_emit_blank, casts)], [each.args[0] for each in casts]))
    if len(counters := [*filter(_is_counter, users)]) > 1:
        with graph.inserting_before(min(counters)):
            _replace_each(counters, emit(hooks.add_to_each, [each.args[0] for each in counters], 1))


def _is_filter_cast(node: Node) -> bool:
    """Autocast's, of a filter or a bias."""
    is_read = any(user.target in _CONVOLUTIONS and node in user.args[1:3] for user in node.users)
    return node.target is CONVERT and is_read and not any(varying_axes(node))


def _is_counter(node: Node) -> bool:
    """A batch norm counts its batches."""
    if node.target is not aten.add.Tensor or node.args[1] != 1:
        return False
    return all((value(each).dim(), value(each).dtype) == (0, torch.int64) for each in (node, *node.all_input_nodes))


def _emit_blank(cast: Node) -> Node:
    like = value(cast)
    return emit(aten.new_empty_strided.default, cast.args[0], like.shape, like.stride(), dtype=like.dtype)


def _replace_each(nodes: Sequence[Node], results: Node) -> None:
    picks = [emit(operator.getitem, results, index) for index in range(len(nodes))]
    for node, pick in zip(nodes, picks, strict=True):
        node.replace_all_uses_with(pick)
        node.graph.erase_node(node)
