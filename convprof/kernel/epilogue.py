"""An epilogue's one tree, as arithmetic on arrays and as CUDA source."""

from collections.abc import Callable, Mapping
from importlib import import_module
from math import sqrt
from typing import Any

from convprof.devices.device import Array
from convprof.problems.elements import ELEMENTS
from convprof.problems.expression import OPERATORS, Node
from convprof.problems.problem import Problem


def _gelu(xp: Any, x: Array) -> Array:
    special = import_module("scipy.special" if xp.__name__ == "numpy" else "cupyx.scipy.special")
    return 0.5 * x * special.erfc(-x * sqrt(0.5))


def _sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


# Each takes the array module first. kernels/include/epilogue.cuh has the same functions for CUDA.
ARRAY_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "+": lambda xp, a, b: a + b,
    "-": lambda xp, a, b: a - b,
    "*": lambda xp, a, b: a * b,
    "/": lambda xp, a, b: a / b,
    "neg": lambda xp, x: -x,
    "min": lambda xp, a, b: xp.minimum(a, b),
    "max": lambda xp, a, b: xp.maximum(a, b),
    "clamp": lambda xp, x, low, high: xp.minimum(xp.maximum(x, low), high),
    "abs": lambda xp, x: xp.abs(x),
    "exp": lambda xp, x: xp.exp(x),
    "log": lambda xp, x: xp.log(x),
    "sqrt": lambda xp, x: xp.sqrt(x),
    "round": lambda xp, x: xp.rint(x),
    "floor": lambda xp, x: xp.floor(x),
    "relu": lambda xp, x: xp.maximum(x, 0.0),
    "relu6": lambda xp, x: xp.minimum(xp.maximum(x, 0.0), 6.0),
    "gelu": _gelu,
    "silu": lambda xp, x: x * _sigmoid(xp, x),
    "sigmoid": _sigmoid,
    "tanh": lambda xp, x: xp.tanh(x),
}


def evaluate(xp: Any, tree: Node, variables: Mapping[str, Array]) -> Array:
    """The epilogue on NumPy or CuPy arrays, in the type of `variables["acc"]`."""
    if tree.op == "number":
        return xp.full((), tree.value, variables["acc"].dtype)
    if not tree.args:
        return variables[tree.op]
    return ARRAY_FUNCTIONS[tree.op](xp, *(evaluate(xp, arg, variables) for arg in tree.args))


def types_header(problem: Problem) -> dict[str, str]:
    """The generated header that kernels/include/epilogue.cuh needs, for `compile_cuda(headers=...)`."""
    tree = problem.epilogue.tree if problem.epilogue else Node("acc")
    ends_in_relu = tree.op == "relu"
    types = {
        "In": problem.dtype,
        "Out": problem.out_dtype,
        "Sum": ELEMENTS[problem.dtype].accumulator,
        "Bias": problem.bias_dtype,
        "Math": problem.math_dtype,
    }
    flags = {
        "HAS_EPILOGUE": problem.epilogue is not None,
        "USES_BIAS": problem.uses("bias"),
        "USES_RESIDUAL": problem.uses("residual"),
        "ENDS_IN_RELU": ends_in_relu,
    }
    lines = [f"using {name} = {element};" for name, element in types.items()]
    lines += [f"constexpr bool {name} = {str(flag).lower()};" for name, flag in flags.items()]
    lines.append(f"#define EPILOGUE_BEFORE_RELU {_cuda(tree.args[0] if ends_in_relu else tree)}")
    return {"problem_types.cuh": "\n".join(lines) + "\n"}


def _cuda(tree: Node) -> str:
    """Written from the tree alone, so none of the user's text reaches the compiler."""
    args = [_cuda(arg) for arg in tree.args]
    if tree.op == "number":
        return f"Math({float(tree.value)!r})"
    if tree.op in OPERATORS:
        return f"({args[0]} {tree.op} {args[1]})"
    return f"fn::{tree.op}({', '.join(args)})" if args else tree.op
