"""What a kernel may know about a device, as plain data."""

import re
from dataclasses import dataclass, replace

from convprof.errors import InputError
from convprof.text import notice


@dataclass(frozen=True, slots=True)
class Target:
    kind: str  # "cpu" or "cuda"
    arch: str  # "sm_90a", or the CPU's instruction set
    sm_count: int = 0
    shared_bytes: int = 0  # the most that one block may ask for
    through_ptx: bool = False  # the GPU is newer than `arch`, and its driver compiles that architecture's PTX

    @property
    def capability(self) -> int:
        """90 for sm_90a; 0 on the CPU."""
        return int(self.arch[3:].rstrip("af")) if self.kind == "cuda" else 0

    @property
    def starts_early(self) -> bool:
        """Whether the GPU has programmatic dependent launch, which `launcher` uses when given `early`."""
        return self.capability >= 90


# The SM count of a typical card, and the most shared memory (KiB) of a block, for building with no GPU at hand.
_TYPICAL = {
    70: (80, 96),
    72: (8, 96),
    75: (40, 64),
    80: (108, 163),
    86: (84, 99),
    87: (16, 163),
    89: (142, 99),
    90: (132, 227),
    100: (148, 227),
    103: (148, 227),
    110: (20, 227),
    120: (170, 99),
    121: (48, 99),
}
_ASSUMED = (100, 48)  # every architecture gives a block that much


def arch_name(capability: int) -> str:
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def older_target(card: Target, arch: str) -> Target:
    """The card as it runs the code of an older architecture, within that one's shared memory."""
    older = typical_target(arch)
    if older.capability == card.capability:
        return card
    if older.capability > card.capability or not arch[-1].isdigit():
        raise InputError(f"--arch {arch}: this GPU is {card.arch}, and can also run only older, plain architectures")
    return replace(card, arch=arch, shared_bytes=min(card.shared_bytes, older.shared_bytes), through_ptx=True)


def typical_target(arch: str) -> Target:
    found = re.fullmatch(r"sm_([0-9]{2,3})[af]?", arch)
    if not found:
        raise InputError(f"--arch {arch}: expected a name such as sm_80 or sm_90a")
    sm_count, shared_kib = _TYPICAL.get(int(found[1]), _ASSUMED)
    if int(found[1]) not in _TYPICAL:
        notice(f"the limits of {arch} are not known; assuming {sm_count} SMs and {shared_kib} KiB of shared memory")
    return Target("cuda", arch, sm_count, shared_kib * 1024)
