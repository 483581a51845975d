"""Zero-copy NumPy and CuPy arrays over operands."""

import ctypes
from typing import Any

from convprof.devices.device import Array
from convprof.kernel.contract import Tensor
from convprof.problems.elements import ELEMENTS


def numpy_dtype(dtype: str) -> Any:
    import ml_dtypes
    import numpy as np

    name = ELEMENTS[dtype].numpy_name
    return np.dtype(getattr(ml_dtypes, name, name))


def as_array(tensor: Tensor) -> Array:
    """A NumPy array on the CPU, a CuPy array on a GPU. CuPy has no fp8, so fp8 is `uint8` on both."""
    import numpy as np

    dtype = np.dtype("uint8") if tensor.dtype.startswith("fp8") else numpy_dtype(tensor.dtype)
    strides = tuple(stride * dtype.itemsize for stride in tensor.strides)
    span = dtype.itemsize + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, strides, strict=True))
    if tensor.device == "cpu":
        buffer = memoryview((ctypes.c_char * span).from_address(tensor.pointer))
        return np.ndarray(tensor.shape, dtype, buffer, strides=strides)

    import cupy

    memory = cupy.cuda.UnownedMemory(tensor.pointer, span, None, cupy.cuda.runtime.getDevice())
    return cupy.ndarray(tensor.shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
