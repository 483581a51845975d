"""Turns `--kernel` arguments into files, without running any of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from convprof.errors import InputError
from convprof.shipped import KERNELS_DIR

GROUPS = ("all", "own", "peers")
DEFAULT_GROUPS = ("own", "peers")  # all but the slow peers


@dataclass(frozen=True, slots=True)
class Trees:
    """The folders that hold one side of a gate. They are the same folder for the new side."""

    own: Path
    working: Path  # where the new code lies, and where PYTHONPATH or an editable install may lead


@dataclass(frozen=True, slots=True)
class KernelRef:
    name: str
    path: Path
    typed: str  # the argument that chooses it alone
    groups: tuple[str, ...] = ()  # the groups that brought it in; empty when it was asked for by name
    trees: Trees | None = None  # with these, it shares no module with other kernels, installed libraries aside

    def is_wanted(self, group: str) -> bool:
        """`group` is the smallest that holds the kernel."""
        return not self.groups or "all" in self.groups or group in self.groups


def built_in_names() -> list[str]:
    return sorted(entry.parent.name for entry in KERNELS_DIR.glob("*/__init__.py") if entry.parent.name != "shared")


def select(arguments: Sequence[str]) -> list[KernelRef]:
    chosen: dict[str, KernelRef] = {}
    for ref in (_by_name(argument) for argument in arguments if argument not in GROUPS):
        if chosen.setdefault(ref.name, ref).path != ref.path:
            raise InputError(f"two kernels are called {ref.name}; rename one with --kernel NAME={ref.path}")
    if groups := tuple(group for group in GROUPS if group in (arguments or DEFAULT_GROUPS)):
        for name in built_in_names():
            chosen.setdefault(name, KernelRef(name, KERNELS_DIR / name, name, groups))
    return list(chosen.values())


def _by_name(argument: str) -> KernelRef:
    name, equals, place = argument.partition("=")
    if not equals or Path(argument).exists():
        name, place = "", argument
    elif not name.strip():
        raise InputError(f"--kernel {argument}: there is no name before the =")
    path = KERNELS_DIR / place if place in built_in_names() else Path(place).expanduser().absolute()
    if not place or not path.exists():
        known = [*built_in_names(), *GROUPS]
        guess = "".join(f"did you mean {close}? " for close in get_close_matches(place, known, n=1))
        raise InputError(f"--kernel {argument}: no such kernel or path; {guess}Built in: {', '.join(known)}")
    entry_file(path)
    return KernelRef(name or (path.resolve().name if path.is_dir() else path.stem), path.resolve(), argument)


def entry_file(path: Path) -> Path:
    if not path.is_dir():
        if path.suffix != ".py":
            raise InputError(f"{path}: a kernel is a .py file or a folder; CUDA source needs a .py that builds it")
        return path
    names = ("__init__.py", "kernel.py", f"{path.name}.py")
    modules = sorted(path.glob("*.py"))
    for candidate in [*(path / name for name in names), *(modules if len(modules) == 1 else ())]:
        if candidate.is_file():
            return candidate
    raise InputError(f"{path}: a kernel's folder needs {', '.join(names[:-1])} or {names[-1]}")
