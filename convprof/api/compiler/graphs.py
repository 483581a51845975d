"""Reads and extends a graph of ATen operators, in which each node knows the shape and the type of its result."""

from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int

aten, prims = torch.ops.aten, torch.ops.prims
CONVERT = prims.convert_element_type.default


def value(node: Node) -> Any:
    """A fake tensor like the node's result, or None."""
    return node.meta.get("val")


def emit(target: Any, *arguments: Any, **named: Any) -> Node:
    """Adds a call at the graph's insertion point. The first argument is a node, or a list of nodes."""
    first = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
    node = first.graph.call_function(target, arguments, named)
    node.meta["val"] = target(*map_arg(arguments, value), **named)
    return node


def converted(node: Node, dtype: Any) -> Node:
    return node if value(node).dtype == dtype else emit(CONVERT, node, dtype)


def math_type(dtype: Any) -> Any:
    """The type in which Inductor and an epilogue compute on elements of this type."""
    return torch.promote_types(dtype, torch.float32)


def varying_axes(node: Node) -> list[bool]:
    """For each axis, whether its size may differ from call to call."""
    return [not is_concrete_int(size) for size in value(node).shape]
