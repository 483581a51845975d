"""The first record of a run: what ran, with which settings and on which machine."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

RUNNING_OLDER_CODE = " running {} code"  # ends the name of a device under `run --arch`


@dataclass(frozen=True, slots=True)
class Machine:
    device: str  # the model, such as "NVIDIA H100 80GB HBM3"
    kind: str  # "cpu" or "cuda"
    arch: str  # "sm_90a", or the CPU's instruction set
    sm_count: int | None = None
    memory_bytes: int | None = None
    l2_bytes: int | None = None
    max_sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    power_limit_w: float | None = None
    bandwidth_gbps: float | None = None
    peak_tflops: Mapping[str, float] = field(default_factory=dict)  # by dtype; empty when unknown
    driver: str | None = None
    libraries: Mapping[str, str] = field(default_factory=dict)  # versions by name
    # What a copy and a dense matrix product reached. They vary a little, so they do not tell two machines apart.
    measured_bandwidth_gbps: float | None = field(default=None, compare=False)
    measured_tflops: Mapping[str, float] = field(default_factory=dict, compare=False)  # by dtype

    @property
    def capability(self) -> int:
        """90 for sm_90a; 0 on the CPU, and if it is not known."""
        found = re.fullmatch(r"sm_([0-9]{2,3})[a-z]?", self.arch)
        return int(found[1]) if found else 0


@dataclass(frozen=True, slots=True)
class Settings:
    """The options that decide what a case's numbers mean."""

    seed: int = 0
    tune: str = "quick"
    pinned: Mapping[str, str] = field(default_factory=dict)  # --config, as typed
    cache: str = "cold"
    sustained: bool = False
    check_only: bool = False


@dataclass(frozen=True, slots=True)
class KernelInfo:
    name: str
    peer: bool
    source_hash: str


@dataclass(frozen=True, slots=True)
class Header:
    convprof: str  # the release that wrote it
    created: str  # ISO 8601, UTC
    command: str
    git_revision: str | None  # of the working directory, with "-dirty" when it has changes
    machine: Machine
    settings: Settings
    kernels: tuple[KernelInfo, ...]
    other_machines: tuple[Machine, ...] = ()  # one for each further device model
    shard: str | None = None  # "I/N"
    imported_from: str | None = None  # the other profiler that measured it
    functions_hash: str | None = None  # of the --functions file

    @property
    def timing(self) -> str:
        """The timing mode, in words. Only times of the same mode can be compared."""
        if self.imported_from:
            return f"imported from {self.imported_from}"
        return "sustained" if self.settings.sustained else "bursts"

    @property
    def machines(self) -> tuple[Machine, ...]:
        return self.machine, *self.other_machines

    def on(self, device: str) -> "Header":
        """The header as if only that device model had run. An unknown model gives the first machine."""
        machine = next((machine for machine in self.machines if machine.device == device), self.machine)
        return replace(self, machine=machine, other_machines=())


def machine_changes(old: Machine, new: Machine) -> list[str]:
    libraries = [(name, version, new.libraries.get(name, version)) for name, version in old.libraries.items()]
    return _changes([("device", old.device, new.device), ("driver", old.driver, new.driver), *libraries])


def setting_changes(old: Header, new: Header) -> list[str]:
    """Describes the options that differ, and the kernels in both runs whose source differs."""
    names = [each.name for each in fields(Settings)]
    changes = _changes((name, getattr(old.settings, name), getattr(new.settings, name)) for name in names)
    if old.functions_hash and new.functions_hash not in (None, old.functions_hash):
        changes.append("the --functions file has changed")
    hashes = {kernel.name: kernel.source_hash for kernel in old.kernels}
    changed = [kernel.name for kernel in new.kernels if hashes.get(kernel.name) not in (None, kernel.source_hash)]
    return changes + [f"the source of kernel {name} has changed" for name in changed]


def joined(headers: Sequence[Header]) -> Header:
    """Returns the first header, extended by the device models, libraries, kernels and functions of the others."""
    machines: dict[str, Machine] = {}
    for machine in (machine for header in headers for machine in header.machines):
        known = machines.get(machine.device, machine)
        machines[machine.device] = replace(known, libraries={**machine.libraries, **known.libraries})
    kernels = {kernel.name: kernel for header in headers for kernel in header.kernels}
    first, *others = machines.values()
    whole = replace(headers[0], machine=first, other_machines=tuple(others), kernels=tuple(kernels.values()))
    return replace(whole, functions_hash=next(filter(None, (each.functions_hash for each in headers)), None))


def _changes(facts: Iterable[tuple[str, object, object]]) -> list[str]:
    return [f"{name} was {before}, and is now {after}" for name, before, after in facts if before != after]
