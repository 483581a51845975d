"""Gives a kernel a `sys.path` and modules of its own, so that two revisions of it share only installed libraries."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from threading import Lock
from types import CodeType, ModuleType
from typing import ClassVar, ParamSpec, TypeVar

from convprof.kernel.catalog import Trees
from convprof.kernel.contract import Bound, Built, Kernel, Operands
from convprof.kernel.imports import find_spec, holds_libraries, is_own, places_of

PACKAGE_PREFIX = "_convprof_kernel_"  # of the package that each kernel is loaded as
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class FreshSource(SourceFileLoader):
    """Never reads or writes bytecode: it would litter the user's tree, and can miss an edit of the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return _compiled(self.get_data(self.path), self.path)


@lru_cache(maxsize=256)
def _compiled(text: bytes, path: str) -> CodeType:
    """Each kernel loads its own copy of the modules that kernels share."""
    return compile(text, path, "exec", dont_inherit=True)


def without_bytecode(spec: ModuleSpec | None) -> ModuleSpec | None:
    if spec and isinstance(spec.loader, SourceFileLoader):
        spec.loader = FreshSource(spec.name, spec.loader.path)
    return spec


class ModuleSpace(MetaPathFinder):
    """One space at a time has its modules in `sys.modules`. It keeps them there until another is entered.

    A measuring worker runs one kernel's steps at a time. A process that builds ahead mixes them in threads, where a
    late import may get the other side's module; that only fills the cache with a binary that nobody asks for.
    """

    _current: ClassVar["ModuleSpace | None"] = None
    _switching: ClassVar[Lock] = Lock()
    _starting_path: ClassVar[list[str]] = []
    _library_path: ClassVar[list[str]] = []  # what a library adds to sys.path, it adds only once for all spaces
    _shared: ClassVar[set[str]] = set()  # names in sys.modules that belong to no space

    def __init__(self, trees: Trees) -> None:
        if not self._starting_path:
            self._starting_path.extend(sys.path)
        self._trees = trees
        self._path = list(self._starting_path)
        self._modules: dict[str, ModuleType] = {}

    def around(self, step: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        def inside(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            if self._current is not self:
                with self._switching:
                    self._enter()
            return step(*arguments, **keywords)

        return inside

    def enclose(self, kernel: Kernel) -> Kernel:
        around = self.around

        def bind(built: Built, operands: Operands) -> Bound:
            bound = kernel.bind(built, operands)
            prepare, collect = bound.prepare and around(bound.prepare), bound.collect and around(bound.collect)
            return replace(bound, launch=around(bound.launch), prepare=prepare, collect=collect)

        configs, build = around(kernel.configs), around(kernel.build)
        return replace(kernel, configs=configs, build=build, bind=around(bind), is_isolated=True)

    def _enter(self) -> None:
        if self._current:
            self._current._leave()
        else:
            self._shared.update(sys.modules)
        sys.path[:] = self._path + [entry for entry in self._library_path if entry not in self._path]
        sys.modules.update(self._modules)
        sys.meta_path = [self, *(finder for finder in sys.meta_path if finder is not self._current)]
        ModuleSpace._current = self

    def _leave(self) -> None:
        added = (entry for entry in sys.path if entry not in self._path and entry not in self._library_path)
        self._library_path.extend(entry for entry in added if holds_libraries(Path(entry)))
        self._path = list(sys.path)
        if len(sys.modules) != len(self._shared) + len(self._modules):
            names = sys.modules.keys() - self._shared
            own = {top for top in {name.partition(".")[0] for name in names} if self._owns(top)}
            self._modules = {name: sys.modules[name] for name in names if name.partition(".")[0] in own}
            ModuleSpace._shared = sys.modules.keys() - self._modules.keys()
        for name in self._modules:
            sys.modules.pop(name, None)

    def _owns(self, top: str) -> bool:
        if top in self._shared or top.startswith(PACKAGE_PREFIX):
            return False
        return self._is_own(getattr(sys.modules.get(top), "__spec__", None))

    def _is_own(self, spec: ModuleSpec | None) -> bool:
        return any(is_own(place.parent, (self._trees.own, self._trees.working)) for place in places_of(spec))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Where the path leads into the working tree, old code gets its own file of that name."""
        top, own, working = name.partition(".")[0], self._trees.own, self._trees.working
        if top.startswith(PACKAGE_PREFIX) or (path is not None and not self._owns(top)):
            return None
        spec = find_spec(name, path, without=ModuleSpace)
        if spec and path is None and not self._is_own(spec):
            return spec
        folders = [place.parent for place in places_of(spec)] or [Path(each).resolve() for each in path or sys.path]
        old = PathFinder.find_spec(name, _moved(folders, working, own))
        if old and not old.origin and spec:
            old = None  # a namespace package has no code of its own
        # What git does not track, such as a built extension, is only in the working tree.
        return without_bytecode(
            old or spec or PathFinder.find_spec(name, _moved(folders if path else (), own, working))
        )


def _moved(folders: Iterable[Path], source: Path, target: Path) -> list[str]:
    # One tree may lie in the other, and a folder then belongs to the inner one.
    outside = (each for each in folders if not (each.is_relative_to(target) and target.is_relative_to(source)))
    return [str(target / each.relative_to(source)) for each in outside if each.is_relative_to(source)]
