"""Convolutions on the caller's own tensors: in one call, or through a plan."""

from typing import Any, TypeVar, cast

from convprof.api.built_case import Arrays
from convprof.api.choosing import AnyPath, Kernels, chooser_for
from convprof.api.geometry import Geometry, Padding, PerAxis, geometry_of
from convprof.api.passes import checked_output, host_arrays, problem_for, require_fit, require_packed, run_once
from convprof.api.tensors import host_array, is_torch, layout_is_last, packed_copy, to_torch
from convprof.devices.device import Array
from convprof.errors import MismatchError
from convprof.problems.problem import Problem
from convprof.results.case import Config

_Tensor = TypeVar("_Tensor")


def conv(
    input: _Tensor,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    out: _Tensor | None = None,
    table: AnyPath | None = None,
    kernels: Kernels = (),
) -> _Tensor:
    """PyTorch's conv1d, conv2d or conv3d, by the winner in `table`, or else the first choice of a kernel.

    Tensors are indexed [n, c, *size] and [k, c/groups, *filter], with the layout in their strides. The result has
    the layout of `input`. `kernels` holds your own kernels, as `--kernel` takes them.
    """
    geometry = geometry_of(_shape(weight), stride, padding, dilation, groups)
    return _convolve(input, weight, bias, geometry, out, table, kernels)


def conv_transpose(
    input: _Tensor,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    out: _Tensor | None = None,
    table: AnyPath | None = None,
    kernels: Kernels = (),
) -> _Tensor:
    """PyTorch's conv_transpose1d, 2d or 3d, with `weight` indexed [c, k/groups, *filter]. Otherwise as `conv`."""
    geometry = geometry_of(_shape(weight), stride, padding, dilation, groups, True, output_padding)
    return _convolve(input, weight, bias, geometry, out, table, kernels)


class ConvPlan:
    """A convolution that is chosen, built and prepared once, for inputs of the shape, type and layout of `input`.

    It keeps its own copy of `weight` and `bias`: changing them has no effect until `prepare` is called.
    """

    def __init__(
        self,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        transposed: bool = False,
        output_padding: PerAxis = 0,
        table: AnyPath | None = None,
        kernels: Kernels = (),
    ) -> None:
        geometry = geometry_of(_shape(weight), stride, padding, dilation, groups, transposed, output_padding)
        arrays, self._unbatched = _arrays(input, weight, bias)
        self._case = chooser_for(table, kernels).case(_forward_problem(arrays, geometry))
        self._state: tuple[Arrays, Array] = {}, None  # its copies of w and the bias, and the prepared buffer
        self.prepare(weight, bias)

    @property
    def problem(self) -> Problem:
        return self._case.problem

    @property
    def kernel(self) -> str:
        return self._case.kernel.traits.name

    @property
    def config(self) -> Config:
        return dict(self._case.config)

    @property
    def tuned(self) -> bool:
        """Whether the kernel and config are a table's winner."""
        return self._case.tuned

    def prepare(self, weight: Any, bias: Any = None) -> None:
        """Use these from now on. A plan that was made with a bias keeps the one it has if none is given."""
        case, constants = self._case, dict(self._state[0])
        if bias is not None and not case.problem.uses("bias"):
            raise MismatchError("this plan was made without a bias; make another")
        for name, array in host_arrays(w=weight, bias=bias).items():
            require_fit(case, name, array)
            constants[name] = packed_copy(array, case.problem.channels_last)
        # One assignment, so that a call in another thread sees the old filters or the new, whole.
        self._state = constants, case.prepare({**constants, "x": case.empty("x"), "y": case.empty("y")})

    def __call__(self, input: _Tensor, out: _Tensor | None = None) -> _Tensor:
        """Neither tensor is copied, and no gradient is recorded."""
        _refuse_gradients("a plan records no gradients; use convprof.conv, or torch.no_grad()", input, out)
        case, (constants, prepared) = self._case, self._state
        x = _batched(host_array("input", input), self._unbatched)
        require_fit(case, "x", x)
        require_packed(case, "input", x)
        y = checked_output(case, _out_array(out, self._unbatched), {"x": x})
        case.launch({**constants, "x": x, "y": y}, prepared)
        return _result(y, input, out, self._unbatched)


def _convolve(
    input: _Tensor, weight: Any, bias: Any, geometry: Geometry, out: Any, table: AnyPath | None, kernels: Kernels
) -> _Tensor:
    if out is None and is_torch(input) and is_torch(weight) and (bias is None or is_torch(bias)):
        from convprof.api.torch_op import convolve

        return cast(_Tensor, convolve(input, weight, bias, geometry, table, kernels))
    _refuse_gradients("gradients are recorded only with no out=, and PyTorch tensors alone", input, weight, bias, out)
    arrays, unbatched = _arrays(input, weight, bias)
    case = chooser_for(table, kernels).case(_forward_problem(arrays, geometry))
    return _result(run_once(case, arrays, _out_array(out, unbatched)), input, out, unbatched)


def _shape(weight: Any) -> tuple[int, ...]:
    return tuple(weight.shape if is_torch(weight) else host_array("weight", weight).shape)


def _arrays(input: Any, weight: Any, bias: Any) -> tuple[Arrays, bool]:
    """With a batch axis, and whether it was added."""
    arrays = host_arrays(x=input, w=weight, bias=bias)
    unbatched = arrays["x"].ndim == arrays["w"].ndim - 1
    return arrays | {"x": _batched(arrays["x"], unbatched)}, unbatched


def _forward_problem(arrays: Arrays, geometry: Geometry) -> Problem:
    x, w = arrays["x"], arrays["w"]
    return problem_for(arrays, geometry, x.ndim == w.ndim and layout_is_last(x, w))


def _batched(array: Array, unbatched: bool) -> Array:
    return array[None] if unbatched else array


def _out_array(out: Any, unbatched: bool) -> Array | None:
    return None if out is None else _batched(host_array("out", out), unbatched)


def _result(y: Array, input: _Tensor, out: _Tensor | None, unbatched: bool) -> _Tensor:
    if out is not None:
        if is_torch(out):
            import torch

            # Autograd can then tell that a tensor it saved was overwritten.
            torch.autograd.graph.increment_version(out)
        return out
    y = y[0] if unbatched else y
    return cast(_Tensor, to_torch(y) if is_torch(input) else y)


def _refuse_gradients(message: str, *tensors: Any) -> None:
    if any(is_torch(tensor) and tensor.requires_grad for tensor in tensors):
        import torch

        if torch.is_grad_enabled():
            raise MismatchError(f"a tensor requires a gradient, but {message}")
