"""The PyTorch operator convprof::conv: any of the three passes, each with the other two as its gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from convprof.api.choosing import AnyPath, Kernels, chooser_for, text, texts
from convprof.api.geometry import Geometry, is_channels_last, out_channels
from convprof.api.passes import host_arrays, problem_for, run_once
from convprof.api.tensors import not_on_cpu, to_torch
from convprof.errors import MismatchError
from convprof.problems.problem import ROLES, strides_of

# dgrad reads only the shape of x, and wgrad only that of w. With `winners_only`, PyTorch does what no winner does.
_SCHEMA = (
    "(Tensor x, Tensor w, Tensor? y, Tensor? bias, str op, int[] stride, int[] before, int[] after, int[] dilation, "
    "int groups, bool transposed, int[] output_pad, bool channels_last, str? table, str kernels, bool winners_only)"
    " -> Tensor"
)
_OP_WRITING = {out: op for op, (_, _, out) in ROLES.items()}
_BETWEEN_KERNELS = "\n"


def convolve(
    x: Any,
    w: Any,
    bias: Any,
    geometry: Geometry,
    table: AnyPath | None,
    kernels: Kernels,
    channels_last: bool | None = None,
    winners_only: bool = False,
) -> Any:
    """The forward pass, in the layout of x unless one is given. torch.compile traces this."""
    for name, tensor in (("input", x), ("weight", w), ("bias", bias)):
        if tensor is not None and tensor.device.type != "cpu":
            raise not_on_cpu(name, tensor.device)
    if is_transformed():
        raise MismatchError("convprof's operator has only reverse-mode autograd: no forward mode, and no torch.func")
    x, w, bias = _autocast(x), _autocast(w), _autocast(bias)
    unbatched = x.dim() == w.dim() - 1
    x = x[None] if unbatched else x
    if channels_last is None:
        channels_last = x.dim() == w.dim() and is_channels_last((x.shape, x.stride()), (w.shape, w.stride()))
    choice = (None if table is None else text(table), _BETWEEN_KERNELS.join(texts(kernels)), winners_only)
    y = torch.ops.convprof.conv(x, w, None, bias, "fprop", *geometry.flat(), channels_last, *choice)
    return y[0] if unbatched else y


def is_transformed() -> bool:
    """In forward mode, PyTorch would give a custom operator a derivative of zero, and say nothing."""
    return bool(torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def _autocast(tensor: Any) -> Any:
    if tensor is None or not torch.is_autocast_enabled("cpu") or not tensor.is_floating_point():
        return tensor
    return tensor if tensor.dtype == torch.float64 else tensor.to(torch.get_autocast_dtype("cpu"))


def _compute(x: Any, w: Any, y: Any, bias: Any, op: str, *arguments: Any) -> Any:
    *steps, channels_last, table, kernels, winners_only = arguments
    geometry, arrays = Geometry.from_flat(steps), host_arrays(x=x, w=w, y=y, bias=bias)
    problem = problem_for(arrays, geometry, channels_last, op)
    chooser = chooser_for(table, kernels.split(_BETWEEN_KERNELS) if kernels else ())
    case = chooser.tuned(problem) if winners_only else chooser.case(problem)
    if case and not (winners_only and case.kernel.traits.name == "torch"):
        return to_torch(run_once(case, arrays))
    result = _by_pytorch(x, w, y, bias, op, geometry)
    strides = strides_of(tuple(result.shape), channels_last)
    return result if result.stride() == strides else result.new_empty_strided(result.shape, strides).copy_(result)


def _by_pytorch(x: Any, w: Any, y: Any, bias: Any, op: str, geometry: Geometry) -> Any:
    pad = [before for before, _ in geometry.pad]  # a swapped layer's is even
    steps = (geometry.stride, pad, geometry.dilation, geometry.transposed, geometry.output_pad, geometry.groups)
    if op == "fprop":
        return torch.convolution(x, w, bias, *steps)
    dx, dw, _ = torch.ops.aten.convolution_backward(y, x, w, None, *steps, [op == "dgrad", op == "wgrad", False])
    return dx if op == "dgrad" else dw


def _like_result(x: Any, w: Any, y: Any, bias: Any, op: str, *arguments: Any) -> Any:
    """For tracing, where sizes may be symbols."""
    geometry, channels_last = Geometry.from_flat(arguments[:7]), arguments[7]
    if op == "fprop":
        shape = [x.shape[0], out_channels(w.shape, geometry)]
        axes = zip(x.shape[2:], w.shape[2:], geometry.stride, geometry.dilation, strict=True)
        for (size, taps, stride, dilation), pad, extra in zip(axes, geometry.pad, geometry.output_pad, strict=True):
            overhang = (taps - 1) * dilation + 1 - sum(pad)
            grown, shrunk = (size - 1) * stride + overhang + extra, (size - overhang) // stride + 1
            shape.append(grown if geometry.transposed else shrunk)
    else:
        shape = list((x if op == "dgrad" else w).shape)
    dtype = torch.int32 if x.dtype == torch.int8 else torch.float16 if x.dtype.itemsize == 1 else x.dtype
    return x.new_empty_strided(shape, strides_of(tuple(shape), channels_last), dtype=dtype)


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, w, y, _, ctx.op, *ctx.arguments = inputs
    ctx.save_for_backward(x, w, y)


def _gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """The sum of conv(x, w) times y is linear in each of the three, and each pass is its derivative by one of them."""
    written = ROLES[ctx.op][2]
    tensors = dict(zip("xwy", ctx.saved_tensors, strict=True)) | {written: gradient}
    found = [
        torch.ops.convprof.conv(
            tensors["x"], tensors["w"], None if name == "y" else tensors["y"], None, _OP_WRITING[name], *ctx.arguments
        )
        if needed and name != written
        else None
        for name, needed in zip("xwy", ctx.needs_input_grad, strict=False)
    ]
    bias = gradient.sum([0, *range(2, gradient.dim())]) if ctx.needs_input_grad[3] else None
    return *found, bias, None, *[None] * len(ctx.arguments)


_conv = torch.library.custom_op("convprof::conv", _compute, mutates_args=(), schema=_SCHEMA)
_conv.register_fake(_like_result)
_conv.register_autograd(_gradients, setup_context=_remember)
