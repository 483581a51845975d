"""The header of a new run, and whether a stored run may be continued under it."""

import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import fields, replace
from datetime import UTC, datetime
from pathlib import Path

from convprof import __version__
from convprof.errors import InputError
from convprof.measure.supervisor import Supervisor
from convprof.results.header import Header, KernelInfo, Settings


def make_header(supervisor: Supervisor, settings: Settings, arguments: Sequence[str]) -> Header:
    kernels = supervisor.kernels.values()
    libraries = dict(supervisor.machine.libraries)
    for kernel in kernels:
        libraries.update(kernel.versions)
    return Header(
        convprof=__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=shlex.join(["convprof", *arguments]),
        git_revision=_git_revision(),
        machine=replace(supervisor.machine, libraries=libraries),
        settings=settings,
        kernels=tuple(KernelInfo(kernel.name, kernel.peer, kernel.source_hash) for kernel in kernels),
    )


def _git_revision() -> str | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout.strip()

    try:
        return git("rev-parse", "HEAD") + ("-dirty" if git("status", "--porcelain", "--untracked-files=no") else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def require_same_conditions(path: Path, stored: Header, now: Header) -> None:
    """One header speaks for every case of a run."""
    pairs: list[tuple[str, object, object]] = [
        ("device", stored.machine.device, now.machine.device),
        ("driver", stored.machine.driver, now.machine.driver),
    ]
    pairs += [
        (name, version, now.machine.libraries.get(name, version)) for name, version in stored.machine.libraries.items()
    ]
    pairs += [
        (each.name, getattr(stored.settings, each.name), getattr(now.settings, each.name)) for each in fields(Settings)
    ]
    changes = [f"{name} was {before}, and is now {after}" for name, before, after in pairs if before != after]
    hashes = {kernel.name: kernel.source_hash for kernel in stored.kernels}
    for kernel in now.kernels:
        if kernel.name not in hashes:
            changes.append(f"kernel {kernel.name} was not part of it")
        elif kernel.source_hash != hashes[kernel.name]:
            changes.append(f"the source of kernel {kernel.name} has changed")
    if changes:
        raise InputError(f"cannot resume {path}: {'; '.join(changes)}. Write a new run with -o, or use --force")
