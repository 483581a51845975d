"""The caller's tensors as NumPy arrays over the same memory, and back."""

import sys
from functools import cache
from math import prod
from typing import Any

import numpy as np

from convprof.api.geometry import is_channels_last, is_dense
from convprof.devices.device import Array
from convprof.errors import MismatchError
from convprof.kernel.arrays import numpy_dtype
from convprof.kernel.contract import Tensor
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import Axes, strides_of

_DLPACK_HOST = (1, 3)  # kDLCPU, and kDLCUDAHost, which is pinned memory
_ALIGNMENT = 64  # bytes: a cache line


def is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def host_array(name: str, tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray):
        array = np.asarray(tensor)
    elif is_torch(tensor):
        array = _from_torch(name, tensor)
    elif not hasattr(tensor, "__dlpack_device__"):
        raise MismatchError(f"{name} is a {type(tensor).__name__}; pass a NumPy array, or a PyTorch or DLPack tensor")
    elif tensor.__dlpack_device__()[0] not in _DLPACK_HOST:
        raise not_on_cpu(name, getattr(tensor, "device", "another device"))
    else:
        try:
            array = np.from_dlpack(tensor)
        except (BufferError, RuntimeError) as error:
            raise MismatchError(f"{name} cannot be read through DLPack: {error}") from None
    if array.dtype not in _names():
        raise _unknown_type(name, array.dtype)
    return array


def not_on_cpu(name: str, device: object) -> MismatchError:
    return MismatchError(f"{name} is on {device}, and convprof's Python calls take only tensors on the CPU")


def _unknown_type(name: str, dtype: object) -> MismatchError:
    return MismatchError(f"{name} has the type {dtype}; convprof knows {', '.join(map(str, _names()))}")


def _from_torch(name: str, tensor: Any) -> Array:
    """Through integers, since PyTorch hands NumPy neither bf16 nor fp8."""
    import torch

    if tensor.device.type != "cpu":
        raise not_on_cpu(name, tensor.device)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise MismatchError(f"{name} is a sparse, nested or oneDNN tensor; pass a plain one")
    dtype = _by_torch_name().get(str(tensor.dtype))
    if dtype is None:
        raise _unknown_type(name, tensor.dtype)
    return tensor.detach().resolve_neg().view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)


def to_torch(array: Array) -> Any:
    import torch

    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


@cache
def _names() -> dict[Any, str]:
    return {numpy_dtype(name): name for name in ELEMENTS if name != "tf32"}


@cache
def _by_torch_name() -> dict[str, Any]:
    return {f"torch.{dtype}": dtype for dtype in _names()}


def dtype_of(array: Array) -> str:
    return _names()[array.dtype]


def layout_is_last(*arrays: Array) -> bool:
    return is_channels_last(*((array.shape, _strides(array)) for array in arrays))


def is_packed(array: Array, channels_last: bool) -> bool:
    """Whether a kernel can be pointed at it."""
    if not array.flags.aligned:
        return False
    return bool(array.flags.c_contiguous) if array.ndim == 1 else is_dense(array.shape, _strides(array), channels_last)


def _strides(array: Array) -> Axes:
    return tuple(stride // array.itemsize for stride in array.strides)


def _packed_strides(shape: Axes, channels_last: bool) -> Axes:
    return (1,) if len(shape) == 1 else strides_of(shape, channels_last)


def scratch(size_bytes: int) -> Array:
    raw = np.empty(size_bytes + _ALIGNMENT, "uint8")
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size_bytes]


def empty(shape: Axes, dtype: str, channels_last: bool) -> Array:
    size = ELEMENTS[dtype].bytes
    strides = tuple(stride * size for stride in _packed_strides(shape, channels_last))
    return np.ndarray(shape, numpy_dtype(dtype), scratch(prod(shape) * size), strides=strides)


def packed_copy(array: Array, channels_last: bool) -> Array:
    copy = empty(array.shape, dtype_of(array), channels_last)
    copy[...] = array
    return copy


def packed(array: Array, channels_last: bool) -> Array:
    return array if is_packed(array, channels_last) else packed_copy(array, channels_last)


def operand(array: Array, channels_last: bool) -> Tensor:
    """With the strides that the profiler gives, also for axes of length 1. The array must be packed."""
    return Tensor(array.ctypes.data, array.shape, _packed_strides(array.shape, channels_last), dtype_of(array), "cpu")
