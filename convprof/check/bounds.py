"""How far a correct kernel's output may lie from the reference, before and after its epilogue."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from math import frexp, inf, sqrt
from typing import Any

from convprof.backends.device import Array
from convprof.check.inputs import scalars_of
from convprof.kernel.features import operate
from convprof.problems.elements import ELEMENTS
from convprof.problems.epilogue import COMPARISONS, SCALAR, Node
from convprof.problems.problem import Problem

# Just under a half: on whole numbers, one dropped or misplaced product is off by at least 1.
WHOLE_NUMBER_BOUND = 0.5 - 2.0**-20

# Of the largest sum. An fp32 Winograd or FFT transform spreads that value's rounding errors over its neighbours.
TRANSFORM_NOISE = 2.0**-15

# Roundoff inside the products: TF32 drops input bits, and fp8 tensor cores add in a narrow format.
_PRODUCT_ROUNDOFF = {"tf32": 2.0**-11, "fp8_e4m3": 2.0**-11, "fp8_e5m2": 2.0**-11}
_ON_TENSOR_CORES = ("tf32", "fp16", "bf16", "fp8_e4m3", "fp8_e5m2")
_FEWEST_OUTPUTS = 256  # for an average to mean something


def sum_error(problem: Problem, reference: Array, scale: Array) -> Array:
    """The error allowed in the accumulator. `scale` is S = √conv(a², b²), floored at its RMS."""
    accumulator = ELEMENTS[ELEMENTS[problem.dtype].accumulator].roundoff
    products = _PRODUCT_ROUNDOFF.get(problem.dtype, 0.0)
    factor = 16 * accumulator * sqrt(max(problem.terms, 16384)) + 6 * products
    if problem.dtype in _ON_TENSOR_CORES:
        factor += accumulator * problem.terms / 4  # they truncate, so the error grows with every term
    return 2 * products * abs(reference) + factor * scale


def stored_error(out_dtype: str, reference: Array, error: Array) -> Array:
    """The error allowed once a value with this `error` is rounded to the output type."""
    element = ELEMENTS[out_dtype]
    if element.is_integer:
        return error + 0.5
    # An int32 sum may be rounded twice, through fp32.
    roundoff = element.roundoff + (ELEMENTS["fp32"].roundoff if element.bytes < 4 else 0.0)
    return error + roundoff * (abs(reference) + error) + max(element.roundoff * 2.0**element.min_exponent, 1e-300)


def rounding_slip(problem: Problem, largest: float) -> float:
    """The largest error that careless rounding to the output type explains, among outputs of up to `largest`."""
    out = ELEMENTS[problem.out_dtype]
    if out.is_integer:
        return 1.5 if problem.epilogue else 1.0  # with an epilogue, the reference lies between whole numbers
    step = 2.0 ** (frexp(largest)[1] - out.precision_bits)
    # Past the whole numbers that the type holds, split-K in that type rounds each of its parts.
    return step * (2 if step > 1 else 1.5)


def unusual_errors(problem: Problem, relative_error: float, bias: float, outputs: int) -> list[str]:
    """Warnings for errors that are within the bound, but larger than rounding to nearest explains."""
    out = ELEMENTS[problem.out_dtype]
    if problem.epilogue or out.is_integer or out.bytes == 1 or outputs < _FEWEST_OUTPUTS:
        return []  # the usual figure then depends on the data
    accumulator = ELEMENTS[ELEMENTS[problem.dtype].accumulator].roundoff
    rounding = out.roundoff + _PRODUCT_ROUNDOFF.get(problem.dtype, 0.0)
    truncation = accumulator * problem.terms / 8 if problem.dtype in _ON_TENSOR_CORES else 0.0
    usual_error = rounding + truncation + 4 * accumulator * sqrt(max(problem.terms, 256))
    usual_bias = rounding / 4 + truncation + 16 * accumulator + 5 * relative_error / sqrt(outputs)
    if abs(bias) > usual_bias:
        way, cause = ("small", ", as when values are truncated and not rounded") if bias < 0 else ("large", "")
        return [f"its outputs are too {way} by {abs(bias):.0e} of their value on average{cause}"]
    if relative_error > usual_error:
        return [f"its relative error, {relative_error:.0e}, is within the bound but high for {problem.dtype}"]
    return []


_STEEPEST = {"gelu": 1.13, "silu": 1.10, "abs": 1.0, "neg": 1.0}  # of the functions that do not only rise
_EXACT = ("neg", "abs", "min", "max", "clamp", "relu", "relu6", "round", "floor", "where", *COMPARISONS)
_APPROXIMATED = ("exp", "log", "gelu", "silu", "sigmoid", "tanh")
_LIBRARY_ULPS = 16
_HARDWARE_TANH_ERROR = 2.0**-11  # tanh.approx, from which libraries build these functions for narrow outputs


@dataclass(frozen=True, slots=True)
class Ranged:
    value: Array
    error: Array | float


def unfused_loses_bits(problem: Problem) -> bool:
    """Whether an epilogue's values lose bits if they are stored in the output's type between its operations."""
    return bool(problem.epilogue) and problem.out_dtype in ("fp16", "bf16")


def through_epilogue(xp: Any, problem: Problem, variables: Mapping[str, Ranged], unfused: bool = False) -> Ranged:
    """With `unfused`, whatever an operation reads may have been rounded to the output's type."""
    assert problem.epilogue
    roundoff = ELEMENTS[problem.math_dtype].roundoff
    out = ELEMENTS[problem.out_dtype]
    function_error = _HARDWARE_TANH_ERROR if out.bytes <= 2 and not out.is_integer else _LIBRARY_ULPS * roundoff

    def as_read(node: Node) -> Ranged:
        exact = carry(node)
        if not unfused or node.op in ("bias", "residual", *COMPARISONS):
            return exact
        error = stored_error(problem.out_dtype, exact.value, exact.error)
        may_overflow = abs(exact.value) + exact.error > out.largest
        return Ranged(exact.value, error if node.op == "number" else xp.where(may_overflow, inf, error))

    def carry(node: Node) -> Ranged:
        if node.op == "number":
            return Ranged(xp.full((), node.value, "float64"), roundoff * abs(node.value))
        if node.is_scalar:
            return Ranged(xp.full((), scalars_of(problem)[node.op.removeprefix(SCALAR)], "float64"), 0.0)
        if not node.args:
            return variables[node.op]
        args = [as_read(arg) for arg in node.args]
        if node.is_users:  # its own roundings may act like errors in its arguments
            args = [Ranged(arg.value, arg.error + _LIBRARY_ULPS * roundoff * abs(arg.value)) for arg in args]
        value = operate(xp, node, [arg.value for arg in args])
        error = _spread(xp, node, value, args)
        if node.op in _APPROXIMATED or node.is_users:
            # Near their zeros these cancel, so their error does not shrink with the result.
            error = error + function_error * (abs(value) + (abs(args[0].value) if node.op in _STEEPEST else 1.0))
        elif node.op not in _EXACT:
            error = error + 2 * roundoff * (abs(value) + error)
        return Ranged(value, error)

    return carry(problem.epilogue.tree)


def _spread(xp: Any, node: Node, value: Array, args: list[Ranged]) -> Array:
    """How far the exact result can move when each argument moves by its error."""
    op, first, last = node.op, args[0], args[-1]
    if op in ("+", "-"):
        return first.error + last.error
    if op == "*":
        return abs(first.value) * last.error + (abs(last.value) + last.error) * first.error
    if op == "/":
        return (first.error + abs(value) * last.error) / xp.maximum(abs(last.value) - last.error, 0.0)
    if op in COMPARISONS:
        return _may_be_either_side_of_zero(Ranged(first.value - last.value, first.error + last.error)).astype("float64")
    if op == "where":
        condition, *branches = args
        farthest = reduce(xp.maximum, (abs(branch.value - value) + branch.error for branch in branches))
        chosen = xp.where(condition.value != 0, *(branch.error for branch in branches))
        return xp.where(_may_be_either_side_of_zero(condition), farthest, chosen)
    if op in _STEEPEST:
        return _STEEPEST[op] * first.error

    def moved(signs: Iterable[int]) -> Array:
        ends = [arg.value + sign * arg.error for arg, sign in zip(args, signs, strict=True)]
        return abs(operate(xp, node, ends) - value)

    if node.is_users:  # it may rise with one argument and fall with another
        singly = ([int(other is arg) for other in args] for arg in args)
        return sum(xp.maximum(moved(signs), moved(-sign for sign in signs)) for signs in singly)
    # The rest never fall as an argument rises, so their extremes lie at the ends.
    return xp.maximum(moved([-1] * len(args)), moved([1] * len(args)))


def _may_be_either_side_of_zero(number: Ranged) -> Array:
    """Also true of a NaN."""
    return ~((abs(number.value) > number.error) | (number.error == 0))
