"""Expands entries into named problems, chooses among them and merges those that are equal."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from convprof.errors import InputError
from convprof.problems.entry import Entry, Setting, Settings
from convprof.problems.fields import Fault, Key
from convprof.problems.limits import MAX_PROBLEMS
from convprof.problems.mistakes import Mistakes, closest, shortened
from convprof.problems.names import generated_name, swept_suffix
from convprof.problems.problem import Problem
from convprof.problems.resolve import Invalid, missing_fields, resolve

Mention = tuple[int, Problem]  # with the index of its entry

_NAMES_REMEMBERED = 1000  # for the hint when a pattern matches nothing


class _Selection:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._globs = {pattern: re.compile(fnmatch.translate(pattern)) for pattern in patterns}
        self._used: set[str] = set()
        self._names: dict[str, None] = {}

    def takes(self, own_name: str, full_name: str) -> bool:
        if not self._globs:
            return True
        if len(self._names) < _NAMES_REMEMBERED:
            self._names[own_name] = None
        matching = [
            pattern
            for pattern, glob in self._globs.items()
            # A name with brackets in it, pasted from a table, is no glob for itself.
            if pattern in (own_name, full_name) or glob.match(own_name) or glob.match(full_name)
        ]
        self._used.update(matching)
        return bool(matching)

    def refuse_unused(self) -> None:
        if unused := [pattern for pattern in self._globs if pattern not in self._used]:
            raise InputError(
                "\n".join(f"--match {pattern!r} matches no name; {self._advice(pattern)}" for pattern in unused)
            )

    def _advice(self, pattern: str) -> str:
        if any(pattern in name for name in self._names):
            return f"a pattern must match the whole name: try {'*' + pattern + '*'!r}"
        if likely := closest(pattern, self._names):
            return f"did you mean {likely!r}?"
        return f"the names are {shortened(', '.join(map(repr, self._names)), 200)}"


def expand(entries: Sequence[Entry], overrides: Settings, patterns: Sequence[str], mistakes: Mistakes) -> list[Problem]:
    return merged(mentions_in(entries, overrides, patterns, mistakes))


def mentions_in(
    entries: Sequence[Entry], overrides: Settings, patterns: Sequence[str], mistakes: Mistakes
) -> Iterator[Mention]:
    """Raises InputError, at the latest after the last problem, if anything went into `mistakes`."""
    _refuse_too_many(entries, overrides, mistakes)
    selection = _Selection(patterns)
    for index, entry in enumerate(entries):
        yield from ((index, problem) for problem in _problems(entry, overrides, selection, mistakes))
    mistakes.raise_any()
    selection.refuse_unused()


def merged(mentions: Iterable[Mention]) -> list[Problem]:
    """In the order of their first mention. Repeats within one entry come from its sweep, and add nothing to a count."""
    found: dict[Problem, Mention] = {}
    for entry, problem in mentions:
        last_entry, first = found.setdefault(problem, (entry, problem))
        if last_entry != entry:
            found[problem] = entry, replace(first, count=first.count + problem.count)
    return [problem for _, problem in found.values()]


def _refuse_too_many(entries: Sequence[Entry], overrides: Settings, mistakes: Mistakes) -> None:
    total = 0
    for entry in entries:
        rows = prod(map(len, entry.tables))
        for settings in entry.variants(overrides):
            total += max(1, prod(len(setting.values) for setting in settings))
            if max(total, rows) > MAX_PROBLEMS:
                mistakes.add(
                    entry.place,
                    f"this brings the total to {max(total, rows):,} problems or more, "
                    f"and the limit is {MAX_PROBLEMS:,}; sweep fewer values",
                )
                mistakes.raise_any()


def _culprit(key: Key, settings: Sequence[Setting]) -> Setting | None:
    """The setting of this key, else of a mapping that holds it, else of one of its parts."""
    by_key = {setting.key: setting for setting in settings}
    related = key.outer() if key.part else (each for each in by_key if each.part and each.field == key.field)
    return next((by_key[each] for each in (key, *related) if each in by_key), None)


def _problems(entry: Entry, overrides: Settings, selection: _Selection, mistakes: Mistakes) -> Iterator[Problem]:
    blamed: set[str] = set()

    def report(faults: Sequence[Fault], settings: Sequence[Setting], name: str) -> None:
        # One example for each field is enough, however many points of a sweep share the fault.
        fresh = [(key, message) for key, message in faults if key.field not in blamed]
        blamed.update(key.field for key, _ in fresh)
        for key, message in fresh:
            culprit = _culprit(key, settings)
            place = culprit.place if culprit else entry.place
            spelling = culprit.spelling if culprit and culprit.key == key else str(key)
            context = shortened(name, 80)
            if place.source != entry.place.source or place.line < entry.place.line:
                context = f"{context} at {entry.place}" if context else str(entry.place)
            mistakes.add(place, f"{spelling}: {message}" + (f" (in {context})" if context else ""))

    for settings in entry.variants(overrides):
        own_name = next((str(each.values[0]) for each in settings if each.key.field == "name" and each.values), "")
        if missing := missing_fields(settings):
            report(missing, settings, own_name)
        if missing or not all(setting.values for setting in settings):
            continue
        swept = [index for index, setting in enumerate(settings) if setting.tells_apart or len(setting.values) > 1]
        for values in product(*(setting.values for setting in settings)):
            name = own_name + "".join(swept_suffix(settings[index].key, values[index]) for index in swept)
            # Chosen before it is resolved, so that an override need only suit the problems that were asked for.
            if own_name and not selection.takes(own_name, name):
                continue
            try:
                problem = resolve(settings, values, name)
            except Invalid as invalid:
                report(invalid.faults, settings, name if own_name else name.removeprefix("/"))
                continue
            if own_name:
                yield problem
            elif selection.takes(name := generated_name(problem), name):
                yield replace(problem, name=name)
