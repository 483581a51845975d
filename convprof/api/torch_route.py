"""The three passes of one convolution on PyTorch tensors, each looked up once and then called with little work."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from convprof.api.built_case import BuiltCase
from convprof.api.choosing import Chooser
from convprof.api.geometry import Geometry
from convprof.api.passes import CALLED, held_tensors, packed, problem_for
from convprof.api.tensors import hold, library_of
from convprof.api.torch_library import PLAIN_TYPES, allows_tf32
from convprof.problems.problem import ROLES, strides_of

_OP_WRITING = {out: op for op, (_, _, out) in ROLES.items()}
_MOST_ROUTES = 4096


class Route:
    """For x and w of one shape, type and device. With `winners_only`, PyTorch does what no winner does.

    dgrad reads only the shape of x, and wgrad only that of w.
    """

    def __init__(self, geometry: Geometry, channels_last: bool, chooser: Chooser, winners_only: bool) -> None:
        self._geometry, self._last, self._chooser, self._winners_only = geometry, channels_last, chooser, winners_only
        self._cases: dict[tuple[str, bool], BuiltCase | None] = {}
        self._packed: set[tuple[Any, ...]] = set()  # all that has been seen of tensors that needed no copy

    def _case(self, op: str, x: Any, w: Any, bias: Any) -> BuiltCase | None:
        if (op, bias is None) not in self._cases:
            problem = problem_for(held_tensors(x=x, w=w, bias=bias), self._geometry, self._last, op)
            self._library = library = library_of("input", x)
            case = (self._chooser.tuned if self._winners_only else self._chooser.case)(problem, library)
            is_pytorchs = self._winners_only and case and case.kernel.traits.name == "torch"
            self._cases[op, bias is None] = None if is_pytorchs else case
        return self._cases[op, bias is None]

    def is_all_pytorchs(self, x: Any, w: Any, bias: Any) -> bool:
        if self._case("fprop", x, w, bias):
            return False
        return not (torch.is_grad_enabled() and (self._case("dgrad", x, w, None) or self._case("wgrad", x, w, None)))

    def apply(self, op: str, x: Any, w: Any, y: Any, bias: Any) -> Any:
        """Recorded by autograd."""
        if torch.is_grad_enabled():
            return _Recorded.apply(x, w, y, bias, op, self)
        return self.compute(op, x, w, y, bias)

    def compute(self, op: str, x: Any, w: Any, y: Any, bias: Any) -> Any:
        case = self._case(op, x, w, bias)
        if case is None:
            return self._by_pytorch(op, x, w, y, bias)
        library, written = self._library, case.written
        stream, result = library.current_stream(), case.empty(library, written)
        x = result if written == "x" else self._ready(case, "x", x, stream)
        w = result if written == "w" else self._ready(case, "w", w, stream)
        y = result if written == "y" else self._ready(case, "y", y, stream)
        bias = None if bias is None else self._ready(case, "bias", bias, stream)
        case.call(
            library, x.data_ptr(), w.data_ptr(), y.data_ptr(), 0 if bias is None else bias.data_ptr(), None, stream
        )
        return result

    def _ready(self, case: BuiltCase, name: str, tensor: Any, stream: int) -> Any:
        seen = (
            name,
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.data_ptr() % 16,
            tensor.is_neg(),
        )
        if seen in self._packed:
            return tensor
        ready = packed(case, name, hold(CALLED[name], tensor), stream).array
        if ready.data_ptr() == tensor.data_ptr():
            self._packed.add(seen)
        return ready

    def _by_pytorch(self, op: str, x: Any, w: Any, y: Any, bias: Any) -> Any:
        geometry = self._geometry
        pad = [before for before, _ in geometry.pad]  # a swapped layer's is even
        steps = (geometry.stride, pad, geometry.dilation, geometry.transposed, geometry.output_pad, geometry.groups)
        if op == "fprop":
            result = torch.convolution(x, w, bias, *steps)
        else:
            wanted = [op == "dgrad", op == "wgrad", False]
            result = torch.ops.aten.convolution_backward.default(y, x, w, None, *steps, wanted)[op == "wgrad"]
        strides = strides_of(tuple(result.shape), self._last)
        return result if result.stride() == strides else result.new_empty_strided(result.shape, strides).copy_(result)


def route_for(x: Any, w: Any, geometry: Geometry, channels_last: bool, chooser: Chooser, winners_only: bool) -> Route:
    return _route(tensors_key(x, w), geometry, channels_last, chooser, winners_only)


def tensors_key(x: Any, w: Any) -> tuple[Any, ...]:
    return x.shape, w.shape, x.dtype, w.dtype, x.device, w.device, x.dtype is torch.float32 and allows_tf32()


@lru_cache(maxsize=_MOST_ROUTES)
def _route(_key: object, geometry: Geometry, channels_last: bool, chooser: Chooser, winners_only: bool) -> Route:
    return Route(geometry, channels_last, chooser, winners_only)


def is_watched(x: Any, w: Any) -> bool:
    """Whether a compiler, a tracer, a mode or a subclass has to see the call as an operator."""
    if torch.compiler.is_compiling() or type(x) not in PLAIN_TYPES or type(w) not in PLAIN_TYPES:
        return True
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def gradients(ctx: Any, gradient: Any, run: Callable[[str, Any, Any, Any], Any]) -> Sequence[Any]:
    """Of x, w, y and the bias.

    The sum of conv(x, w) times y is linear in each of the three, and each pass is its derivative by one of them.
    """
    written = ROLES[ctx.op][2]
    tensors = dict(zip("xwy", ctx.saved_tensors, strict=True)) | {written: gradient}
    found = [
        run(_OP_WRITING[name], tensors["x"], tensors["w"], None if name == "y" else tensors["y"])
        if needed and name != written
        else None
        for name, needed in zip("xwy", ctx.needs_input_grad, strict=False)
    ]
    return *found, gradient.sum([0, *range(2, gradient.dim())]) if ctx.needs_input_grad[3] else None


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, w: Any, y: Any, bias: Any, op: str, route: Route) -> Any:
        ctx.op, ctx.route = op, route
        ctx.save_for_backward(x, w, y)
        return route.compute(op, x, w, y, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return *gradients(ctx, gradient, lambda op, x, w, y: ctx.route.apply(op, x, w, y, None)), None, None
