"""Launches a function of a compiled cubin."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from convprof.devices.compiler import Binary
from convprof.devices.device import Launch
from convprof.devices.driver import CudaError, checked


def launcher(
    binary: Binary,
    function: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    arguments: Sequence[Any],
    shared_bytes: int = 0,
    early: bool = False,
) -> Launch:
    """A `launch(stream)` for an `extern "C" __global__` function.

    Each argument is a ctypes value or structure, a NumPy scalar, or `bytes`, and is passed by value. From sm_90, an
    `early` kernel may start before the last one's writes can be seen, and must first call `wait_for_last_kernel`.
    """
    from cuda.bindings import driver as cu

    handle = _function(int(checked(cu.cuCtxGetCurrent())), binary.path, function, shared_bytes)
    return KernelLaunch(handle, (*_three(grid), *_three(block), shared_bytes), [*map(_as_bytes, arguments)], early)


class KernelLaunch:
    """`words` holds the arguments, each from a whole word. The driver reads them at every launch."""

    def __init__(self, handle: Any, shape: tuple[int, ...], arguments: Sequence[bytes], early: bool) -> None:
        from cuda.bindings import driver as cu

        self.identity = (int(handle), shape, early)
        padded = [argument + bytes(-len(argument) % 8) for argument in arguments]
        *starts, size = accumulate(map(len, padded), initial=0)
        self.words = (ctypes.c_uint64 * (size // 8)).from_buffer_copy(b"".join(padded))
        self._pointers = (ctypes.c_void_p * len(starts))(*(ctypes.addressof(self.words) + start for start in starts))
        self._handle, self._address, self._launch = handle, ctypes.addressof(self._pointers), cu.cuLaunchKernelEx
        config = self._config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = shape[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = shape[3:]
        self._stream = 0
        if early:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1

    def __call__(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        result = self._launch(self._config, self._handle, self._address, 0)
        if result[0]:
            checked(result)


@dataclass(frozen=True, slots=True)
class InOrder:
    launches: tuple[Launch, ...]

    def __call__(self, stream: int) -> None:
        for launch in self.launches:
            launch(stream)


def in_order(launches: Sequence[Launch]) -> Launch:
    return launches[0] if len(launches) == 1 else InOrder(tuple(launches))


def _three(extent: int | Sequence[int]) -> tuple[int, ...]:
    return ((*extent, 1, 1) if isinstance(extent, Sequence) else (extent, 1, 1))[:3]


def _as_bytes(argument: Any) -> bytes:
    try:
        return memoryview(argument).tobytes()
    except TypeError:
        raise TypeError(f"argument {argument!r} has no C type: pass a ctypes value, such as c_int(...)") from None


@cache
def _module(_context: int, path: Path) -> Any:
    from cuda.bindings import driver as cu

    return checked(cu.cuModuleLoadData(path.read_bytes()))


@cache
def _function(context: int, path: Path, name: str, shared_bytes: int) -> Any:
    from cuda.bindings import driver as cu

    status, handle = cu.cuModuleGetFunction(_module(context, path), name.encode())
    if int(status):
        raise CudaError(f'{status.name} for function {name}: is it declared extern "C" __global__?')
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if shared_bytes > checked(cu.cuFuncGetAttribute(limit, handle)):
        checked(cu.cuFuncSetAttribute(handle, limit, shared_bytes))
    return handle
