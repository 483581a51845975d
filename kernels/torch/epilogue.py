"""An epilogue as the separate PyTorch operations that a user would write."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from convprof.kernel import Node, evaluate

BIASED = Node("+", (Node("acc"), Node("bias")))

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    **{
        name: getattr(torch, name) for name in ("neg", "abs", "exp", "log", "sqrt", "round", "floor", "tanh", "sigmoid")
    },
    **{name: getattr(functional, name) for name in ("relu", "relu6", "gelu", "silu")},
    "min": torch.minimum,
    "max": torch.maximum,
    "clamp": torch.clamp,
    "where": torch.where,
}


class Epilogue:
    """A list of steps, each of which computes one value from earlier ones. A repeated part is computed once.

    The first values are the convolution's result, the bias and the residual. That result stands for the node `given`.
    """

    def __init__(self, tree: Node, given: Node, dtype: torch.dtype) -> None:
        self._dtype, self._largest = dtype, torch.finfo(dtype).max
        self._steps: list[tuple[Callable[..., Any], list[int]]] = []
        self._places = {given: 0, Node("bias"): 1, Node("residual"): 2}
        self._result = self._tensor(tree)

    def apply(self, *given: Any) -> Any:
        values = list(given)
        for function, places in self._steps:
            values.append(function(*[values[place] for place in places]))
        return values[self._result]

    def _step(self, function: Callable[..., Any], *places: int) -> int:
        self._steps.append((function, list(places)))
        return len(self._steps) + 2

    def _tensor(self, node: Node) -> int:
        """Where a node's value is, as a tensor of the output's type."""
        if node not in self._places:
            dtype = self._dtype
            if (number := _constant(node)) is not None:
                number = self._within_range(number)
                self._places[node] = self._step(lambda like: like.new_full((), number), 0)
            elif node.op in _COMPARISONS:
                self._places[node] = self._step(lambda truth: truth.to(dtype), self._operation(node))
            else:
                self._places[node] = self._operation(node)
        return self._places[node]

    def _operation(self, node: Node) -> int:
        """Numbers stay Python numbers wherever PyTorch takes those, because a tensor of one costs a launch."""
        function, numbers = _FUNCTIONS[node.op], [_constant(arg) for arg in node.args]
        tensors = [arg for arg, number in zip(node.args, numbers, strict=True) if number is None]
        if node.op == "where":
            condition, *branches = node.args
            if condition.op in _COMPARISONS and numbers[0] is None:
                truth = self._operation(condition)
            else:
                truth = self._step(torch.Tensor.bool, self._tensor(condition))
            return self._step(function, truth, *map(self._tensor, branches))
        if len(tensors) == 1 < len(numbers):
            if node.op in ("min", "max") or (node.op == "clamp" and numbers[0] is None):
                limits = [self._within_range(number) for number in numbers if number is not None]
                clamp = {"min": torch.clamp_max, "max": torch.clamp_min}.get(node.op, function)
                return self._step(lambda x: clamp(x, *limits), self._tensor(*tensors))
            if len(numbers) == 2 and numbers[0] is None:
                return self._step(lambda x: function(x, numbers[1]), self._tensor(*tensors))
            if len(numbers) == 2 and node.op != "/":  # PyTorch would multiply by a reciprocal, and so round twice
                return self._step(lambda x: function(numbers[0], x), self._tensor(*tensors))
        return self._step(function, *map(self._tensor, node.args))

    def _within_range(self, number: float) -> float:
        """PyTorch refuses a limit or a filling that its type cannot hold."""
        return min(max(number, -self._largest), self._largest)


def _constant(node: Node) -> float | None:
    if any(not each.args and each.op != "number" for each in node.walk()):
        return None
    with np.errstate(all="ignore"):
        return float(evaluate(np, node, {"acc": np.zeros(())}))
