"""Every private name of PyTorch that convprof uses, each with a public fallback for a release that lacks it.

The private ones take less host time, or reach state that has no public accessor. Each name is resolved once, on import,
so that a call pays nothing for the choice.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from convprof.problems.importers.aten import suggests_channels_last


def _private(path: str, fallback: Any = None) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return fallback


current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _private("_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
# Compiled models allocate through this one too, because it bypasses the dispatcher.
empty_on_current_gpu = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
allocate = _private(
    "_C._cuda_cudaCachingAllocator_raw_alloc",
    lambda size_bytes, stream: torch.cuda.caching_allocator_alloc(size_bytes, stream=stream),
)
free = _private("_C._cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete)

# PyTorch documents this class under its private path, and only re-exports it elsewhere.
TorchDispatchMode = _private("utils._python_dispatch.TorchDispatchMode") or torch.autograd.graph.TorchDispatchMode
is_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
_functorch_is_active = _private("_C._are_functorch_transforms_active")
_KNOWS_TRANSFORMS = _functorch_is_active is not None and _private("autograd.forward_ad._current_level") is not None
_dispatch_modes = _private("_C._len_torch_dispatch_stack")
# Where modes or transforms cannot be seen, one is assumed. Every call then goes through the dispatcher, which is safe.
has_dispatch_mode = _dispatch_modes if _dispatch_modes and _KNOWS_TRANSFORMS else lambda: True


def is_transformed(*tensors: Any) -> bool:
    """Whether forward-mode autograd or a torch.func transform applies to a call on these tensors."""
    if _KNOWS_TRANSFORMS:
        return bool(forward_ad._current_level >= 0 or _functorch_is_active())
    return any(_is_wrapped(tensor) for tensor in tensors if tensor is not None)


def _is_wrapped(tensor: Any) -> bool:
    if not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor) is not tensor:
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


def direct_apply(function: Any) -> Any:
    """The `apply` of an autograd Function, without the Python wrapper that only torch.func needs."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def bypass_dispatcher(op: Any, function: Callable[..., Any]) -> None:
    """Has an operator with no autograd call `function` at once if its first argument is a plain tensor."""

    def call(first: Any, *others: Any, **named: Any) -> Any:
        is_plain = type(first) is torch.Tensor and not (has_dispatch_mode() or first.is_meta)
        return (function if is_plain else dispatched)(first, *others, **named)

    if hasattr(op, "_op"):
        dispatched, op._op = op._op, call


_suggest_memory_format = _private("_prims_common.suggest_memory_format")


def has_channels_last_strides(tensor: Any) -> bool:
    """Whether PyTorch's convolutions treat the tensor as channels last."""
    if _suggest_memory_format:
        return bool(_suggest_memory_format(tensor) != torch.contiguous_format)
    return tensor.layout == torch.strided and suggests_channels_last(tensor.shape, tensor.stride())


def input_padding(layer: Any, fallback: list[int]) -> list[int]:
    """What a layer whose padding mode is not "zeros" passes to `pad`. It is fixed when the layer is made."""
    return getattr(layer, "_reversed_padding_repeated_twice", fallback)


# The public owner of each `fp32_precision` setting, by backend and operation.
_PRECISION_OWNERS = {
    ("generic", "all"): "backends",
    ("cuda", "all"): "backends.cudnn",
    ("cuda", "conv"): "backends.cudnn.conv",
    ("cuda", "matmul"): "backends.cuda.matmul",
    ("mkldnn", "all"): "backends.mkldnn",
    ("mkldnn", "conv"): "backends.mkldnn.conv",
    ("mkldnn", "matmul"): "backends.mkldnn.matmul",
}


def _public_precision(backend: str, op: str) -> Any:
    return attrgetter(_PRECISION_OWNERS[backend, op])(torch).fp32_precision


def _set_public_precision(backend: str, op: str, value: str) -> None:
    if (backend, op) == ("generic", "all"):
        torch.backends.set_flags(value)  # unlike the attribute, this works after disable_global_flags
    elif (backend, op) == ("mkldnn", "all"):
        torch.backends.mkldnn.set_flags(None, None, None, value)  # the attribute writes to the generic level instead
    else:
        attrgetter(_PRECISION_OWNERS[backend, op])(torch).fp32_precision = value


fp32_precision = _private("_C._get_fp32_precision_getter", _public_precision)
_set_fp32_precision = _private("_C._set_fp32_precision_setter", _set_public_precision)
cudnn_is_enabled = _private("_C._get_cudnn_enabled", lambda: torch.backends.cudnn.enabled)


class Flag(NamedTuple):
    """One of PyTorch's process-wide settings."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


# After `torch.backends.disable_global_flags()`, cuDNN's flags can be written only through the private functions.
FLAGS = {
    ("cudnn", "benchmark"): Flag(
        _private("_C._get_cudnn_benchmark", lambda: torch.backends.cudnn.benchmark),
        _private("_C._set_cudnn_benchmark", partial(setattr, torch.backends.cudnn, "benchmark")),
    ),
    **{key: Flag(partial(fp32_precision, *key), partial(_set_fp32_precision, *key)) for key in _PRECISION_OWNERS},
}


class InductorHooks:
    """What the back end of torch.compile needs of Inductor. None of it is public, so there is no fallback.

    Raises ImportError or AttributeError on a release that lacks a part.
    """

    def __init__(self) -> None:
        from torch._inductor import compile as compile_by_inductor
        from torch._inductor import config, inductor_prims, list_mode_options
        from torch._inductor.custom_graph_pass import CustomGraphPass
        from torch._inductor.graph import GraphLowering
        from torch._subclasses.fake_tensor import unset_fake_temporarily
        from torch.fx.experimental.sym_node import SymNode

        self._config, self._mode_options = config, list_mode_options
        self.compile, self.graph_pass, self.real_tensors = compile_by_inductor, CustomGraphPass, unset_fake_temporarily
        self.prefers_channels_last = GraphLowering.decide_layout_opt
        self.unchecked_index, self._hint_of = torch.ops.aten._unsafe_index.Tensor, SymNode.hint.__get__
        self.stored_with_strides = inductor_prims.force_stride_order
        self.copy_each, self.add_to_each = torch.ops.aten._foreach_copy.default, torch.ops.aten._foreach_add.Scalar
        passes = "post_grad_custom_post_pass", "joint_custom_post_pass"
        changed = (*passes, "freezing", "layout_optimization", "force_layout_optimization")
        self._changed = {name: getattr(config, name) for name in changed}

    def settings(self, mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
        """For `compile`. They include all that the back end changes, so that Inductor restores it afterwards."""
        given = {name.replace("-", "_"): value for name, value in options.items()}
        return {**self._changed, **self._mode_options(mode or "default"), **given}

    def example_shape(self, tensor: Any) -> tuple[Any, ...]:
        """Its shape in the call that is being compiled, which adds no guard. A size that depends on data is None."""
        return tuple(size if isinstance(size, int) else self._hint_of(size.node) for size in tensor.shape)

    def keep_layout(self, channels_last: bool) -> None:
        """Fixes Inductor's choice for the graph that it is compiling."""
        self._config.layout_optimization = self._config.force_layout_optimization = channels_last


def plain_inductor(graph: Any, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any] | None) -> Any:
    """Compiles a graph as torch.compile's default back end does."""
    wrapper = _private("_TorchCompileInductorWrapper")
    return wrapper(mode, options, None)(graph, inputs) if wrapper else graph.forward
