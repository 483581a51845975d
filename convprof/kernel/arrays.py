"""Zero-copy NumPy and CuPy arrays over operands."""

import ctypes
from typing import Any

from convprof.devices.device import Array
from convprof.kernel.contract import Tensor
from convprof.problems.elements import ELEMENTS


def _dtype_named(name: str) -> Any:
    import ml_dtypes
    import numpy as np

    return np.dtype(getattr(ml_dtypes, name, name))


def numpy_dtype(dtype: str) -> Any:
    return _dtype_named(ELEMENTS[dtype].numpy_name)


def span_bytes(tensor: Tensor) -> int:
    """From its first element to the end of its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.strides, strict=True))
    return (last + 1) * int(_dtype_named(tensor.numpy_name).itemsize)


def as_array(tensor: Tensor) -> Array:
    """A NumPy array on the CPU, a CuPy array on a GPU. CuPy has no fp8, so fp8 is `uint8` on both."""
    import numpy as np

    dtype = _dtype_named("uint8" if tensor.dtype.startswith("fp8") else tensor.numpy_name)
    strides, span = tuple(stride * dtype.itemsize for stride in tensor.strides), span_bytes(tensor)
    if tensor.device == "cpu":
        buffer: Any = (ctypes.c_char * span).from_address(tensor.pointer)
        return np.ndarray(tensor.shape, dtype, buffer, strides=strides)

    import cupy

    memory = cupy.cuda.UnownedMemory(tensor.pointer, span, None, cupy.cuda.runtime.getDevice())
    return cupy.ndarray(tensor.shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
