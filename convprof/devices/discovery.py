"""Finds GPUs with the driver alone, and opens the device that the user asked for."""

import ctypes
import re
import uuid
from pathlib import Path

from convprof.devices.device import Device
from convprof.errors import InputError

_NO_GPU_ERRORS = (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE


def install_hint(extra: str) -> str:
    return f"in a convprof checkout, run: pip install '.[{extra}]'"


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def has_driver() -> bool:
    return _driver() is not None


def cuda_extra() -> str:
    """The extra that suits this machine's driver."""
    version = ctypes.c_int(13000)
    if driver := _driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    return "cu12" if 0 < version.value < 13000 else "cu13"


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
    """As nvidia-smi -L shows it. Unlike the index, it is the same in every process and after a restart."""
    driver, handle, raw = _driver(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if not driver or index >= gpu_count():
        raise InputError(f"there is no GPU cuda:{index} here; check nvidia-smi, or pass --device cpu")
    if status := driver.cuDeviceGet(ctypes.byref(handle), index) or driver.cuDeviceGetUuid_v2(raw, handle):
        raise InputError(f"the NVIDIA driver cannot identify cuda:{index} (error {status}): check nvidia-smi")
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


def open_device(name: str) -> Device:
    found = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", name)
    if not found:
        raise InputError(f"--device {name}: expected auto, cpu, cuda or cuda:N")
    count = 0 if name == "cpu" else gpu_count()
    if name in ("auto", "cpu") and not count:
        from convprof.devices.cpu import CpuDevice

        return CpuDevice()
    index = int(found[1] or 0)
    if index >= count:
        fix = f"the last is cuda:{count - 1}" if count else "check nvidia-smi, or pass --device cpu"
        raise InputError(f"--device {name}: there is no such GPU here; {fix}")
    try:
        from convprof.devices.cuda import CudaDevice

        return CudaDevice(index)
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).strip().split("\n")[0]
        raise InputError(f"the GPU cannot be used ({cause}); {install_hint(cuda_extra())}") from error
