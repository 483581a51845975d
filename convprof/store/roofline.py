"""The peak rates of GPUs, and the floor that they set for a problem's time. Runs store both."""

import re
from dataclasses import replace

from convprof.problems.problem import Problem
from convprof.store.header import Machine

_EIGHT_BITS = ("fp8_e4m3", "fp8_e5m2", "int8")

# Dense FLOPs per clock and SM, with fp32 accumulators. Left out where most cards of one architecture differ.
_FLOPS_PER_CLOCK = {
    70: {"fp64": 64, "fp32": 128, "tf32": 128, "fp16": 1024},
    75: {"fp32": 128, "tf32": 128, "fp16": 1024, "int8": 2048},
    80: {"fp64": 128, "fp32": 128, "tf32": 1024, "fp16": 2048, "bf16": 2048, "int8": 4096},
    90: {"fp64": 256, "fp32": 256, "tf32": 2048, "fp16": 4096, "bf16": 4096} | dict.fromkeys(_EIGHT_BITS, 8192),
}
# The models that are sold with lower rates than their architecture's. A rate of 0 is not known.
_CUT_DOWN = (
    (75, r"GeForce RTX", {"fp16": 512}),
    (75, r"GTX|\bMX\d|\bT\d{3,4}\b", {"fp16": 0, "int8": 0}),
    (90, r"\bH800\b", {"fp64": 0}),
    (90, r"\bH20\b", {"fp64": 0, "tf32": 512, "fp16": 1024, "bf16": 1024} | dict.fromkeys(_EIGHT_BITS, 2048)),
)

# The SMs, the top clock (MHz) and the bandwidth (GB/s) of common models, for a GPU that is known only by its name.
_DATA_SHEETS = {
    r"\bV100-SXM2": (80, 1530, 900.0),
    r"\bV100-PCIE": (80, 1380, 900.0),
    r"\bT4\b": (40, 1590, 320.0),
    r"\bA100-(SXM4|PCIE)-40GB": (108, 1410, 1555.0),
    r"\bA100 80GB PCIe": (108, 1410, 1935.0),
    r"\bA100-SXM4-80GB": (108, 1410, 2039.0),
    r"\bH100 80GB HBM3": (132, 1980, 3352.3),
    r"\bH200$": (132, 1980, 4800.0),
}

# The plausible range of a measured rate over its peak. An H100 reaches 0.74 in a 16-bit GEMM, and 0.9 in a copy.
_LEAST_SHARE, _MOST_SHARE = 0.3, 1.1


def peak_tflops(capability: int, sm_count: int, clock_mhz: int, model: str = "") -> dict[str, float]:
    """The data sheet's dense rates by dtype, where they are known."""
    rates = _FLOPS_PER_CLOCK.get(capability, {})
    for cut_capability, pattern, lower in _CUT_DOWN:
        if cut_capability == capability and re.search(pattern, model):
            rates = rates | lower
    return {dtype: round(rate * sm_count * clock_mhz / 1e6, 1) for dtype, rate in rates.items() if rate}


def with_data_sheet(machine: Machine) -> Machine:
    """Adds the peak rates of a model that is listed here. A MIG slice has fewer SMs, and gets none."""
    for pattern, (sm_count, clock_mhz, gbps) in _DATA_SHEETS.items():
        if re.search(pattern, machine.device) and machine.sm_count in (None, sm_count) and "MIG" not in machine.device:
            peaks = peak_tflops(machine.capability, sm_count, clock_mhz, machine.device)
            return replace(
                machine, sm_count=sm_count, max_sm_clock_mhz=clock_mhz, bandwidth_gbps=gbps, peak_tflops=peaks
            )
    return machine


def refutes(measured: float | None, peak: float | None) -> bool:
    """Whether both rates are known, and the measured one is implausible for a card with that peak."""
    return bool(measured and peak and not _LEAST_SHARE <= measured / peak <= _MOST_SHARE)


def floor(problem: Problem, machine: Machine) -> tuple[float, str] | tuple[None, None]:
    """The least time in microseconds, and whether "compute" or "memory" sets it.

    It uses the data sheet's peaks. A measured rate replaces a peak that is unknown or implausible.
    """
    tflops = _trusted(machine.peak_tflops.get(problem.dtype), machine.measured_tflops.get(problem.dtype))
    return _roofline(problem, tflops, _trusted(machine.bandwidth_gbps, machine.measured_bandwidth_gbps))


def least_plausible_us(problem: Problem, machine: Machine) -> float | None:
    """A time under this deserves a warning. fp32 may be split for tensor cores, but is then no faster than tf32."""
    dtypes = (problem.dtype, "tf32") if problem.dtype == "fp32" else (problem.dtype,)
    return min(filter(None, (floor(replace(problem, dtype=each), machine)[0] for each in dtypes)), default=None)


def measured_floor(problem: Problem, machine: Machine) -> float | None:
    """The time in microseconds at the rates that a copy and a matrix product reached. A kernel may slightly beat it."""
    return _roofline(problem, machine.measured_tflops.get(problem.dtype), machine.measured_bandwidth_gbps)[0]


def _trusted(peak: float | None, measured: float | None) -> float | None:
    return measured if not peak or refutes(measured, peak) else peak


def _roofline(problem: Problem, tflops: float | None, gbps: float | None) -> tuple[float, str] | tuple[None, None]:
    if not tflops or not gbps:
        return None, None
    return max((problem.flops / tflops / 1e6, "compute"), (problem.bytes / gbps / 1e3, "memory"))
