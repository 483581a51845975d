"""Loads a kernel of either form by path, as a package of its own, so that two revisions can live side by side."""

import hashlib
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from convprof.backends.cuda.cache import hash_with_includes
from convprof.backends.target import Target
from convprof.errors import InputError
from convprof.kernel.arrays import TorchCalls, as_array, as_torch
from convprof.kernel.catalog import KernelRef, entry_file
from convprof.kernel.contract import Bound, Built, Kernel, KernelTraits, Operands
from convprof.kernel.imports import imported_files
from convprof.kernel.isolation import PACKAGE_PREFIX, FreshSource, ModuleSpace, without_bytecode
from convprof.problems.problem import FEATURES, Problem
from convprof.store.case import Config


class ShortForm:
    def __init__(self, module: ModuleType) -> None:
        self._module = module
        arrays = getattr(module, "ARRAYS", None)
        if arrays not in (None, "numpy", "cupy", "torch"):
            raise InputError(f'ARRAYS is "torch", or left out for NumPy and CuPy arrays (got {arrays!r})')
        self._takes_torch = arrays == "torch"

    def configs(self, problem: Problem, target: Target) -> Sequence[Config] | str:
        reason = self._module.supports(problem) if hasattr(self._module, "supports") else None
        if reason is not None and not isinstance(reason, str):
            raise TypeError(f"supports() must return None or a line saying why not, not {reason!r}")
        return reason or [{}]

    def build(self, problem: Problem, config: Config, target: Target) -> Built:
        return Built((problem, TorchCalls()))

    def bind(self, built: Built, operands: Operands) -> Bound:
        problem, torch_calls = built.state
        convert = as_torch if self._takes_torch else as_array
        arrays = {name: convert(tensor) for name, tensor in operands.tensors().items()}
        a, b, out = (arrays.pop(name) for name in ("a", "b", "out"))
        if operands.scalars:
            arrays["scalars"] = dict(operands.scalars)
        call = partial(self._module.run, problem, a, b, out, **arrays)
        if self._takes_torch:
            bound: Bound = torch_calls.bind(call, out)
            return bound
        return Bound(lambda stream: call())  # the harness's stream is CuPy's current one


NATIVE_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".c", ".cc", ".cpp")
_QUICK_CONFIGS = 8
_serials = count()
_Result = TypeVar("_Result")


class _SiblingFinder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return without_bytecode(PathFinder.find_spec(name, path)) if name.startswith(PACKAGE_PREFIX) else None


_FINDER = _SiblingFinder()


def load(ref: KernelRef, device_kind: str | None = None) -> Kernel:
    """Libraries that the kernel needs are looked for only if it runs on `device_kind`, or that is None."""
    if not ref.trees:
        return _load(ref, device_kind)
    space = ModuleSpace(ref.trees)
    return space.enclose(space.around(_load)(ref, device_kind))


def _load(ref: KernelRef, device_kind: str | None) -> Kernel:
    entry, path_before = entry_file(ref.path), set(sys.path)
    try:
        module = _execute(entry)
        devices = _devices(module)
        steps, features = _steps(module), _features(module)
        relevant = device_kind is None or device_kind in devices
        missing = module.missing() if relevant and hasattr(module, "missing") else None
        versions = module.versions() if relevant and not missing and hasattr(module, "versions") else {}
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load kernel {ref.name}: {_explain(error, entry)}") from error
    peer = bool(getattr(module, "PEER", False))
    builds_on_device = bool(getattr(module, "BUILDS_ON_DEVICE", False))
    traits = KernelTraits(
        name=ref.name,
        typed=ref.typed,
        devices=devices,
        peer=peer,
        missing=missing,
        source_hash=_source_hash(
            module.__name__.partition(".")[0], ref.path, [each for each in sys.path if each not in path_before]
        ),
        versions={str(name): str(version) for name, version in versions.items()},
        builds_on_device=builds_on_device,
        builds_ahead=steps is module and not builds_on_device,
        slow_builds=steps is module and not builds_on_device and bool(getattr(module, "SLOW_BUILDS", False)),
        deterministic=bool(getattr(module, "DETERMINISTIC", False)),
        by_group=bool(ref.groups),
        slow_peer=bool(getattr(module, "SLOW_PEER", False)),
        unfused=bool(getattr(module, "UNFUSED", False)),
    )
    quick = getattr(module, "QUICK_CONFIGS", None if peer else _QUICK_CONFIGS)
    build, bind = _returning(Built, steps.build), _returning(Bound, steps.bind)
    priority, more = int(getattr(module, "PRIORITY", 0)), getattr(steps, "more_configs", None)
    return Kernel(traits, features, quick, steps.configs, build, bind, priority, more_configs=more)


def _returning(kind: type[_Result], step: Callable[..., object]) -> Callable[..., _Result]:
    def checked_step(*arguments: object) -> _Result:
        if not isinstance(result := step(*arguments), kind):
            raise TypeError(f"{step.__name__}() must return a convprof.kernel.{kind.__name__}, not {result!r:.60}")
        return result

    return checked_step


def _execute(entry: Path) -> ModuleType:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    # The package above the kernel's is the folder above, so that `from ..shared import x` reaches a sibling folder.
    above = ModuleSpec(f"{PACKAGE_PREFIX}{next(_serials)}", None, is_package=True)
    above.submodule_search_locations = [str(entry.parent.parent)]
    sys.modules[above.name] = module_from_spec(above)
    name = f"{above.name}._kernel"
    spec = spec_from_file_location(
        name, entry, loader=FreshSource(name, str(entry)), submodule_search_locations=[str(entry.parent)]
    )
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _devices(module: ModuleType) -> tuple[str, ...]:
    stated = getattr(module, "DEVICE", None)
    devices = tuple(stated) if isinstance(stated, tuple | list) else (stated,)
    if not devices or any(device not in ("cpu", "cuda") for device in devices):
        raise InputError(f'it needs DEVICE = "cuda" or DEVICE = "cpu"{f" (got {stated!r})" if stated else ""}')
    return tuple(map(str, devices))


def _features(module: ModuleType) -> tuple[str, ...]:
    stated = getattr(module, "FEATURES", ())
    features = (stated,) if isinstance(stated, str) else tuple(stated)
    if unknown := [feature for feature in features if feature not in FEATURES]:
        raise InputError(f"FEATURES may hold {', '.join(FEATURES)} (got {unknown[0]!r})")
    return features


def _steps(module: ModuleType) -> ModuleType | ShortForm:
    lacking = [step for step in ("configs", "build", "bind") if not callable(getattr(module, step, None))]
    if not lacking:
        return module
    if not callable(getattr(module, "run", None)):
        raise InputError(
            f"it needs run(problem, a, b, out), or configs, build and bind (it lacks {', '.join(lacking)})"
        )
    return ShortForm(module)


def _explain(error: BaseException, entry: Path) -> str:
    if isinstance(error, InputError):
        return f"{entry}: {error}"
    own_frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(entry)]
    text = f"{entry}{f':{own_frames[-1].lineno}' if own_frames else ''}: {type(error).__name__}: {error}"
    if isinstance(error, ModuleNotFoundError) and (entry.parent / f"{error.name}.py").exists():
        text += f"; import a sibling relatively: from . import {error.name}"
    return text


def _source_hash(package: str, kernel: Path, added_to_path: Sequence[str]) -> str:
    """Of the modules that it loaded or may import later, and the C++ beside them with all its headers."""
    modules = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package)
    loaded = {Path(module.__file__) for module in modules if getattr(module, "__file__", None) and module.__file__}
    files = imported_files(loaded, kernel, added_to_path)
    beside = [path for folder in {file.parent for file in files} for path in folder.iterdir()]
    files.update(path for path in beside if path.suffix in NATIVE_SUFFIXES and path.is_file())
    hashes = sorted(hash_with_includes(path.read_bytes(), path.parent) for path in files)
    return hashlib.sha256("".join(hashes).encode()).hexdigest()[:16]
