"""The PyTorch operator convprof::conv, which computes any of the three passes and has the other two as its gradients.

Plain eager calls skip the dispatcher to save host time, and reach the same `ConvPasses` directly.
"""

import atexit
import time
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from convprof.api.arrays import ArrayLibrary, library_of, require_known_device, view_of
from convprof.api.built_case import BuiltCase
from convprof.api.calls import called, packed, statement_of, views_of
from convprof.api.devices import Gpu
from convprof.api.dispatch import AnyPath, Chooser, Kernels, chooser_for, text, texts
from convprof.api.geometry import Geometry, out_channels
from convprof.api.torch_library import PLAIN_TYPES, allows_tf32
from convprof.backends.pytorch import direct_apply, has_dispatch_mode, is_tracing, is_transformed
from convprof.errors import MismatchError
from convprof.problems.problem import is_channels_last, strides_of

_SCHEMA = (
    "(Tensor x, Tensor w, Tensor? y, Tensor? bias, str op, int[] stride, int[] before, int[] after, int[] dilation, "
    "int groups, bool transposed, int[] output_pad, bool channels_last, str? table, str kernels, bool winners_only)"
    " -> Tensor"
)
_BETWEEN_KERNELS = "\n"
_MOST_CACHED = 4096
_AUTOGRAD_CLEANUP_S = 0.05
_strides_of = lru_cache(maxsize=_MOST_CACHED)(strides_of)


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
    """The forward pass. The result has the layout of x unless one is given. torch.compile must be able to trace it."""
    for name, tensor in (("input", x), ("weight", w), ("bias", bias)):
        if tensor is not None:
            require_known_device(name, tensor.device)
    if is_transformed(x, w, bias):
        # In forward mode, PyTorch would silently give a custom operator a derivative of zero.
        raise MismatchError("convprof's operator has only reverse-mode autograd: no forward mode, and no torch.func")
    x, w, bias = autocast(x, w, bias, autocast_dtype(x))
    unbatched = x.dim() == w.dim() - 1
    x = x[None] if unbatched else x
    if channels_last is None:
        channels_last = x.dim() == w.dim() and is_channels_last((x.shape, x.stride()), (w.shape, w.stride()))
    if needs_dispatcher(x, w):
        choice = (None if table is None else text(table), _BETWEEN_KERNELS.join(texts(kernels)), winners_only)
        y = torch.ops.convprof.conv(x, w, None, bias, "fprop", *geometry.flat(), channels_last, *choice)
    else:  # the same computation, without the dispatcher's host time
        passes = _passes_for(x, w, geometry, channels_last, chooser_for(table, kernels), winners_only)
        y = passes.apply("fprop", x, w, None, bias)
    return y[0] if unbatched else y


def needs_dispatcher(x: Any, w: Any) -> bool:
    """Whether a compiler, a tracer, a mode or a subclass has to see the call as an operator."""
    if torch.compiler.is_compiling() or type(x) not in PLAIN_TYPES or type(w) not in PLAIN_TYPES:
        return True
    return bool(has_dispatch_mode() or is_tracing())


def autocast_dtype(x: Any) -> Any:
    """The type that autocast casts to on the device of x, or None outside autocast."""
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(x: Any, w: Any, bias: Any, dtype: Any) -> tuple[Any, Any, Any]:
    return (_cast(x, dtype), _cast(w, dtype), _cast(bias, dtype)) if dtype else (x, w, bias)


def _cast(tensor: Any, dtype: Any) -> Any:
    if tensor is None or tensor.dtype is dtype or tensor.dtype is torch.float64 or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype=dtype)


class KernelCall:
    """Calls one built kernel on PyTorch tensors. The argument for the tensor that it writes may be None."""

    def __init__(self, case: BuiltCase, library: ArrayLibrary) -> None:
        self._case, self._library = case, library
        self._result = (case.shapes[case.written], case.strides[case.written], case.dtypes[case.written])
        # The properties of the last tensors that passed the checks and needed no copy.
        self._packed: dict[str, tuple[Any, ...]] = {}

    def __call__(self, x: Any, w: Any, y: Any, bias: Any) -> Any:
        case, library, ready = self._case, self._library, self._ready
        stream, result, written = library.current_stream(), library.empty(*self._result), case.written
        x = result if written == "x" else ready("x", x, stream)
        w = result if written == "w" else ready("w", w, stream)
        y = result if written == "y" else ready("y", y, stream)
        bias = None if bias is None else ready("bias", bias, stream)
        bias_at = 0 if bias is None else bias.data_ptr()
        case.call(library, x.data_ptr(), w.data_ptr(), y.data_ptr(), bias_at, None, stream)
        return result

    def _ready(self, name: str, tensor: Any, stream: int) -> Any:
        address = tensor.data_ptr()
        seen = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % Gpu.alignment, tensor.is_neg())
        if seen == self._packed.get(name):
            return tensor
        ready = packed(self._case, name, view_of(called(name), tensor), stream).array
        if ready.data_ptr() == address:
            self._packed[name] = seen
        return ready


class ConvPasses:
    """The fprop, dgrad and wgrad of one convolution, for x and w of one shape, type and device.

    Each pass is looked up on its first call. With `winners_only`, PyTorch computes the passes that have no winner.
    dgrad reads only the shape of x, and wgrad only that of w.
    """

    def __init__(self, geometry: Geometry, channels_last: bool, chooser: Chooser, winners_only: bool) -> None:
        self._geometry, self._last, self._chooser, self._winners_only = geometry, channels_last, chooser, winners_only
        self._passes: dict[tuple[str, bool, bool], KernelCall | None] = {}

    def _pass(self, op: str, x: Any, w: Any, bias: Any) -> KernelCall | None:
        # The TF32 flag is read on every call, as PyTorch does, because it may change before the backward pass.
        try:
            return self._passes[op, bias is None, x.dtype is torch.float32 and x.is_cuda and allows_tf32()]
        except KeyError:
            pass
        problem = statement_of(views_of(x=x, w=w, bias=bias), self._geometry, self._last).problem(op)
        library, chooser = library_of("input", x), self._chooser
        case = chooser.tuned(problem, library) if self._winners_only else chooser.case((problem,), library)
        is_pytorchs = self._winners_only and case and case.kernel.traits.name == "torch"
        found = KernelCall(case, library) if case and not is_pytorchs else None
        self._passes[op, bias is None, problem.dtype == "tf32"] = found
        return found

    def forward(self, x: Any, w: Any, bias: Any) -> Any:
        """The forward pass of a swapped layer. If no pass has a winner, it is an ordinary PyTorch call."""
        own = self._pass("fprop", x, w, bias)
        if not torch.is_grad_enabled():
            if own:
                return own(x, w, None, bias)
        elif own or self._pass("dgrad", x, w, None) or self._pass("wgrad", x, w, None):
            return _record(x, w, None, bias, "fprop", self)
        return torch.convolution(x, w, bias, *self._aten_arguments)

    def apply(self, op: str, x: Any, w: Any, y: Any, bias: Any) -> Any:
        """Computes one pass and lets autograd record it."""
        if torch.is_grad_enabled():
            return _record(x, w, y, bias, op, self)
        return self.compute(op, x, w, y, bias)

    def compute(self, op: str, x: Any, w: Any, y: Any, bias: Any) -> Any:
        own = self._pass(op, x, w, bias)
        return own(x, w, y, bias) if own else self._by_pytorch(op, x, w, y, bias)

    @cached_property
    def _aten_arguments(self) -> tuple[Any, ...]:
        geometry = self._geometry
        pad = [before for before, _ in geometry.pad]  # a swapped layer's padding is symmetric
        return geometry.stride, pad, geometry.dilation, geometry.transposed, geometry.output_pad, geometry.groups

    def _by_pytorch(self, op: str, x: Any, w: Any, y: Any, bias: Any) -> Any:
        steps = self._aten_arguments
        if op == "fprop":
            result = torch.convolution(x, w, bias, *steps)
        else:
            wanted = [op == "dgrad", op == "wgrad", False]
            result = torch.ops.aten.convolution_backward.default(y, x, w, None, *steps, wanted)[op == "wgrad"]
        strides = _strides_of(result.shape, self._last)
        return result if result.stride() == strides else result.new_empty_strided(result.shape, strides).copy_(result)


def _passes_for(
    x: Any, w: Any, geometry: Geometry, channels_last: bool, chooser: Chooser, winners_only: bool
) -> ConvPasses:
    return _cached_passes(tensors_key(x, w), geometry, channels_last, chooser, winners_only)


def tensors_key(x: Any, w: Any) -> tuple[Any, ...]:
    return x.shape, w.shape, x.dtype, w.dtype, x.device, w.device


@lru_cache(maxsize=_MOST_CACHED)
def _cached_passes(
    _key: object, geometry: Geometry, channels_last: bool, chooser: Chooser, winners_only: bool
) -> ConvPasses:
    return ConvPasses(geometry, channels_last, chooser, winners_only)


def _gradients(ctx: Any, gradient: Any, run: Callable[[str, Any, Any, Any, None], Any]) -> Sequence[Any]:
    """The gradients of x, w, y and the bias.

    The sum of conv(x, w) times y is linear in each of the three, and each pass is its derivative by one of them.
    """
    op, (x, w, y), needed = ctx.op, ctx.saved_tensors, ctx.needs_input_grad
    x, w, y = (x, w, gradient) if op == "fprop" else (gradient, w, y) if op == "dgrad" else (x, gradient, y)
    return (
        run("dgrad", x, w, y, None) if needed[0] and op != "dgrad" else None,
        run("wgrad", x, w, y, None) if needed[1] and op != "wgrad" else None,
        run("fprop", x, w, None, None) if needed[2] and op != "fprop" else None,
        gradient.sum([0, *range(2, gradient.dim())]) if needed[3] else None,
    )


class _EagerConv(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, w: Any, y: Any, bias: Any, op: str, passes: ConvPasses) -> Any:
        ctx.op, ctx.passes = op, passes
        ctx.save_for_backward(x, w, y)
        return passes.compute(op, x, w, y, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return *_gradients(ctx, gradient, ctx.passes.apply), None, None


_record = direct_apply(_EagerConv)  # calls under torch.func never get here


def _compute(x: Any, w: Any, y: Any, bias: Any, op: str, *arguments: Any) -> Any:
    *steps, channels_last, table, kernels, winners_only = arguments
    chooser = chooser_for(table, kernels.split(_BETWEEN_KERNELS) if kernels else ())
    return _passes_for(x, w, Geometry.from_flat(steps), channels_last, chooser, winners_only).compute(op, x, w, y, bias)


def _fake_result(x: Any, w: Any, y: Any, bias: Any, op: str, *arguments: Any) -> Any:
    """An empty tensor with the result's shape, strides and type, for tracing. Sizes may be symbolic."""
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


def _flops(x: Any, w: Any, y: Any, bias: Any, op: str, *arguments: Any, out_shape: Any) -> Any:
    """For FlopCounterMode, which passes shapes in place of tensors. The three passes have the same products."""
    n, _, *size = x if Geometry.from_flat(arguments[:7]).transposed else out_shape if op == "fprop" else y
    return 2 * n * prod(size) * prod(w)


def _save_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, w, y, _, ctx.op, *ctx.arguments = inputs
    ctx.save_for_backward(x, w, y)


def _operator_backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    found = _gradients(ctx, gradient, lambda op, *tensors: torch.ops.convprof.conv(*tensors, op, *ctx.arguments))
    return *found, None, *[None] * len(ctx.arguments)


_conv = torch.library.custom_op("convprof::conv", _compute, mutates_args=(), schema=_SCHEMA)
_conv.register_fake(_fake_result)
_conv.register_autograd(_operator_backward, setup_context=_save_context)
register_flop_formula(torch.ops.convprof.conv)(_flops)

# PyTorch's autograd thread for a GPU frees its last tensors after `backward` has returned, and needs the GIL for that.
# If Python is shutting down by then, the process aborts. The thread cannot be joined, so it is given a moment.
atexit.register(time.sleep, _AUTOGRAD_CLEANUP_S)
