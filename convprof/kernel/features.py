"""Gives any kernel the features of a problem: its epilogue, on arrays or as CUDA source, and its filter scales."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from math import ceil, prod, sqrt
from typing import Any

from convprof.backends.cuda.compilers import compile_cuda
from convprof.backends.cuda.launcher import in_order, launcher
from convprof.backends.device import Array
from convprof.backends.target import Target
from convprof.kernel.arguments import pack
from convprof.kernel.contract import Bound, Built, Operands, aligned
from convprof.problems.elements import ELEMENTS
from convprof.problems.epilogue import COMPARISONS, OPERATORS, SCALAR, Node
from convprof.problems.functions import UserCall, functions_of
from convprof.problems.problem import Problem
from convprof.shipped import INCLUDE_DIR


def _gelu(xp: Any, x: Array) -> Array:
    special = import_module("scipy.special" if xp.__name__ == "numpy" else "cupyx.scipy.special")
    return 0.5 * x * special.erfc(-x * sqrt(0.5))


def _sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


# Each takes the array module first. kernels/include/epilogue.cuh has the same functions for CUDA.
_ARRAY_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "+": lambda xp, a, b: a + b,
    "-": lambda xp, a, b: a - b,
    "*": lambda xp, a, b: a * b,
    "/": lambda xp, a, b: a / b,
    "<": lambda xp, a, b: (a < b).astype(a.dtype),
    "<=": lambda xp, a, b: (a <= b).astype(a.dtype),
    ">": lambda xp, a, b: (a > b).astype(a.dtype),
    ">=": lambda xp, a, b: (a >= b).astype(a.dtype),
    "==": lambda xp, a, b: (a == b).astype(a.dtype),
    "!=": lambda xp, a, b: (a != b).astype(a.dtype),
    "where": lambda xp, condition, a, b: xp.where(condition != 0, a, b),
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


def evaluate(xp: Any, tree: Node, variables: Mapping[str, Array], scalars: Mapping[str, float] | None = None) -> Array:
    """The epilogue on NumPy or CuPy arrays, in the type of `variables["acc"]`."""
    if tree.op == "number" or tree.is_scalar:
        value = (scalars or {})[tree.op.removeprefix(SCALAR)] if tree.is_scalar else tree.value
        return xp.full((), value, variables["acc"].dtype)
    if not tree.args:
        return variables[tree.op]
    return operate(xp, tree, [evaluate(xp, arg, variables, scalars) for arg in tree.args])


def operate(xp: Any, node: Node, args: Sequence[Array]) -> Array:
    """The operation of this node alone. A user's twin always runs on the host."""
    if not isinstance(node, UserCall):
        return _ARRAY_FUNCTIONS[node.op](xp, *args)
    return xp.asarray(node.functions.call(node.name, *(args if xp.__name__ == "numpy" else map(xp.asnumpy, args))))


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
    lines.append(f"#define EPILOGUE_BEFORE_RELU {_cuda(tree.args[0] if ends_in_relu else tree, problem.scalars)}")
    lines.append(f"#define USES_SCALARS {int(bool(problem.scalars))}")
    if functions := functions_of(problem):
        lines += ["namespace user {", '#line 1 "CUDA"', functions.cuda, "", "}"]
    return {"problem_types.cuh": "\n".join(lines) + "\n"}


def _cuda(tree: Node, scalars: Sequence[str]) -> str:
    """Written from the tree alone, so that a problem's text reaches the compiler only as the name of a function."""
    args = [_cuda(arg, scalars) for arg in tree.args]
    if tree.is_scalar:
        return f"Math(scalar<{scalars.index(tree.op.removeprefix(SCALAR))}>())"
    if tree.op == "number":
        return f"Math({float(tree.value)!r})"
    if tree.op in OPERATORS:
        return f"{'Math' * (tree.op in COMPARISONS)}({args[0]} {tree.op} {args[1]})"
    if isinstance(tree, UserCall):
        return f"Math(user::{tree.name}({', '.join(args)}))"
    return f"fn::{tree.op}({', '.join(args)})" if args else tree.op


_THREADS = 256


def build_scaled(built: Built, problem: Problem, target: Target) -> Built:
    """Call this last in `build`. It lengthens the prepared buffer, and adds a binary after the kernel's own."""
    if not problem.filter_scale:
        return built
    plain = replace(problem, epilogue=None, out_dtype=problem.dtype)
    binary = compile_cuda(INCLUDE_DIR / "fold_scales.cu", target, headers=types_header(plain))
    size = aligned(built.prepared_bytes) + prod(problem.shape("w")) * ELEMENTS[problem.dtype].bytes
    return replace(built, binaries=[*built.binaries, binary], prepared_bytes=size)


def bind_scaled(bind: Callable[[Built, Operands], Bound]) -> Callable[[Built, Operands], Bound]:
    """Decorates `bind`, which then finds the folded filters in `operands.b`."""

    def bind_with_scales(built: Built, operands: Operands) -> Bound:
        if not operands.scales:
            return bind(built, operands)
        filters, count = operands.b, prod(operands.b.shape)
        copy = operands.prepared + built.prepared_bytes - count * ELEMENTS[filters.dtype].bytes
        arguments = [pack(ctypes.c_void_p, each) for each in (filters.pointer, operands.scales.pointer, copy)]
        arguments += [pack(ctypes.c_int64, each) for each in (count // filters.shape[0], count)]
        prepare = launcher(built.binaries[-1], "fold_scales", ceil(count / _THREADS), _THREADS, arguments)
        bound = bind(built, replace(operands, b=replace(filters, pointer=copy), scales=None))
        return replace(bound, prepare=in_order([prepare, bound.prepare]) if bound.prepare else prepare)

    return bind_with_scales
