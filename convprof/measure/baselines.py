"""Finds the old code of each kernel that a gate measures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from convprof.errors import InputError
from convprof.kernel.catalog import KernelRef, entry_file
from convprof.measure.revisions import commit_of, export, repository_of
from convprof.shipped import KERNELS_DIR


def base_name(name: str) -> str:
    return f"{name}@base"


def base_refs(refs: Sequence[KernelRef], base: str, scratch: Path) -> list[KernelRef]:
    """A kernel that only a group brought in may have no old code. A revision is exported under `scratch`."""
    if not base:
        raise InputError("--base is empty; give a git revision or a path")
    if taken := {ref.name for ref in refs} & {base_name(ref.name) for ref in refs}:
        raise InputError(f"the gate needs the name {min(taken)} for old code; rename yours with --kernel NAME=PATH")
    path = Path(base).expanduser()
    found = _under_path(refs, path.resolve()) if path.exists() else _at_revision(refs, base, scratch)
    olds = [KernelRef(base_name(ref.name), place, str(place), ref.groups) for ref, place in found]
    for old in olds:
        entry_file(old.path)
    if not olds:
        raise InputError(f"--base {base} holds none of those kernels")
    return olds


def _under_path(refs: Sequence[KernelRef], base: Path) -> Iterator[tuple[KernelRef, Path]]:
    """`base` is the old kernel itself, or a copy of any folder above it."""
    for ref in refs:
        parts = ref.path.parts
        places = (base.joinpath(*parts[start:]) for start in range(1, len(parts)))
        if place := next((each for each in places if each.exists()), None):
            yield ref, place
        elif len(refs) == 1:
            yield ref, base
        elif not ref.groups:
            raise InputError(f"--base {base} has no {ref.path.name}; for several kernels, name a folder that has all")


def _at_revision(refs: Sequence[KernelRef], revision: str, scratch: Path) -> Iterator[tuple[KernelRef, Path]]:
    by_repository: dict[Path, list[KernelRef]] = defaultdict(list)
    for ref in refs:
        if ref.path.is_relative_to(KERNELS_DIR) and KERNELS_DIR.parent.name == "_shipped":
            raise InputError(
                f"--base {revision} is not a path, and {ref.name} came with the installed convprof, which has no git "
                f"history; in a checkout use --kernel kernels/{ref.path.name}, or give --base the old kernel's folder"
            )
        by_repository[repository_of(ref.path).resolve()].append(ref)
    for index, (repository, members) in enumerate(by_repository.items()):
        commit, copy = commit_of(repository, revision), scratch / str(index) / repository.name
        folders = [(ref.path if ref.path.is_dir() else ref.path.parent).relative_to(repository) for ref in members]
        export(repository, commit, copy, folders)
        for ref in members:
            inner = ref.path.relative_to(repository)
            if (copy / inner).exists():
                yield ref, copy / inner
            elif not ref.groups:
                raise InputError(
                    f"{inner} does not exist at {revision} ({commit[:10]}), so there is no old {ref.name} to compare "
                    "with; check a new kernel with convprof run, or give --base the path of a moved one"
                )
