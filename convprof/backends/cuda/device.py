"""A GPU: CuPy for its memory and arrays, the driver for graphs and events."""

import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import cupy
from cuda.bindings import driver as cu

from convprof.backends.cuda import graphs
from convprof.backends.cuda.ceilings import with_ceilings
from convprof.backends.cuda.compilers import nvrtc_version
from convprof.backends.cuda.driver import checked
from convprof.backends.cuda.nvml import Sensors
from convprof.backends.device import Array, Device, Launch, Replay
from convprof.backends.discovery import gpu_uuid
from convprof.backends.target import Target, arch_name, older_target
from convprof.store.case import Conditions
from convprof.store.header import RUNNING_OLDER_CODE, Machine
from convprof.store.roofline import peak_tflops

# This takes one pass and no temporaries. Non-negative doubles sort as their bits do, with NaNs last.
_raise_worst_share = cupy.ElementwiseKernel(
    "raw float64 table, T code, float64 expected, float64 bound",
    "raw uint64 worst",
    """
    unsigned long long bits = __double_as_longlong((table[code] - expected) / bound) & ~(1ull << 63);
    if (bits > worst[0]) atomicMax(&worst[0], bits);
    """,
    "worst_share",
)
_flag_difference = cupy.ElementwiseKernel(
    "T found, T expected", "raw int32 flag", "if (found != expected) flag[0] = 1", "flag_difference"
)


def describe(index: int) -> tuple[Target, Machine, Sensors]:
    """Reads a GPU's properties without making it the current device."""
    device = cupy.cuda.Device(index)
    sensors = Sensors(device.pci_bus_id, gpu_uuid(index))
    handle = checked(cu.cuDeviceGet(index))

    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute(key, handle)))

    target = Target(
        "cuda",
        arch_name(int(device.compute_capability)),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )
    sm_clock_mhz = max(attribute("CLOCK_RATE") // 1000, sensors.max_sm_clock_mhz() or 0)
    memory_clock_mhz = attribute("MEMORY_CLOCK_RATE") // 1000
    cuda_version = checked(cu.cuDriverGetVersion())
    model = checked(cu.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
    machine = Machine(
        device=model,
        kind="cuda",
        arch=target.arch,
        sm_count=target.sm_count,
        memory_bytes=checked(cu.cuDeviceTotalMem(handle)),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        max_sm_clock_mhz=sm_clock_mhz,
        memory_clock_mhz=memory_clock_mhz,
        power_limit_w=sensors.power_limit_w(),
        bandwidth_gbps=round(2 * memory_clock_mhz * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8e3, 1),
        peak_tflops=peak_tflops(target.capability, target.sm_count, sm_clock_mhz, model),
        driver=sensors.driver_version(),
        libraries={
            "python": platform.python_version(),
            "cuda": f"{cuda_version // 1000}.{cuda_version % 1000 // 10}",
            "nvrtc": nvrtc_version(),
            "cupy": cupy.__version__,
        },
    )
    return target, machine, sensors


class CudaDevice(Device):
    xp = cupy
    slice_elements = 1 << 26

    def __init__(self, index: int, arch: str = "") -> None:
        self._device = cupy.cuda.Device(index)
        self._device.use()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self.enter_thread()
        self.stream = self._stream.ptr
        self.target, machine, self._sensors = describe(index)
        self.target = older_target(self.target, arch) if arch else self.target
        self.machine = with_ceilings(machine)
        if self.target.through_ptx:
            self.machine = replace(self.machine, device=f"{machine.device}{RUNNING_OLDER_CODE.format(arch)}", arch=arch)
        self._flag = cupy.zeros(1, "int32")

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def to_host(self, array: Array) -> Array:
        return array.get()

    def free_bytes(self) -> int:
        return int(self._device.mem_info[0] + cupy.get_default_memory_pool().free_bytes())

    def synchronize(self) -> None:
        checked(cu.cuCtxSynchronize())

    def record(self, calls: Sequence[Launch]) -> Replay:
        return graphs.record(calls, self.stream)

    def time_us(self, replays: Sequence[Replay], lead: Replay | None) -> list[float]:
        return graphs.time_us(replays, lead, self.stream)

    def worst_share(self, table: Array, codes: Array, expected: Array, bound: Array | float) -> float:
        worst = cupy.zeros(1, "uint64")
        _raise_worst_share(table, codes, expected, bound, worst)
        return float(worst.get().view("float64")[0])

    def differs(self, found: Array, expected: Array) -> bool:
        _flag_difference(found, expected, self._flag)
        if differs := bool(self._flag.get()[0]):
            self._flag.fill(0)
        return differs

    def enter_thread(self) -> None:
        self._device.use()
        # `use()` would last only until the next `with stream:` block ends, and CuPy's own `get` has one.
        self._stream.__enter__()

    def private_memory(self) -> Callable[[], AbstractContextManager[object]]:
        # A graph keeps writing to the temporaries of its capture, so they must not return to the shared pool.
        return partial(cupy.cuda.using_allocator, cupy.cuda.MemoryPool().malloc)

    def conditions(self) -> Conditions | None:
        return self._sensors.conditions()
