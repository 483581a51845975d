"""Checks the arrays of a call against its problem, and runs one pass on them."""

from typing import Any

import numpy as np

from convprof.api.built_case import Arrays, BuiltCase
from convprof.api.geometry import Geometry, problem_of
from convprof.api.tensors import dtype_of, host_array, is_packed, packed
from convprof.devices.device import Array
from convprof.errors import MismatchError
from convprof.kernel.arrays import numpy_dtype
from convprof.problems.problem import ROLES, Problem

CALLED = {"x": "input", "w": "weight", "y": "the output's gradient", "bias": "bias"}


def host_arrays(**tensors: Any) -> dict[str, Array]:
    """x and w are always there; the others may be None."""
    given = {name: each for name, each in tensors.items() if each is not None or name in ("x", "w")}
    return {name: host_array(CALLED[name], tensor) for name, tensor in given.items()}


def problem_for(arrays: Arrays, geometry: Geometry, channels_last: bool, op: str = "fprop") -> Problem:
    x, w = arrays["x"], arrays["w"]
    if x.dtype != w.dtype:
        raise MismatchError(f"input is {x.dtype} and weight is {w.dtype}; convert one to the other's type")
    return problem_of(x.shape, w.shape, geometry, dtype_of(x), channels_last, op, "bias" in arrays)


def require_fit(case: BuiltCase, name: str, array: Array, called: str | None = None) -> None:
    shape, dtype = case.shape(name), numpy_dtype(case.dtype(name))
    if (array.shape, array.dtype) != (shape, dtype):
        called = called or CALLED[name]
        raise MismatchError(f"{called} is {array.dtype} {list(array.shape)}, and must be {dtype} {list(shape)}")


def require_packed(case: BuiltCase, called: str, array: Array) -> None:
    if not is_packed(array, case.problem.channels_last):
        layout = "last" if case.problem.channels_last else "first"
        raise MismatchError(f"{called} must be dense and aligned, with channels {layout} ({case.problem.layout})")


def checked_output(case: BuiltCase, out: Array | None, inputs: Arrays) -> Array:
    name = ROLES[case.problem.op][2]
    if out is None:
        return case.empty(name)
    require_fit(case, name, out, "out")
    require_packed(case, "out", out)
    if not out.flags.writeable:
        raise MismatchError("out is read-only")
    for other, array in inputs.items():
        if np.may_share_memory(out, array):
            raise MismatchError(f"out shares memory with {CALLED[other]}; a convolution cannot work in place")
    return out


def run_once(case: BuiltCase, arrays: Arrays, out: Array | None = None) -> Array:
    """An array of `arrays` that stands where the op writes is ignored."""
    written = ROLES[case.problem.op][2]
    inputs = {name: array for name, array in arrays.items() if name != written}
    for name, array in inputs.items():
        require_fit(case, name, array)
    operands = {name: packed(array, case.problem.channels_last) for name, array in inputs.items()}
    operands[written] = checked_output(case, out, operands)
    case.launch(operands, case.prepare(operands))
    return operands[written]
