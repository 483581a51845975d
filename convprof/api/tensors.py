"""Finds the library of a caller's tensor, and the handle of a caller's stream."""

import sys
from functools import cache
from typing import Any

import numpy as np

from convprof.api.array_libraries import CuPy, NumPy
from convprof.api.libraries import Held, Library
from convprof.errors import MismatchError

_DLPACK_HOST = (1, 3)  # kDLCPU, and kDLCUDAHost, which is pinned memory
_DLPACK_CUDA = (2, 13)  # kDLCUDA, and kDLCUDAManaged


def is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def library_of(name: str, tensor: Any) -> Library:
    if isinstance(tensor, np.ndarray):
        return _numpy()
    if is_torch(tensor):
        require_known_device(name, tensor.device)
        return _pytorch(tensor.device)
    if not hasattr(tensor, "__dlpack_device__"):
        raise MismatchError(f"{name} is a {type(tensor).__name__}; pass a NumPy array, or a PyTorch or DLPack tensor")
    kind, index = tensor.__dlpack_device__()
    if kind in _DLPACK_HOST:
        return _numpy()
    if kind in _DLPACK_CUDA:
        return _cupy(index)
    raise _elsewhere(name, getattr(tensor, "device", "another device"))


def hold(name: str, tensor: Any) -> Held:
    return library_of(name, tensor).hold(name, tensor)


def require_known_device(name: str, device: Any) -> None:
    """For PyTorch's devices."""
    if device.type not in ("cpu", "cuda"):
        raise _elsewhere(name, device)


def _elsewhere(name: str, device: object) -> MismatchError:
    return MismatchError(f"{name} is on {device}, and convprof takes only tensors on the CPU or a CUDA GPU")


def stream_for(library: Library, stream: Any) -> int:
    if stream is None:
        return library.current_stream()
    if library.place.target.kind == "cpu":
        raise MismatchError("a stream was given, and the tensors are on the CPU")
    if type(stream) is int and stream >= 0:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for handle in ("cuda_stream", "ptr"):
        if hasattr(stream, handle):
            return int(getattr(stream, handle))
    raise MismatchError(f"stream is {stream!r}; pass a PyTorch or CuPy stream, or a CUDA stream's handle")


_numpy, _cupy = cache(NumPy), cache(CuPy)


@cache
def _pytorch(device: Any) -> Library:
    from convprof.api.torch_library import PyTorch

    return PyTorch(device)
