"""Element-wise expressions: parsed against a short list of operators and functions, and never evaluated as typed."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

VARIABLES = ("acc", "bias", "residual")
OPERATORS = ("+", "-", "*", "/")
# By their number of arguments.
FUNCTIONS = {"min": 2, "max": 2, "clamp": 3} | dict.fromkeys(
    ("abs", "exp", "log", "sqrt", "round", "floor", "relu", "relu6", "gelu", "silu", "sigmoid", "tanh"), 1
)


@dataclass(frozen=True, slots=True)
class Node:
    op: str  # "number", "neg", or one of VARIABLES, OPERATORS and FUNCTIONS
    args: tuple["Node", ...] = ()
    value: float = 0.0  # of a number

    def walk(self) -> Iterator["Node"]:
        yield self
        for arg in self.args:
            yield from arg.walk()


def parse(text: str) -> Node:
    def convert(node: ast.expr) -> Node:
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            return Node("number", value=float(node.value))
        if isinstance(node, ast.Name) and node.id in VARIABLES:
            return Node(node.id)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return Node("neg", (convert(node.operand),))
        if isinstance(node, ast.BinOp):
            op = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}[type(node.op)]
            return Node(op, (convert(node.left), convert(node.right)))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in FUNCTIONS:
            return Node(node.func.id, tuple(map(convert, node.args)))
        raise ValueError(text)

    return convert(ast.parse(text, mode="eval").body)
