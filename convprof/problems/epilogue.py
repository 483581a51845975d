"""The epilogue, which turns an accumulator into an output, as an expression tree. Its text is never executed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from convprof.problems.elements import ELEMENTS
from convprof.problems.mistakes import MAX_EXPR_LENGTH, MAX_NESTING, Mistake, closest, shortened

VARIABLES = ("acc", "bias", "residual")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")  # each gives 1 or 0
OPERATORS = ("+", "-", "*", "/", *COMPARISONS)
ACTIVATIONS = ("relu", "relu6", "gelu", "silu", "sigmoid", "tanh")
_UNARY = ("abs", "exp", "log", "sqrt", "round", "floor", *ACTIVATIONS)
_EXAMPLE_ARGUMENTS = {"min": "acc, 0", "max": "acc, 0", "clamp": "acc, -128, 127", "where": "acc > 0, acc, 0"}
_EXAMPLE_ARGUMENTS |= dict.fromkeys(_UNARY, "acc")
# Each function has its number of arguments.
FUNCTIONS = {name: arguments.count(",") + 1 for name, arguments in _EXAMPLE_ARGUMENTS.items()}
USER = "user."  # starts the name of a user's own function
SCALAR = "scalar."  # starts the name of a number that each call sets
MOST_SCALARS = 8

_BINDING = dict.fromkeys(COMPARISONS, 1) | {"+": 2, "-": 2, "*": 3, "/": 3}
_TIGHTEST = 4
_SMALLEST_FP32 = 2.0**-149
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?")
# A number takes the letters that follow it, so that 0.5f and 0x10 are refused whole.
_TOKEN = re.compile(r"\.?[0-9](?:e[+-]|[\w.])*|\w[\w.]*|\*\*|//|<<|>>|[<>=!]=|\S")
_USERS_NAME = re.compile(r"user\.[a-z_][a-z0-9_]*")
_SCALARS_NAME = re.compile(r"scalar\.[a-z_][a-z0-9_]{0,31}")
_TOO_DEEP = f"has operations or brackets nested over {MAX_NESTING} deep, the limit"
_HINTS = {
    token: hint
    for tokens, hint in {
        "** ^ pow": "there are no powers; write acc * acc, sqrt(acc) or exp(2.5 * log(acc))",
        "//": "write floor(a / b)",
        "%": "write a - b * floor(a / b)",
        "<< >>": "there are no shifts; multiply or divide, as in floor(acc / 256)",
        "? if else": "write where(condition, a, b)",
        "and &": "a comparison gives 1 or 0, so multiply them, as in (acc > 0) * (acc < 6)",
        "or |": "a comparison gives 1 or 0, so take the larger, as in max(acc < 0, acc > 6)",
        "not ! ~": "write the opposite comparison",
        "=": "there are no assignments or keyword arguments; compare with ==, <= or >=",
        "[ ]": "there is no indexing; bias and residual already mean this output's own",
        "true false none": "write a number",
        "inf infinity nan": "numbers must be finite",
        "alpha beta scale": "write the number itself, or scalar.NAME for one that each call sets",
        "pi e": "write the number itself",
        "x y out sum conv": "the convolution's sum is called acc",
        "clip": "did you mean clamp?",
        "swish": "did you mean silu?",
        "rint": "did you mean round?",
        "ceil": "write -floor(-a)",
        "leaky_relu": "write max(acc, 0.01 * acc)",
    }.items()
    for token in tokens.split()
}


@dataclass(frozen=True, slots=True)
class Node:
    op: str  # "number", "neg", one of VARIABLES, OPERATORS and FUNCTIONS, "scalar.NAME" or "user.NAME"
    args: tuple["Node", ...] = ()
    value: float = 0.0  # of a number, which may be negative

    @property
    def is_users(self) -> bool:
        return self.op.startswith(USER)

    @property
    def is_scalar(self) -> bool:
        return self.op.startswith(SCALAR)

    @property
    def scalars(self) -> tuple[str, ...]:
        """Their names, in alphabetical order."""
        return tuple(sorted({node.op.removeprefix(SCALAR) for node in self.walk() if node.is_scalar}))

    def walk(self) -> Iterator["Node"]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    def __str__(self) -> str:
        """The canonical text. It has only the brackets that the tree needs, and parses back to it."""
        if self.op == "number":
            return number_text(self.value)
        if self.op == "neg":
            return "-" + _operand_text(self.args[0], _TIGHTEST)
        if binding := _BINDING.get(self.op):
            left = _operand_text(self.args[0], binding + (self.op in COMPARISONS))
            return f"{left} {self.op} {_operand_text(self.args[1], binding + 1)}"
        return f"{self.op}({', '.join(map(str, self.args))})" if self.args else self.op


def parse(text: str) -> Node:
    """Raises Mistake, with the fix, for any text that is not such an expression."""
    too_long = Mistake(f"is over {MAX_EXPR_LENGTH:,} characters long with its operators spaced, the limit")
    if len(text) > MAX_EXPR_LENGTH:
        raise too_long
    tree = _Parser(text).whole()
    if len(str(tree)) > MAX_EXPR_LENGTH:
        raise too_long
    if not any(node.op == "acc" for node in tree.walk()):
        raise Mistake("must use acc, the convolution's sum, as in acc / 64 + bias")
    if len(tree.scalars) > MOST_SCALARS:
        raise Mistake(f"has {len(tree.scalars)} scalars, and the limit is {MOST_SCALARS}")
    if len(spelled := {each for each in _TOKEN.findall(text) if each.lower().startswith(SCALAR)}) > len(tree.scalars):
        raise Mistake(f"has the scalars {', '.join(sorted(spelled))}; case does not tell names apart, so rename one")
    return tree


def read_number(text: str) -> float:
    """A decimal number that fp32 can hold."""
    found = _NUMBER.fullmatch(text.strip().lower())
    if not found:
        raise Mistake(f"expected a finite number such as 2, 0.5 or 1e-3, got {shortened(text)!r}")
    number = float(found[0])
    if found[1].strip("0.") and not _SMALLEST_FP32 <= abs(number) <= ELEMENTS["fp32"].largest:
        raise Mistake(f"{shortened(text)} is beyond fp32; use 0, or a magnitude from 1.5e-45 to 3.4e38")
    return number + 0.0  # -0 and 0 must share an id


def number_text(number: float) -> str:
    return repr(number).removesuffix(".0")


def _operand_text(node: Node, least_binding: int) -> str:
    return str(node) if _BINDING.get(node.op, _TIGHTEST) >= least_binding else f"({node})"


def _height(node: Node) -> int:
    return 1 + max(map(_height, node.args)) if node.args else 0


def _operation(op: str, *args: Node) -> Node:
    node = Node(op, args)
    if _height(node) > MAX_NESTING:
        raise Mistake(_TOO_DEEP)
    return node


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text.lower()))]  # the next is last; "" is the end

    def whole(self) -> Node:
        tree = self._chain(0)
        if self._tokens[-1] == ")":
            raise Mistake(") closes no bracket")
        if self._tokens[-1]:
            raise self._unexpected("an operator")
        return tree

    def _chain(self, depth: int, least_binding: int = 1) -> Node:
        tree = self._operand(depth)
        while (binding := _BINDING.get(self._tokens[-1], 0)) >= least_binding:
            tree = _operation(self._tokens.pop(), tree, self._chain(depth, binding + 1))
            if tree.op in COMPARISONS and self._tokens[-1] in COMPARISONS:  # C and Python read this differently
                raise Mistake("comparisons cannot be chained; multiply them, as in (0 < acc) * (acc < 6)")
        return tree

    def _operand(self, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise Mistake(_TOO_DEEP)
        negative = False
        while self._tokens[-1] in ("+", "-"):
            negative ^= self._tokens.pop() == "-"
        node = self._unsigned(depth)
        if not negative:
            return node
        if node.op == "number":
            return Node("number", value=0.0 - node.value)
        return node.args[0] if node.op == "neg" else _operation("neg", node)

    def _unsigned(self, depth: int) -> Node:
        token = self._tokens[-1]
        if token in VARIABLES or _SCALARS_NAME.fullmatch(token):
            return Node(self._tokens.pop())
        if token in FUNCTIONS or _USERS_NAME.fullmatch(token):
            return self._call(self._tokens.pop(), depth)
        if token.removeprefix(".")[:1].isdigit():
            return Node("number", value=read_number(self._tokens.pop()))
        if self._take("("):
            inner = self._chain(depth + 1)
            self._close()
            return inner
        if token[:1].isidentifier() and token not in _HINTS:
            raise _unknown_name(token)
        raise self._unexpected("a number, a name or (")

    def _call(self, name: str, depth: int) -> Node:
        usage = f"{name}({_EXAMPLE_ARGUMENTS.get(name, 'acc')})"
        if not self._take("("):
            raise Mistake(f"{name} is a function; call it, as in {usage}")
        args = [] if self._tokens[-1] == ")" else [self._chain(depth + 1)]
        while self._take(","):
            if self._tokens[-2:-1] == ["="]:
                raise Mistake(f"there are no keyword arguments; write {usage}")
            args.append(self._chain(depth + 1))
        self._close()
        if len(args) != (wanted := FUNCTIONS.get(name, len(args) or 1)):
            raise Mistake(f"{name} takes {wanted} argument{'s' * (wanted != 1)}, got {len(args)}; write {usage}")
        return _operation(name, *args)

    def _take(self, token: str) -> bool:
        return self._tokens[-1] == token and bool(self._tokens.pop())

    def _close(self) -> None:
        if not self._tokens[-1]:
            raise Mistake("a bracket is not closed")
        if not self._take(")"):
            raise self._unexpected("an operator or )")

    def _unexpected(self, wanted: str) -> Mistake:
        token = self._tokens[-1]
        if token in _HINTS:
            return Mistake(f"got {token!r}; {_HINTS[token]}")
        return Mistake(f"expected {wanted}, got {shortened(token)!r}" if token else f"ends early; expected {wanted}")


def _unknown_name(name: str) -> Mistake:
    if name.partition(".")[0] in ("scalar", "scalars"):
        return Mistake(
            f"got {shortened(name)!r}; write scalar.NAME, with up to 32 letters, digits or _, and no digit first"
        )
    likely = closest(name.rpartition(".")[2], (*VARIABLES, *FUNCTIONS))  # also for torch.relu
    known = f"the variables are {', '.join(VARIABLES)} and scalar.NAME, "
    known += f"and the functions {', '.join(FUNCTIONS)} and user.NAME"
    return Mistake(f"got {shortened(name)!r}; {f'did you mean {likely}?' if likely else known}")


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
        return {each.name: value for each in fields(Epilogue) if (value := getattr(self, each.name)) != each.default}


def _scaled(factor: float, name: str) -> Node:
    return Node(name) if factor == 1 else Node("*", (Node("number", value=factor), Node(name)))
