"""Finds GPUs through the driver alone, and loads a device or an optional library only when it is asked for."""

import ctypes
import re
import uuid
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from convprof.backends.cuda.cache import CompileError
from convprof.backends.device import Device
from convprof.errors import InputError

if TYPE_CHECKING:
    from convprof.backends.pytorch import Flag

_NO_GPU_ERRORS = (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_OLDEST_FOR_CUDA_13 = 75
_CUDA_DEPENDENT_EXTRAS = ("torch", "cutlass", "nvrtc")  # alone, these extras bring CUDA 13's packages
_PACKAGES_BY_EXTRA = {
    "cu13": ("cupy-cuda13x", "nvidia-cudnn-cu13", "nvidia-cuda-runtime"),
    "cu12": ("cupy-cuda12x", "nvidia-cudnn-cu12", "nvidia-cuda-runtime-cu12"),
}


def install_hint(extra: str) -> str:
    """The pip command for an extra. It keeps to the installed CUDA version, as 12 and 13 overwrite each other."""
    if extra in _CUDA_DEPENDENT_EXTRAS and cuda_extra() == "cu12":
        extra = f"cu12,{extra}"
    is_other_cuda = extra.startswith("cu12") and _installed_extra() == "cu13"
    place = "a convprof checkout and a new virtual environment" if is_other_cuda else "a convprof checkout"
    return f"in {place}, run: pip install '.[{extra}]'"


def _installed_extra() -> str | None:
    found = (
        extra for extra, names in _PACKAGES_BY_EXTRA.items() for name in names if any(metadata.distributions(name=name))
    )
    return next(found, None)


@cache
def torch_flags() -> "Mapping[tuple[str, str], Flag]":
    """PyTorch's ("cudnn", "benchmark") flag, and its `fp32_precision` flags by backend and operation."""
    from convprof.backends.pytorch import FLAGS

    return FLAGS


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def has_driver() -> bool:
    return _driver() is not None


def driver_cuda_version() -> int:
    """The latest CUDA that the driver runs, such as 12020 for 12.2, or 0 with no driver."""
    version = ctypes.c_int()
    if driver := _driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def cuda_extra() -> str:
    """The extra that suits this machine's driver and GPUs, and the CUDA packages that are installed."""
    return "cu12" if _why_not_cuda_13() else _installed_extra() or "cu13"


def _why_not_cuda_13(index: int | None = None) -> str | None:
    """Why CUDA 13 cannot run this GPU, or one of them if none is named."""
    if not (driver := _driver()):
        return None
    if 0 < driver_cuda_version() < 13000:
        return "CUDA 13 needs driver 580 or later"
    count = ctypes.c_int()
    if not driver.cuInit(0):
        driver.cuDeviceGetCount(ctypes.byref(count))
    for each in range(count.value) if index is None else [index]:
        handle, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(handle), each)
        for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
            driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, handle)
        if 0 < (capability := 10 * major.value + minor.value) < _OLDEST_FOR_CUDA_13:
            return f"CUDA 13 dropped sm_{capability}"
    return None


def gpu_count() -> int:
    """How many GPUs there are. One that is there but cannot be used is an error."""
    driver = _driver()
    if driver is None:
        if any(Path("/dev").glob("nvidia[0-9]*")):
            raise InputError("there is a GPU, but no libcuda.so.1: install the NVIDIA driver, or pass --device cpu")
        return 0
    status = driver.cuInit(0)
    if status in _NO_GPU_ERRORS:
        return 0
    if status:
        raise InputError(f"the NVIDIA driver does not start (error {status}): check nvidia-smi, or pass --device cpu")
    count = ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def gpu_uuid(index: int) -> str:
    """The UUID that nvidia-smi -L shows. Unlike the index, it is the same in every process and after a restart."""
    driver, handle, raw = _driver(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if not driver or index >= gpu_count():
        raise InputError(f"there is no GPU cuda:{index} here; check nvidia-smi, or pass --device cpu")
    if status := driver.cuDeviceGet(ctypes.byref(handle), index) or driver.cuDeviceGetUuid_v2(raw, handle):
        raise InputError(f"the NVIDIA driver cannot identify cuda:{index} (error {status}): check nvidia-smi")
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


def open_device(name: str) -> Device:
    """A name that ends in @ARCH opens a GPU for the code of that older architecture."""
    name, _, arch = name.partition("@")
    found = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", name)
    if not found:
        raise InputError(f"--device {name}: expected auto, cpu, cuda or cuda:N")
    count = 0 if name == "cpu" else gpu_count()
    if arch and not count:
        raise InputError(f"--arch {arch} needs a GPU to run on; convprof build --arch {arch} compiles without one")
    if name in ("auto", "cpu") and not count:
        from convprof.backends.cpu import CpuDevice

        return CpuDevice()
    index = int(found[1] or 0)
    if index >= count:
        fix = f"the last is cuda:{count - 1}" if count else "check nvidia-smi, or pass --device cpu"
        raise InputError(f"--device {name}: there is no such GPU here; {fix}")
    if (obstacle := _why_not_cuda_13(index)) and any(metadata.distributions(name="cupy-cuda13x")):
        raise InputError(f"the GPU cannot be used ({obstacle}); {install_hint('cu12')}")
    try:
        from convprof.backends.cuda.device import CudaDevice

        return CudaDevice(index, arch)
    except (ImportError, RuntimeError, OSError, CompileError) as error:
        cause = str(error).strip().split("\n")[0]
        raise InputError(f"the GPU cannot be used ({cause}); {install_hint(cuda_extra())}") from error
