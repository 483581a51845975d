"""What a kernel may know about a device, as plain data, and what each architecture can reach."""

import re
from dataclasses import dataclass

from convprof.errors import InputError
from convprof.problems.problem import Problem
from convprof.results.header import Machine


@dataclass(frozen=True, slots=True)
class Target:
    kind: str  # "cpu" or "cuda"
    arch: str  # "sm_90a", or the CPU's instruction set
    sm_count: int = 0
    shared_bytes: int = 0  # the most that one block may ask for

    @property
    def capability(self) -> int:
        """90 for sm_90a; 0 on the CPU."""
        return int(self.arch[3:].rstrip("af")) if self.kind == "cuda" else 0

    @property
    def starts_early(self) -> bool:
        """Whether `launcher` may be given `early`."""
        return self.capability >= 90


# SM count and shared memory (KiB) of a typical card, for building with no GPU at hand.
_TYPICAL = {70: (80, 96), 75: (40, 64), 80: (108, 163), 86: (84, 99), 89: (142, 99), 90: (132, 227), 100: (148, 227)}

# Dense FLOPs per clock and SM. Left out where cards of one architecture differ, or the rate is not known.
_FLOPS_PER_CLOCK = {
    70: {"fp64": 64, "fp32": 128, "tf32": 128, "fp16": 1024},
    75: {"fp32": 128, "tf32": 128, "fp16": 1024, "int8": 2048},
    80: {"fp64": 128, "fp32": 128, "tf32": 1024, "fp16": 2048, "bf16": 2048, "int8": 4096},
    90: {"fp64": 256, "fp32": 256, "tf32": 2048, "fp16": 4096, "bf16": 4096}
    | dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "int8"), 8192),
}


def arch_name(capability: int) -> str:
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def typical_target(arch: str) -> Target:
    found = re.fullmatch(r"sm_([0-9]{2,3})[af]?", arch)
    if not found:
        raise InputError(f"--arch {arch}: expected a name such as sm_80 or sm_90a")
    sm_count, shared_kib = _TYPICAL.get(int(found[1]), (100, 99))
    return Target("cuda", arch, sm_count, shared_kib * 1024)


def peak_tflops(target: Target, clock_mhz: int) -> dict[str, float]:
    rates = _FLOPS_PER_CLOCK.get(target.capability, {})
    return {dtype: round(rate * target.sm_count * clock_mhz / 1e6, 1) for dtype, rate in rates.items()}


def floor(problem: Problem, machine: Machine) -> tuple[float, str] | tuple[None, None]:
    """The least time in microseconds, and whether "compute" or "memory" sets it."""
    peak = machine.peak_tflops.get(problem.dtype)
    if not peak or not machine.bandwidth_gbps:
        return None, None
    return max((problem.flops / peak / 1e6, "compute"), (problem.bytes / machine.bandwidth_gbps / 1e3, "memory"))
