"""How far a correct kernel's output may lie from the reference."""

from math import sqrt

from convprof.devices.device import Array
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import Problem

# Just under a half: on whole numbers, one dropped or misplaced product is off by at least 1.
WHOLE_NUMBER_BOUND = 0.5 - 2.0**-20

# Roundoff inside the products: TF32 drops input bits, and fp8 tensor cores add in a narrow format.
_PRODUCT_ROUNDOFF = {"tf32": 2.0**-11, "fp8_e4m3": 2.0**-11, "fp8_e5m2": 2.0**-11}
_ON_TENSOR_CORES = ("tf32", "fp16", "bf16", "fp8_e4m3", "fp8_e5m2")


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
