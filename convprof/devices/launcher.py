"""Launches a function of a compiled cubin."""

import ctypes
from collections.abc import Sequence
from functools import cache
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

    handle = _function(binary.path, function, shared_bytes)
    values = [_as_buffer(argument) for argument in arguments]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    shape = (*_three(grid), *_three(block), shared_bytes)

    def launch(stream: int, _alive: object = values) -> None:
        checked(cu.cuLaunchKernel(handle, *shape, stream, ctypes.addressof(pointers), 0))

    if not early:
        return launch
    overlap = cu.CUlaunchAttribute()
    overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ = shape[:6]
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [overlap], 1

    def launch_early(stream: int, _alive: object = values) -> None:
        config.hStream = stream
        checked(cu.cuLaunchKernelEx(config, handle, ctypes.addressof(pointers), 0))

    return launch_early


def in_order(launches: Sequence[Launch]) -> Launch:
    def launch(stream: int) -> None:
        for each in launches:
            each(stream)

    return launches[0] if len(launches) == 1 else launch


def _three(extent: int | Sequence[int]) -> tuple[int, ...]:
    return ((*extent, 1, 1) if isinstance(extent, Sequence) else (extent, 1, 1))[:3]


def _as_buffer(argument: Any) -> Any:
    try:
        raw = memoryview(argument).tobytes()
    except TypeError:
        raise TypeError(f"argument {argument!r} has no C type: pass a ctypes value, such as c_int(...)") from None
    return ctypes.create_string_buffer(raw, len(raw))


@cache
def _module(path: Path) -> Any:
    from cuda.bindings import driver as cu

    return checked(cu.cuModuleLoadData(path.read_bytes()))


@cache
def _function(path: Path, name: str, shared_bytes: int) -> Any:
    from cuda.bindings import driver as cu

    status, handle = cu.cuModuleGetFunction(_module(path), name.encode())
    if int(status):
        raise CudaError(f'{status.name} for function {name}: is it declared extern "C" __global__?')
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if shared_bytes > checked(cu.cuFuncGetAttribute(limit, handle)):
        checked(cu.cuFuncSetAttribute(handle, limit, shared_bytes))
    return handle
