"""Checks the tensors of a call against its problem, and runs one pass on them."""

from collections.abc import Mapping
from typing import Any

from convprof.api.built_case import NAMES, BuiltCase
from convprof.api.geometry import Geometry, problem_of
from convprof.api.libraries import Held, Library
from convprof.api.tensors import hold, is_torch
from convprof.errors import MismatchError
from convprof.kernel.arrays import numpy_dtype
from convprof.problems.problem import Problem

Tensors = Mapping[str, Held]  # by "x", "w", "y" and "bias"

CALLED = {"x": "input", "w": "weight", "y": "the output's gradient", "bias": "bias"}


def held_tensors(**tensors: Any) -> dict[str, Held]:
    """x and w are always there; the others may be None."""
    given = {name: each for name, each in tensors.items() if each is not None or name in ("x", "w")}
    return {name: hold(CALLED[name], tensor) for name, tensor in given.items()}


def problem_for(tensors: Tensors, geometry: Geometry, channels_last: bool, op: str = "fprop") -> Problem:
    x, w = tensors["x"], tensors["w"]
    if x.library.place is not w.library.place:
        places = f"input is on {x.library.place.name} and weight is on {w.library.place.name}"
        raise MismatchError(f"{places}; move one to the other's device")
    if x.dtype != w.dtype:
        types = f"input is {numpy_dtype(x.dtype)} and weight is {numpy_dtype(w.dtype)}"
        raise MismatchError(f"{types}; convert one to the other's type")
    return problem_of(x.shape, w.shape, geometry, _problem_dtype(x), channels_last, op, "bias" in tensors)


def _problem_dtype(x: Held) -> str:
    if x.dtype == "fp32" and is_torch(x.array) and x.array.is_cuda:
        from convprof.api.torch_library import allows_tf32

        return "tf32" if allows_tf32() else "fp32"
    return x.dtype


def require_fit(case: BuiltCase, name: str, tensor: Held, called: str | None = None) -> None:
    called, shape, dtype = called or CALLED[name], case.shapes[name], numpy_dtype(case.dtypes[name])
    if tensor.library.place is not case.place:
        raise MismatchError(f"{called} is on {tensor.library.place.name}, and must be on {case.place.name}")
    if (tensor.shape, numpy_dtype(tensor.dtype)) != (shape, dtype):
        found = f"{numpy_dtype(tensor.dtype)} {list(tensor.shape)}"
        raise MismatchError(f"{called} is {found}, and must be {dtype} {list(shape)}")


def require_packed(case: BuiltCase, called: str, tensor: Held) -> None:
    if not tensor.is_packed(case.problem.channels_last):
        layout = "last" if case.problem.channels_last else "first"
        aligned = f"aligned to {case.place.alignment} bytes" if case.place.alignment > 1 else "aligned"
        raise MismatchError(f"{called} must be dense and {aligned}, with channels {layout} ({case.problem.layout})")


def require_output(case: BuiltCase, out: Held, inputs: Tensors) -> None:
    require_fit(case, case.written, out, "out")
    require_packed(case, "out", out)
    if not out.is_writable:
        raise MismatchError("out is read-only")
    for name, tensor in inputs.items():
        if -case.sizes[case.written] < out.address - tensor.address < case.sizes[name]:
            raise MismatchError(f"out shares memory with {CALLED[name]}; a convolution cannot work in place")


def packed(case: BuiltCase, name: str, tensor: Held, stream: int) -> Held:
    require_fit(case, name, tensor)
    last = case.problem.channels_last
    return tensor if tensor.is_packed(last) else tensor.packed_copy(last, stream)


def run_once(case: BuiltCase, library: Library, tensors: Tensors, out: Held | None, stream: int) -> Any:
    """Gives the output's array. `stream` is the library's current one."""
    inputs = {name: packed(case, name, tensor, stream) for name, tensor in tensors.items() if name != case.written}
    if out:
        require_output(case, out, inputs)
    result = out.array if out else case.empty(library, case.written)
    addresses = {name: tensor.address for name, tensor in inputs.items()}
    addresses[case.written] = out.address if out else library.address(result)
    x, w, y, bias = (addresses.get(name, 0) for name in NAMES)
    case.call(library, x, w, y, bias, None, stream)
    return result
