"""Which kernel and config a Python call uses: a table's winner if it is current, else a kernel's first choice."""

import logging
import os
import sys
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from math import prod
from os import PathLike, fspath
from pathlib import Path

from convprof.api.arrays import ArrayLibrary
from convprof.api.built_case import BuiltCase
from convprof.api.devices import TensorDevice
from convprof.api.views import at_first_channel, misalignment
from convprof.errors import InputError, MismatchError, TableWarning
from convprof.kernel.catalog import KernelRef, built_in_names, select
from convprof.kernel.contract import Kernel, Unsupported, all_configs, require_deterministic
from convprof.kernel.loading import load
from convprof.kernel.pins import matches
from convprof.problems.inline import to_inline
from convprof.problems.mistakes import shortened
from convprof.problems.problem import Problem
from convprof.report.rows import config_text
from convprof.shipped import KERNELS_DIR
from convprof.store.case import Config, as_typed
from convprof.store.tuning_table import Limits, TuningTable, Winner, libraries_of, read_tuning_table
from convprof.text import printable

AnyPath = str | PathLike[str]
Kernels = AnyPath | Sequence[AnyPath]
Pins = tuple[tuple[str, str], ...]  # keys of a config, with their values as `--config` takes them

_LOG = logging.getLogger("convprof")
_PACKAGE = str(Path(__file__).parents[1])
_NEARBY = 2  # the most by which a batch or a size may be larger or smaller than a winner's


def text(path: object) -> str:
    if not isinstance(path, (str, PathLike)):
        raise InputError(f"expected a name or a path, got {type(path).__name__}")
    return str(fspath(path))


def texts(arguments: object) -> list[str]:
    """Flattens a name or a path, or nested lists of them, into a list of strings."""
    if isinstance(arguments, (list, tuple)):
        return [found for each in arguments for found in texts(each)]
    return [text(arguments)]


def pins_of(config: Mapping[str, object] | None) -> Pins:
    try:
        return () if config is None else tuple((key, as_typed(value)) for key, value in config.items())
    except (AttributeError, TypeError):
        raise MismatchError(
            f"config is {shortened(repr(config))}; pass a dict of plain values, as in plan.config"
        ) from None


def _has_pins(config: Config, pins: Pins) -> bool:
    return all(key in config and matches(config[key], value) for key, value in pins)


def _layer_id(problem: Problem) -> str:
    """The same for problems that differ only in their batch, their size, what is dynamic, or where slices start."""
    return replace(at_first_channel(problem), n=1, size=(1,) * problem.rank, dynamic=()).id


def range_of(problem: Problem) -> tuple[Hashable, ...]:
    """Equal for problems that one build serves. An id leaves out the code of a user's functions."""
    return problem.range_id, problem.epilogue


def _ratios(first: Problem, second: Problem) -> list[float]:
    """Of the larger to the smaller, for the batch and each axis."""
    return [max(pair) / min(pair) for pair in zip((first.n, *first.size), (second.n, *second.size), strict=True)]


class Chooser:
    """Chooses and builds kernels, given one version of a tuning table's file and the kernels that the caller named."""

    def __init__(self, path: Path | None, refs: tuple[KernelRef, ...]) -> None:
        self._path, self._refs = path, refs
        self.table = read_tuning_table(path) if path else TuningTable(Limits())
        self._winners: dict[str, list[Winner]] = {}
        for winner in sorted(self.table.winners, key=lambda each: each.created, reverse=True):
            self._winners.setdefault(_layer_id(winner.problem), []).append(winner)
        self._dynamic: dict[Hashable, BuiltCase] = {}  # the first case of each range
        self.tuned = lru_cache(maxsize=4096)(self._tuned)
        self.case = lru_cache(maxsize=4096)(self._case)

    def named_kernels(self, device: TensorDevice) -> list[Kernel]:
        """Loads the kernels that the caller gave by name or path. A broken one raises InputError."""
        return [_loaded(ref, device.target.kind) for ref in self._refs if not ref.groups]

    def _case(self, problems: tuple[Problem, ...], library: ArrayLibrary, pins: Pins = ()) -> BuiltCase:
        """Any of `problems` would serve the call, and the earlier are preferred. A winner beats a first choice."""
        for problem in problems:
            if (case := self.tuned(problem, library)) and _has_pins(case.config, pins):
                break
            if problem.dynamic and (first := self._dynamic.get((*range_of(problem), library, pins))):
                with suppress(Unsupported):
                    return first.resized(problem, library)
        else:
            case = self._nearby(problems[0], library, pins) or self._first_choice(problems, library, pins)
        if case.problem.dynamic:
            self._dynamic.setdefault((*range_of(case.problem), library, pins), case)
        return case

    def _winners_for(self, problem: Problem, alignment: int, farthest: float = 1) -> list[Winner]:
        """A view's channel offset tells a kernel only its alignment, so a winner serves every slice aligned alike."""
        return [
            winner
            for winner in self._winners.get(_layer_id(problem), ())
            if max(_ratios(winner.problem, problem)) <= farthest
            and all(misalignment(winner.problem, x, alignment) == misalignment(problem, x, alignment) for x in "xy")
        ]

    def _nearby(self, problem: Problem, library: ArrayLibrary, pins: Pins) -> BuiltCase | None:
        """The choice that won at the nearest other batch and size. The kernels that the caller named come before it."""
        named, winners = {ref.name for ref in self._refs}, self._winners_for(problem, library.device.alignment, _NEARBY)
        for winner in sorted(winners, key=lambda each: prod(_ratios(each.problem, problem))):
            is_wanted = _has_pins(winner.config, pins) and (not named or winner.kernel in named)
            if is_wanted and (max(_ratios(winner.problem, problem)) > 1 or winner.problem.dynamic != problem.dynamic):
                with suppress(Unsupported):
                    return self._by_winner(winner, problem, library, tuned=False)
        return None

    def _tuned(self, problem: Problem, library: ArrayLibrary) -> BuiltCase | None:
        """The table's winner, built. This warns if the table has winners for the problem and none can be used."""
        self.named_kernels(library.device)  # a broken kernel is refused even if it is not needed
        reasons, here = [], library.device.machine.device
        winners = (
            each
            for each in self._winners_for(problem, library.device.alignment)
            if each.problem.dynamic == problem.dynamic
        )
        for winner in sorted(winners, key=lambda each: each.device != here):
            try:
                return self._by_winner(winner, replace(problem, view=winner.problem.view), library, tuned=True)
            except Unsupported as reason:
                reasons.append(str(reason))
        if reasons:
            warn(f'{self._path}: "{to_inline(problem)}" runs untuned and unchecked, not by its winner: {reasons[0]}')
        elif self._path:
            _LOG.info('"%s": no winner in %s', to_inline(problem), printable(str(self._path)))
        return None

    def _kernel_of(self, winner: Winner, device: TensorDevice) -> Kernel:
        """Raises Unsupported if the winner was tuned on another device, or with other libraries or source."""
        machine, again = device.machine, "run convprof tune --resume"
        if winner.device != machine.device:
            raise Unsupported(f"it was tuned on {winner.device}, and this is {machine.device}; {again} here")
        named = select([winner.kernel]) if winner.kernel in built_in_names() else []
        ref = next((ref for ref in (*self._refs, *named) if ref.name == winner.kernel), None)
        if ref is None:
            raise Unsupported(f"kernel {winner.kernel} is not built in; give its path in kernels=")
        kernel = _loaded(ref, device.target.kind)
        if kernel.traits.missing:
            raise Unsupported(f"kernel {ref.name} {kernel.traits.missing}")
        now = libraries_of(machine, kernel.traits.versions)
        for name in sorted(now.keys() | winner.libraries.keys()):
            if (was := winner.libraries.get(name, "absent")) != now.get(name, "absent"):
                raise Unsupported(f"{name} was {was}, and is now {now.get(name, 'absent')}; {again}")
        if kernel.traits.source_hash != winner.source_hash:
            raise Unsupported(f"the source of kernel {ref.name} has changed; {again}")
        return kernel

    def _by_winner(self, winner: Winner, problem: Problem, library: ArrayLibrary, tuned: bool) -> BuiltCase:
        kernel = self._kernel_of(winner, library.device)
        if winner.config not in _configs(kernel, problem, library.device):
            raise Unsupported(f"kernel {kernel.traits.name} does not offer its config")
        return self._build(kernel, problem, winner.config, library, "the winner" if tuned else "a nearby winner", tuned)

    def _build(
        self, kernel: Kernel, problem: Problem, config: Config, library: ArrayLibrary, origin: str, tuned: bool = False
    ) -> BuiltCase:
        if self.table.limits.deterministic:
            require_deterministic(kernel)
        case = BuiltCase(kernel, problem, config, tuned, self.table.limits.workspace_bytes, library)
        choice = printable(f"{kernel.traits.name} {config_text(config)}".strip())
        _LOG.info('"%s": %s, %s', to_inline(problem), choice, origin)
        return case

    def _first_choice(self, problems: Sequence[Problem], library: ArrayLibrary, pins: Pins) -> BuiltCase:
        """Pins are meant for the kernels that the caller named, if there are any."""
        named, others = {ref.name for ref in self._refs}, dict[str, Config]()
        for kernel in self._in_order(library.device):
            if pins and named and kernel.traits.name not in named:
                continue
            for problem, config in _offers(kernel, problems, library.device):
                if not _has_pins(config, pins):
                    others.setdefault(kernel.traits.name, config)
                    continue
                with suppress(Unsupported):
                    return self._build(kernel, problem, config, library, "a first choice")
        stated = f'"{to_inline(problems[-1])}"'
        if not pins:
            raise InputError(f"no kernel takes {stated} with {self.table.limits}")
        wanted = shortened(" ".join(f"{key}={value}" for key, value in pins), 300)
        offers = "".join(f"; {name} offers {config_text(each) or 'an empty config'}" for name, each in others.items())
        raise MismatchError(printable(f"no kernel takes {stated} with the config {wanted}{offers}"))

    def _in_order(self, device: TensorDevice) -> Iterator[Kernel]:
        kind = device.target.kind
        for kernel in self.named_kernels(device):
            if kind not in kernel.traits.devices:
                name, runs_on = kernel.traits.name, kernel.traits.devices[0]
                raise InputError(f"kernel {name} runs on {runs_on}, and the tensors are on {device.name}")
            yield kernel
        for refs in ([ref for ref in self._refs if ref.groups], select(["own"])):
            wanted = (ref for ref in refs if ref.is_wanted(_loaded(ref, "cpu").traits.group))
            yield from sorted((_loaded(ref, kind) for ref in wanted), key=lambda each: -each.priority)


@cache
def own_kernels() -> Sequence[Kernel]:
    return [kernel for ref in select(["own"]) if not (kernel := _loaded(ref, "cpu")).traits.peer]


def _configs(kernel: Kernel, problem: Problem, device: TensorDevice) -> Iterator[Config]:
    """A kernel's further configs are slow to list, so they are listed only once they are reached."""
    for each in (replace(kernel, more_configs=None), kernel) if kernel.more_configs else (kernel,):
        with device.made_current(0):
            configs = device.run(all_configs, each, problem, device.target, {})
        yield from configs


def _offers(kernel: Kernel, problems: Sequence[Problem], device: TensorDevice) -> Iterator[tuple[Problem, Config]]:
    """The kernel's configs for each of the problems that it takes."""
    for problem in problems:
        with suppress(Unsupported):
            yield from ((problem, config) for config in _configs(kernel, problem, device))


def chooser_for(table: AnyPath | None, kernels: Kernels) -> Chooser:
    """A table is read again when its file has changed."""
    path, state = None if table is None else Path(text(table)).absolute(), None
    if path:
        with suppress(OSError):  # the error is reported when the table is read
            status = path.stat()
            state = status.st_ino, status.st_mtime_ns, status.st_size
    named = tuple(texts(kernels))
    return _chooser(path, state, named, Path.cwd() if named else None)


@lru_cache(maxsize=32)
def _chooser(path: Path | None, _state: object, kernels: tuple[str, ...], _folder: Path | None) -> Chooser:
    return Chooser(path, tuple(select(kernels)) if kernels else ())


def _loaded(ref: KernelRef, device_kind: str) -> Kernel:
    """The device kind only decides whether a kernel looks for its libraries, which can take seconds.

    Among the built-in kernels only the peers have any. So each is first loaded as for the CPU, to learn whether it is a
    peer, and the others are not loaded again.
    """
    if ref.path.parent == KERNELS_DIR and not (kernel := _load_once(ref.name, ref.path, "cpu")).traits.peer:
        return kernel
    return _load_once(ref.name, ref.path, device_kind)


@cache
def _load_once(name: str, path: Path, device_kind: str) -> Kernel:
    return load(KernelRef(name, path, name), device_kind)


def warn(message: str) -> None:
    """Attributes the warning to the first caller outside convprof."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE + os.sep):
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(message), TableWarning, stacklevel=level)
