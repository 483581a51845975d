"""The reference epilogue, which carries the error bound of the sums along with their values."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from convprof.devices.device import Array
from convprof.kernel.epilogue import ARRAY_FUNCTIONS
from convprof.problems.elements import ELEMENTS
from convprof.problems.expression import Node
from convprof.problems.problem import Problem

_STEEPEST = {"gelu": 1.13, "silu": 1.10, "abs": 1.0, "neg": 1.0}  # of the functions that do not only rise
_EXACT = ("neg", "abs", "min", "max", "clamp", "relu", "relu6", "round", "floor")
_APPROXIMATED = ("exp", "log", "gelu", "silu", "sigmoid", "tanh")
_LIBRARY_ULPS = 16
_HARDWARE_TANH_ERROR = 2.0**-11  # tanh.approx, from which libraries build these functions for narrow outputs


@dataclass(frozen=True, slots=True)
class Ranged:
    value: Array
    error: Array | float


def through_epilogue(xp: Any, problem: Problem, variables: Mapping[str, Ranged]) -> Ranged:
    assert problem.epilogue
    roundoff = ELEMENTS[problem.math_dtype].roundoff
    out = ELEMENTS[problem.out_dtype]
    function_error = _HARDWARE_TANH_ERROR if out.bytes <= 2 and not out.is_integer else _LIBRARY_ULPS * roundoff

    def carry(node: Node) -> Ranged:
        if node.op == "number":
            return Ranged(xp.full((), node.value, "float64"), roundoff * abs(node.value))
        if not node.args:
            return variables[node.op]
        args = [carry(arg) for arg in node.args]
        value = ARRAY_FUNCTIONS[node.op](xp, *(arg.value for arg in args))
        error = _spread(xp, node.op, value, args)
        if node.op in _APPROXIMATED:
            # Near their zeros these cancel, so their error does not shrink with the result.
            error = error + function_error * (abs(value) + (abs(args[0].value) if node.op in _STEEPEST else 1.0))
        elif node.op not in _EXACT:
            error = error + 2 * roundoff * (abs(value) + error)
        return Ranged(value, error)

    return carry(problem.epilogue.tree)


def _spread(xp: Any, op: str, value: Array, args: list[Ranged]) -> Array:
    """How far the exact result can move when each argument moves by its error."""
    first, last = args[0], args[-1]
    if op in ("+", "-"):
        return first.error + last.error
    if op == "*":
        return abs(first.value) * last.error + (abs(last.value) + last.error) * first.error
    if op == "/":
        return (first.error + abs(value) * last.error) / xp.maximum(abs(last.value) - last.error, 0.0)
    if op in _STEEPEST:
        return _STEEPEST[op] * first.error
    # The rest never fall as an argument rises, so their extremes lie at the ends.
    ends = [[arg.value + sign * arg.error for arg in args] for sign in (-1, 1)]
    return reduce(xp.maximum, (abs(ARRAY_FUNCTIONS[op](xp, *end) - value) for end in ends))
