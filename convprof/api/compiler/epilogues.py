"""Finds the pointwise operators after a convolution that its kernel can do, and states them as an epilogue.

Leading operators with one value for each channel, such as a batch norm at inference, fold into the filter and the bias.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from convprof.api.compiler.graphs import CONVERT, aten, converted, emit, math_type, value
from convprof.problems.epilogue import COMPARISONS, parse
from convprof.problems.epilogue import Node as Tree
from convprof.problems.mistakes import Mistake

_ACC, _RESIDUAL = Tree("acc"), Tree("residual")
_MOST_TERMS = 100  # an expression repeats a value wherever it is used, so its size can double at each operator
_SPELLINGS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    **dict(zip(("lt", "le", "gt", "ge", "eq", "ne"), COMPARISONS, strict=True)),
    "clamp_min": "max",
    "maximum": "max",
    "clamp_max": "min",
    "minimum": "min",
    **{name: name for name in ("neg", "abs", "exp", "erf", "relu", "sigmoid", "tanh", "where")},
}
_OPERATORS = {getattr(aten, name): spelling for name, spelling in _SPELLINGS.items()}
_SHIFTS, _SCALES = (aten.add.Tensor, aten.sub.Tensor), (aten.mul.Tensor, aten.div.Tensor)


def _tree(op: str, *operands: Tree | float) -> Tree:
    return Tree(op, tuple(each if isinstance(each, Tree) else Tree("number", value=each) for each in operands))


# The activations that Inductor has taken apart. Kernels have quicker forms of them, and epilogues have no erf.
_ACTIVATIONS: list[tuple[str, Callable[[Tree], Tree]]] = [
    ("silu", lambda x: _tree("*", x, _tree("sigmoid", x))),
    ("silu", lambda x: _tree("/", x, _tree("+", _tree("exp", _tree("neg", x)), 1))),
    ("gelu", lambda x: _tree("*", _tree("*", x, 0.5), _tree("+", _tree("erf", _tree("*", x, 0.5**0.5)), 1))),
    ("relu6", lambda x: _tree("min", _tree("max", x, 0), 6)),
]


@dataclass(frozen=True)
class Epilogue:
    nodes: tuple[Node, ...]  # from the convolution's result to the last operator that the epilogue replaces
    per_channel: tuple[tuple[Any, Node], ...] = ()  # each leading operator, and its operand
    tree: Tree = _ACC  # of the operators after those
    residual: Node | None = None

    @property
    def scales(self) -> bool:
        return any(target in _SCALES for target, _ in self.per_channel)

    def expr(self, has_bias: bool) -> str:
        shifts = any(target in _SHIFTS for target, _ in self.per_channel)
        return str(parse(str(self.tree).replace("acc", "(acc + bias)" if has_bias or shifts else "acc")))

    def emit_scale_and_bias(self, bias: Node | None) -> tuple[Node | None, Node | None]:
        """The vectors with which the leading operators are scale * acc + bias."""
        dtype, scale = value(self.nodes[0]).dtype, None
        for target, operand in self.per_channel:
            vector = converted(emit(aten.reshape.default, operand, [-1]), math_type(dtype))
            if target in (aten.sub.Tensor, aten.div.Tensor):
                vector = emit(aten.neg.default if target is aten.sub.Tensor else aten.reciprocal.default, vector)
            if target in _SHIFTS:
                bias = emit(aten.add.Tensor, bias, vector) if bias else vector
            else:
                scale = emit(aten.mul.Tensor, scale, vector) if scale else vector
                bias = bias and emit(aten.mul.Tensor, bias, vector)
        return scale, bias and converted(bias, dtype)


def longest_epilogue(result: Node, taken: Collection[Node], may_scale: bool) -> Epilogue:
    """Follows the users of a convolution's result for as long as nothing else needs the values in between."""
    best = grown = Epilogue((result,))
    reader, waiting = _Reader(result), set(result.users)
    while waiting:
        waiting.remove(node := min(waiting))
        if node in taken or not reader.is_pointwise(node):
            break
        last = grown.nodes[-1]
        operand = _per_channel_operand(node, last) if grown.tree == _ACC and not waiting else None
        if operand:
            reader.trees[node] = _ACC
            grown = replace(grown, per_channel=(*grown.per_channel, (node.target, operand)))
        tree = reader.tree_of(node)
        if not tree or (grown.scales and not may_scale) or sum(1 for _ in tree.walk()) > _MOST_TERMS:
            break
        grown = replace(grown, nodes=(*grown.nodes, node), tree=tree, residual=reader.residual)
        if not waiting and value(node).dtype == value(result).dtype:
            with suppress(Mistake):  # such as a lone erf, or an infinite number
                grown.expr(has_bias=True)
                best = grown
        waiting |= set(node.users)
    return best


def widening(result: Node) -> Epilogue | None:
    """The conversion to fp32 that is a result's only use, as for a filter's gradient under autocast."""
    user, *others = result.users or [result]
    is_widened = user.target is CONVERT and value(user).dtype == torch.float32 == math_type(value(result).dtype)
    return Epilogue((result, user)) if is_widened and not others else None


def _per_channel_operand(node: Node, last: Node) -> Node | None:
    if node.target not in _SHIFTS + _SCALES:
        return None
    first, second = node.args
    other = second if first is last else first if node.target in (aten.add.Tensor, aten.mul.Tensor) else None
    if not isinstance(other, Node) or other is last or not isinstance(value(other), torch.Tensor):
        return None
    _, channels, *size = value(node).shape
    shape = (1,) * (len(size) + 2 - value(other).dim()) + tuple(value(other).shape)
    return other if shape == (1, channels, *[1] * len(size)) and value(other).device == value(node).device else None


class _Reader:
    """Turns operators into expressions of one convolution's result and at most one other tensor."""

    def __init__(self, result: Node) -> None:
        self._like = value(result)
        self.trees = {result: _ACC}
        self.residual: Node | None = None

    def _is_as_large(self, node: Node) -> bool:
        found = value(node)
        return isinstance(found, torch.Tensor) and (found.shape, found.device) == (self._like.shape, self._like.device)

    def is_pointwise(self, node: Node) -> bool:
        """Conversions to and from 16 bits round nothing, as in Inductor's own fused kernels."""
        op = _operator(node)
        if not (op or node.target is CONVERT) or node.kwargs or not self._is_as_large(node):
            return False
        dtype = self._like.dtype
        return op in COMPARISONS or value(node).dtype in (dtype, math_type(dtype))

    def tree_of(self, node: Node) -> Tree | None:
        if node not in self.trees:
            operands = [self._operand(each) for each in (node.args[:1] if node.target is CONVERT else node.args)]
            if len(known := [each for each in operands if each]) < len(operands):
                return None
            op = _operator(node)
            self.trees[node] = _with_activation(_tree(op, *known)) if op else known[0]
        return self.trees[node]

    def _operand(self, argument: Any) -> Tree | None:
        if not isinstance(argument, Node):
            return Tree("number", value=float(argument)) if isinstance(argument, int | float) else None
        if argument in self.trees:
            return self.trees[argument]
        if argument.target is aten.full.default and value(argument).is_floating_point():
            return self._operand(argument.args[1])
        if not self._is_as_large(argument):
            return None
        if value(argument).dtype != self._like.dtype:  # such as the mask of a ReLU's gradient
            return self.tree_of(argument) if self.is_pointwise(argument) else None
        self.residual = self.residual or argument
        return _RESIDUAL if argument is self.residual else None


def _operator(node: Node) -> str | None:
    return _OPERATORS.get(getattr(node.target, "overloadpacket", None))


def _with_activation(tree: Tree) -> Tree:
    return next((_tree(name, x) for x in tree.walk() for name, parts in _ACTIVATIONS if parts(x) == tree), tree)
