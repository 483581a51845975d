"""NumPy on the CPU and CuPy on a GPU. They also stand in for any other library, through DLPack."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import numpy as np

from convprof.api.libraries import Held, Library, dtype_named
from convprof.api.places import cpu, gpu
from convprof.errors import MismatchError
from convprof.kernel.arrays import numpy_dtype
from convprof.problems.problem import Axes

_CACHE_LINE = 64


def _held(library: Library, xp: Any, name: str, tensor: Any) -> Held:
    try:
        array = xp.asarray(tensor) if isinstance(tensor, xp.ndarray) else xp.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError) as error:
        raise MismatchError(f"{name} cannot be read through DLPack: {error}") from None
    # A stride of part of an element becomes one that no packed tensor has.
    strides = tuple(-1 if stride % array.itemsize else stride // array.itemsize for stride in array.strides)
    is_writable = xp is not np or bool(array.flags.writeable)
    return Held(library, array, array.shape, strides, dtype_named(name, array.dtype), is_writable)


class NumPy(Library):
    def __init__(self) -> None:
        super().__init__(cpu())

    def hold(self, name: str, tensor: Any) -> Held:
        return _held(self, np, name, tensor)

    def empty(self, shape: Axes, strides: Axes, dtype: str) -> Any:
        element = numpy_dtype(dtype)
        raw = np.empty(prod(shape) * element.itemsize + _CACHE_LINE, "uint8")
        in_bytes = tuple(stride * element.itemsize for stride in strides)
        return np.ndarray(shape, element, raw, -raw.ctypes.data % _CACHE_LINE, in_bytes)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)


class CuPy(Library):
    def __init__(self, index: int) -> None:
        self._gpu, self._index = gpu(index), index
        super().__init__(self._gpu)
        import cupy

        self._cupy = cupy
        self._captured: list[Any] = []

    def hold(self, name: str, tensor: Any) -> Held:
        if isinstance(tensor, self._cupy.ndarray) and self._is_current():
            return _held(self, self._cupy, name, tensor)
        with self._cupy.cuda.Device(self._index):
            return _held(self, self._cupy, name, tensor)

    def empty(self, shape: Axes, strides: Axes, dtype: str) -> Any:
        element = numpy_dtype(dtype)
        memory = self._allocate(prod(shape) * element.itemsize, self.current_stream())
        return self._cupy.ndarray(shape, element, memory, [stride * element.itemsize for stride in strides])

    def with_scratch(self, size_bytes: int, stream: int, call: Callable[..., None], *arguments: Any) -> None:
        memory = self._allocate(size_bytes, stream)
        call(memory.ptr, *arguments)

    def _allocate(self, size_bytes: int, stream: int) -> Any:
        if not self._is_current():
            with self._cupy.cuda.Device(self._index):
                return self._allocate(size_bytes, stream)
        memory = self._cupy.cuda.alloc(size_bytes)
        if stream and self._gpu.is_capturing(stream):
            self._captured.append(memory)  # CuPy's pool would hand it out again while the graph still uses it
        return memory

    def address(self, array: Any) -> int:
        address: int = array.data.ptr
        return address

    def signature(self, tensor: Any) -> Hashable:
        if type(tensor) is not self._cupy.ndarray:
            return None
        return tensor.shape, tensor.strides, tensor.dtype, tensor.data.device_id

    def current_stream(self) -> int:
        stream: int = self._cupy.cuda.get_current_stream(self._index).ptr
        return stream

    def on(self, stream: int) -> AbstractContextManager[object]:
        return (
            nullcontext() if stream == self.current_stream() and self._is_current() else self._gpu.as_in_a_run(stream)
        )

    def _is_current(self) -> bool:
        return bool(self._cupy.cuda.runtime.getDevice() == self._index)
