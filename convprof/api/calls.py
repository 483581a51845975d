"""States a call's tensors as a problem, checks them against the built case, and runs it on them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from convprof.api.arrays import ArrayLibrary, TensorView, is_torch, library_of, view_of
from convprof.api.built_case import NAMES, BuiltCase
from convprof.api.fusion import (
    DynamicArgument,
    EpilogueArgument,
    ScalarsArgument,
    dynamic_fields,
    fusion_fields,
    require_all_used,
    scalar_words,
)
from convprof.api.geometry import Geometry, problem_of
from convprof.api.views import OFFSETS, alignment_of, moved_address, offset_view, overlap, view_around
from convprof.errors import MismatchError
from convprof.kernel.arrays import numpy_dtype
from convprof.problems.functions import FunctionsArgument, UserFunctions, read_functions, with_functions
from convprof.problems.importers.findings import Fields, fields_of
from convprof.problems.problem import Axes, Problem, View, is_channels_last, same_strides

Tensors = Mapping[str, TensorView]  # by the names of BuiltCase
_Tensor = TypeVar("_Tensor")

_CALLED = {"x": "input", "w": "weight", "y": "the output's gradient"}
_DENSE = View()


def called(name: str) -> str:
    return _CALLED.get(name, name)


def views_of(**tensors: Any) -> dict[str, TensorView]:
    """x and w are always there; the others may be None."""
    given = {name: each for name, each in tensors.items() if each is not None or name in ("x", "w")}
    return {
        name: offset_view(name, tensor) if name in OFFSETS.values() else view_of(called(name), tensor)
        for name, tensor in given.items()
    }


@dataclass(frozen=True, slots=True)
class Statement:
    """All that a call says of its problem, apart from where its tensors lie."""

    x_shape: Axes
    w_shape: Axes
    geometry: Geometry
    dtype: str
    channels_last: bool
    features: Fields
    functions: UserFunctions | None

    def problem(self, op: str = "fprop", **views: View) -> Problem:
        parts = {f"view.{name}.{key}": value for name, view in views.items() for key, value in view.stated().items()}
        features = self.features + fields_of(parts)
        stated = problem_of(self.x_shape, self.w_shape, self.geometry, self.dtype, self.channels_last, op, features)
        return with_functions(stated, self.functions)

    def forward_problems(self, tensors: Tensors, may_copy_input: bool) -> tuple[Problem, ...]:
        """The problem that leaves the input and the output where they are, then the one that copies the input.

        A tensor that no view describes is stated as dense, and is later copied or refused.
        """
        dense, views = self.problem(), {}
        for name, offset in OFFSETS.items():
            fits = name in tensors and tensors[name].shape == dense.shape(name)
            view = (view_around(tensors[name], self.channels_last) if fits else None) or _DENSE
            views[name] = replace(view, device_offset=True) if offset in tensors else view
        if views["x"] == views["y"] == _DENSE:
            return (dense,)
        if not may_copy_input or views["x"].device_offset or views["x"] == _DENSE:
            return (self.problem("fprop", **views),)
        copying = self.problem(y=views["y"])
        with suppress(MismatchError):  # the tensor around the input may be past the limits of a problem
            return self.problem("fprop", **views), copying
        return (copying,)


def statement_of(
    tensors: Tensors,
    geometry: Geometry,
    channels_last: bool | None = None,
    epilogue: EpilogueArgument = None,
    out_dtype: object = None,
    functions: FunctionsArgument = None,
    dynamic: DynamicArgument = None,
) -> Statement:
    """With no layout given, it is that of the input."""
    x, w = tensors["x"], tensors["w"]
    if x.library.device is not w.library.device:
        places = f"input is on {x.library.device.name} and weight is on {w.library.device.name}"
        raise MismatchError(f"{places}; move one to the other's device")
    if x.dtype != w.dtype:
        types = f"input is {numpy_dtype(x.dtype)} and weight is {numpy_dtype(w.dtype)}"
        raise MismatchError(f"{types}; convert one to the other's type")
    if channels_last is None:
        channels_last = len(x.shape) == len(w.shape) and is_channels_last((x.shape, x.strides), (w.shape, w.strides))
        if (y := tensors.get("y")) and x.shape[1:2] == (1,) and len(y.shape) > 2 and not view_around(y, channels_last):
            channels_last = not channels_last  # one channel does not show a layout
    dtype = _problem_dtype(x)
    features = fusion_fields(tensors, dtype, epilogue, out_dtype) + (() if dynamic is None else dynamic_fields(dynamic))
    statement = Statement(x.shape, w.shape, geometry, dtype, channels_last, features, read_functions(functions))
    if epilogue is not None:
        require_all_used(statement.problem(), tensors)
    return statement


def _problem_dtype(x: TensorView) -> str:
    if x.dtype == "fp32" and is_torch(x.array) and x.array.is_cuda:
        from convprof.api.torch_library import allows_tf32

        return "tf32" if allows_tf32() else "fp32"
    return x.dtype


def _require_device(case: BuiltCase, label: str, tensor: TensorView) -> None:
    if tensor.library.device is not case.device:
        raise MismatchError(f"{label} is on {tensor.library.device.name}, and must be on {case.device.name}")


def require_fit(case: BuiltCase, name: str, tensor: TensorView, label: str | None = None, shape: Axes = ()) -> None:
    label, shape, dtype = label or called(name), shape or case.shapes[name], numpy_dtype(case.dtypes[name])
    _require_device(case, label, tensor)
    if (tensor.shape, numpy_dtype(tensor.dtype)) != (shape, dtype):
        found = f"{numpy_dtype(tensor.dtype)} {list(tensor.shape)}"
        raise MismatchError(f"{label} is {found}, and must be {dtype} {list(shape)}")


def _lies_as_built(case: BuiltCase, name: str, tensor: TensorView) -> bool:
    is_aligned = tensor.address % alignment_of(tensor) == case.misalignments.get(name, 0)
    return is_aligned and same_strides(tensor.shape, tensor.strides, case.strides[name])


def packed(case: BuiltCase, name: str, tensor: TensorView, stream: int) -> TensorView:
    """The tensor itself if the case can read it where it is, or else a dense copy."""
    require_fit(case, name, tensor)
    return tensor if _lies_as_built(case, name, tensor) else tensor.packed_copy(case.problem.channels_last, stream)


def _in_place(case: BuiltCase, name: str, tensor: TensorView, label: str) -> TensorView:
    require_fit(case, name, tensor, label)
    if not _lies_as_built(case, name, tensor):
        layout = "last" if case.problem.channels_last else "first"
        aligned = f"aligned to {case.device.alignment} bytes" if case.device.alignment > 1 else "aligned"
        slices = ", or a slice of the channels or the columns of such a tensor" * (name in OFFSETS)
        raise MismatchError(
            f"{label} must be dense and {aligned}, with channels {layout} ({case.problem.layout}){slices}"
        )
    return tensor


def checked_tensors(case: BuiltCase, tensors: Tensors, stream: int, may_copy: bool) -> dict[str, TensorView]:
    """The tensors of a forward pass, or copies of those that the case cannot read. "y" is the caller's `out`."""
    ready = {}
    for name, tensor in tensors.items():
        if name in OFFSETS.values():
            _require_device(case, name, tensor)
            ready[name] = tensor
        elif may_copy and name != "y" and OFFSETS.get(name) not in tensors:
            ready[name] = packed(case, name, tensor, stream)
        else:
            ready[name] = _in_place(case, name, tensor, "out" if name == "y" else called(name))
    addresses = {
        name: moved_address(tensor, OFFSETS[name], ready.get(OFFSETS[name])) if name in OFFSETS else tensor.address
        for name, tensor in ready.items()
    }
    if "y" not in ready:
        if OFFSETS["y"] in ready:
            raise MismatchError("out_offset moves out, and no out was given")
        return ready
    if not ready["y"].is_writable:
        raise MismatchError("out is read-only")
    written = addresses.pop("y")
    for name, address in addresses.items():
        if written and address and overlap((ready["y"], written), (ready[name], address)):
            raise MismatchError(f"out shares memory with {called(name)}; a call cannot work in place")
    return ready


def run_forward(
    case: BuiltCase,
    library: ArrayLibrary,
    tensors: Tensors,
    prepared: int | None,
    stream: int,
    scalars: ScalarsArgument = None,
) -> Any:
    """Runs on checked tensors, and gives the output's array. `stream` is the library's current one."""
    words = scalar_words(case.problem.scalars, scalars)
    result = tensors["y"].array if "y" in tensors else case.empty(library, "y")
    addresses = {name: tensor.address for name, tensor in tensors.items()}
    if "y" not in addresses:
        addresses["y"] = library.address(result)
    x, w, y, bias = (addresses.get(name, 0) for name in NAMES)
    case.call(library, x, w, y, bias, prepared, stream, *(addresses[name] for name in case.extras), *words)
    return result


def shape_of(weight: Any) -> tuple[int, ...]:
    return tuple(weight.shape if is_torch(weight) else view_of("weight", weight).shape)


def lacks_batch(tensors: Mapping[str, TensorView]) -> bool:
    return len(tensors["x"].shape) == len(tensors["w"].shape) - 1


def with_batch(tensors: dict[str, TensorView], out: Any, unbatched: bool) -> dict[str, TensorView]:
    """The tensors and `out`, with a batch axis on those that are images."""
    tensors = tensors if out is None else tensors | {"y": view_of("out", out)}
    return tensors | {name: tensors[name].batched() for name in ("x", "y", "residual") if unbatched and name in tensors}


def result_of(y: Any, out: _Tensor | None, unbatched: bool) -> _Tensor:
    if out is None:
        return cast(_Tensor, y[0] if unbatched else y)
    library_of("out", out).mark_written(out)
    return out


def needs_gradient(*tensors: Any) -> bool:
    if not any(is_torch(tensor) and tensor.requires_grad for tensor in tensors):
        return False
    import torch

    return bool(torch.is_grad_enabled())
