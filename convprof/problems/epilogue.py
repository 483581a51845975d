"""What happens to a sum before it is stored, as one expression tree."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from convprof.problems.expression import Node, parse

ACTIVATIONS = ("relu", "relu6", "gelu", "silu", "sigmoid", "tanh")


@dataclass(frozen=True)
class Epilogue:
    """Either activation(alpha·acc + beta·residual + bias), or `expr`."""

    alpha: float = 1.0
    beta: float = 0.0
    bias: bool = False
    activation: str | None = None
    expr: str | None = None  # in the canonical form that `str(Node)` gives

    @cached_property
    def tree(self) -> Node:
        if self.expr:
            return parse(self.expr)
        tree = _scaled(self.alpha, "acc")
        if self.beta:
            tree = Node("+", (tree, _scaled(self.beta, "residual")))
        if self.bias:
            tree = Node("+", (tree, Node("bias")))
        return Node(self.activation, (tree,)) if self.activation else tree

    def uses(self, name: str) -> bool:
        return any(node.op == name for node in self.tree.walk())

    def stated(self) -> dict[str, Any]:
        plain = Epilogue()
        names = ("alpha", "beta", "bias", "activation", "expr")
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(plain, name)}


def _scaled(factor: float, name: str) -> Node:
    return Node(name) if factor == 1 else Node("*", (Node("number", value=factor), Node(name)))
