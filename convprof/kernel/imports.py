"""Finds the Python files that a kernel imports, now or later, and tells them from installed libraries."""

import ast
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import NoneType

_STARTING_PATH = frozenset(sys.path)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_EDITS_PATH = re.compile(rb"sys\.path|addsitedir")
_COMPUTES_IMPORTS = re.compile(rb"import_module|__import__|spec_from_file_location|run_path")
_LEVELS_UP = 3  # from a module, to the folders in which a path that it spells out is looked for


def find_spec(name: str, path: Sequence[str] | None = None, without: type = NoneType) -> ModuleSpec | None:
    """What an import would load, whatever `sys.modules` holds."""
    finders = (
        finder for finder in list(sys.meta_path) if not isinstance(finder, without) and hasattr(finder, "find_spec")
    )
    return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


def places_of(spec: ModuleSpec | None) -> list[Path]:
    """A module's file, or a package's folders. A built-in module has none."""
    if not spec:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return [Path(place).resolve() for place in places]


def is_own(folder: Path, homes: Iterable[Path]) -> bool:
    """Whether the top-level modules in `folder` are the code of a kernel that lives in `homes`, and not libraries."""
    if holds_libraries(folder):
        return False
    added = {Path(entry).resolve() for entry in sys.path if entry not in _STARTING_PATH}
    # Another git checkout on the path is a library that was installed in editable mode.
    return folder in added or _checkout(folder) in (None, *map(_checkout, homes))


@cache
def holds_libraries(folder: Path) -> bool:
    named = not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
    return named or folder.is_relative_to(_STANDARD_LIBRARY) or any(folder.glob("*.dist-info"))


@cache
def _checkout(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if os.path.isdir(each / ".git")), None)  # noqa: PTH112


def imported_files(loaded: Iterable[Path], kernel: Path, added_to_path: Sequence[str]) -> set[Path]:
    """The files in `loaded`, and the kernel's own that they import. Sources are read, as an import may not have run."""
    home = kernel if kernel.is_dir() else kernel.parent
    files, searched = set(loaded), list(added_to_path)
    own_folders = cache(lambda top: _own_folders(top, home, searched))
    pending = sorted(files)
    while pending:
        module = pending.pop()
        text = module.read_bytes() if module.suffix == ".py" else b""
        try:
            names, found = list(_names_imported_by(text)), set[Path]()
        except (SyntaxError, ValueError):
            continue  # importing it reports that
        edits_path, computes_imports = _EDITS_PATH.search(text), _COMPUTES_IMPORTS.search(text)
        strings = _strings(text) if edits_path or computes_imports else []
        if edits_path:
            searched += (str(place) for place in _spelled_out(module, ["", *strings]) if place.is_dir())
            own_folders.cache_clear()
        if computes_imports:
            names += (each for each in strings if re.fullmatch(r"\.*\w[\w.]*", each))
            found.update(place for place in _spelled_out(module, strings) if place.suffix == ".py")
            found.update(kernel.glob("*.py"))
        for name in names:
            found.update(_files_of(name, module, own_folders))
        pending += sorted(found - files)
        files |= found
    return files


@lru_cache(maxsize=256)
def _names_imported_by(text: bytes) -> tuple[str, ...]:
    """Kernels share modules, which are slow to parse."""
    return tuple(_imported_names(ast.parse(text)))


def _imported_names(parent: ast.AST) -> Iterator[str]:
    """A relative name keeps its leading dots."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (package + alias.name for alias in node.names)
        elif not isinstance(node, ast.expr):  # which is most of the tree, and holds no statement
            yield from _imported_names(node)


def _strings(text: bytes) -> list[str]:
    nodes = ast.walk(ast.parse(text))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _spelled_out(module: Path, strings: Sequence[str]) -> Iterator[Path]:
    places = (os.path.normpath(base / text) for base in module.parents[:_LEVELS_UP] for text in strings)
    return map(Path, filter(os.path.exists, places))  # pathlib raises on a text that is too long to be a path


def _files_of(name: str, importer: Path, own_folders: Callable[[str], list[Path]]) -> Iterator[Path]:
    """The module and the packages above it. The last part of `name` may be no module."""
    parts = name.lstrip(".").split(".")
    if level := len(name) - len(name.lstrip(".")):
        folders = list(importer.parents[level - 1 : level])
    else:
        folders = own_folders(parts[0])
    for part in parts:
        spec = PathFinder.find_spec(part, list(map(str, folders)))
        if spec and spec.origin:
            yield Path(spec.origin)
        # A namespace package's own list would follow sys.path, and not the folders that it was found in.
        folders = [folder / part for folder in folders if spec and spec.submodule_search_locations is not None]


def _own_folders(top: str, home: Path, searched: list[str]) -> list[Path]:
    if top == "convprof":
        return []
    spec = find_spec(top)
    folders = [place.parent for place in places_of(spec)]
    if spec and not any(is_own(folder, [home]) for folder in folders):
        return []
    # Its own folders come first: sys.path also holds those of the other kernels in this process.
    own = [Path(each).resolve() for each in searched]
    return [folder for folder in own if not holds_libraries(folder)] + folders
