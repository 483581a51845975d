"""Counts the problems that entries stand for, expands and names them, and merges those that are equal."""

import fnmatch
import hashlib
import re
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from heapq import nlargest
from itertools import product
from math import ceil, prod
from operator import getitem
from random import Random

from convprof.errors import InputError
from convprof.problems.entry import Entry, Setting, Settings
from convprof.problems.epilogue import Epilogue
from convprof.problems.fields import FLAG_FIELDS, MAPPINGS, Fault, Key
from convprof.problems.inline import short_fields
from convprof.problems.mistakes import MAX_PROBLEMS, Mistakes, closest, shortened
from convprof.problems.problem import Problem, View, Views
from convprof.problems.validation import Invalid, missing_fields, resolve
from convprof.problems.values import Value, sampled, value_text

_SELF_EVIDENT = ("op", "dtype", "layout")
_PREFIXES = {
    "size": "",
    "filter": "f",
    "stride": "s",
    "dilation": "d",
    "pad": "p",
    "output_pad": "op",
    "groups": "g",
    "out_dtype": "to_",
    "dynamic": "any_",
    "statistics": "sums_by_",
} | dict.fromkeys(_SELF_EVIDENT, "")
_PART_PREFIXES = {"activation": "", "channels": "c", "channel_offset": "at", "row_pitch": "pitch"}


def generated_name(problem: Problem) -> str:
    """Such as `c64-56x56-k64-f3-p1`. It spells every field that is not at its default, so no two problems share it."""
    return "-".join(_field_word(problem, field, text) for field, text in short_fields(problem).items())


def swept_suffix(key: Key, value: Value) -> str:
    if isinstance(value, Epilogue | Views | View):
        text = _mapping_word(value)
    else:
        text = _digest(value) if key.part == "expr" and isinstance(value, str) else value_text(value).strip("[]")
    return f"/{text}" if key.field in _SELF_EVIDENT else f"/{key}={text}"


def _field_word(problem: Problem, field: str, text: str) -> str:
    if field in MAPPINGS:
        return _mapping_word(getattr(problem, field))
    return field if field in FLAG_FIELDS else _PREFIXES.get(field, field) + text.strip("[]")


def _mapping_word(mapping: Epilogue | Views | View) -> str:
    """Such as `bias+relu` or `y.c96+y.at32`."""
    if isinstance(mapping, Views):
        words = [f"{tensor}.{word}" for tensor in "xy" for word in _part_words(getattr(mapping, tensor))]
    else:
        words = _part_words(mapping)
    return "+".join(words) or "none"


def _part_words(mapping: Epilogue | View) -> list[str]:
    return [
        name
        if value is True
        else _PART_PREFIXES.get(name, name) + (f".{_digest(value)}" if name == "expr" else value_text(value))
        for name, value in mapping.stated().items()
    ]


def _digest(expr: str) -> str:
    """A name holds a hash of an expression, whose own characters would need quoting in a shell."""
    return hashlib.sha256(expr.encode()).hexdigest()[:8]


_Table = tuple[Settings, ...]


def sizes_within_limit(entries: Sequence[Entry], overrides: Settings, mistakes: Mistakes) -> list[int]:
    """The number of points in each entry's sweep. Raises InputError if there are too many in all."""
    # Aliases and defaults share their settings and tables, which are then looked at once.
    known: dict[tuple[int, int], int] = {}
    tables = {id(table): table for entry in entries for table in entry.tables}
    kinds = {identity: _kinds_of_row(table) for identity, table in tables.items()}
    sizes, total = [], 0
    for entry in entries:
        if (key := (id(entry.settings), id(entry.tables))) not in known:
            known[key] = _size(entry, overrides, [kinds[id(table)] for table in entry.tables])
        sizes.append(known[key])
        if (total := total + known[key]) > MAX_PROBLEMS:
            mistakes.add(
                entry.place,
                f"this brings the total to {total:,} problems or more, and the limit is {MAX_PROBLEMS:,}; "
                "sweep fewer values",
            )
            mistakes.raise_any()
    return sizes


def _kinds_of_row(table: _Table) -> list[tuple[Settings, int]]:
    """Groups the rows that give equally many values to the same fields. Returns one row and a count per group."""
    repeats = Counter(map(id, table))
    kinds: dict[Hashable, tuple[Settings, int]] = {}
    for identity, row in {id(row): row for row in table}.items():
        kind = tuple((setting.key, setting.strength, len(setting.values)) for setting in row)
        kinds[kind] = row, kinds.get(kind, (row, 0))[1] + repeats[identity]
    return list(kinds.values())


def _size(entry: Entry, overrides: Settings, kinds: Sequence[Sequence[tuple[Settings, int]]]) -> int:
    """The number of points in the entry's sweep. Counting stops once it is over the limit."""
    size = prod(map(len, entry.tables))
    for choice in product(*kinds):
        if size > MAX_PROBLEMS:
            break
        settings = entry.variant((row for row, _ in choice), overrides)
        points = max(1, prod(len(setting.values) for setting in settings))
        size += (points - 1) * prod(rows for _, rows in choice)
    return size


Mention = tuple[int, Problem]  # a problem as one entry states it, after the index of that entry
_Sweep = tuple[Sequence[Setting], Iterable[Sequence[Value]]]  # settings, and points with one value for each

_NAMES_REMEMBERED = 1000  # for the hint when a pattern matches nothing
_QUICK_POINTS = 2000  # these are resolved in about a tenth of a second


class NameFilter:
    """Keeps the problems that any of `patterns` matches, if there are any, and that none of `exclusions` does."""

    def __init__(self, patterns: Sequence[str] = (), exclusions: Sequence[str] = ()) -> None:
        given = [("--match", each) for each in patterns] + [("--exclude", each) for each in exclusions]
        self._globs = {key: re.compile(fnmatch.translate(key[1])) for key in given}
        self._wanted = {"--match"} if patterns else set()
        self._used: set[tuple[str, str]] = set()
        self._names: dict[str, None] = {}
        self._took_any = False

    def takes(self, own_name: str, full_name: str) -> bool:
        if not self._globs:
            return True
        if len(self._names) < _NAMES_REMEMBERED:
            self._names[own_name] = None
        matching = [
            (option, pattern)
            for (option, pattern), glob in self._globs.items()
            # A name with brackets in it, pasted from a table, is no glob for itself.
            if pattern in (own_name, full_name) or glob.match(own_name) or glob.match(full_name)
        ]
        self._used.update(matching)
        is_taken = {option for option, _ in matching} == self._wanted
        self._took_any |= is_taken
        return is_taken

    def refuse_unused(self) -> None:
        if unused := [key for key in self._globs if key not in self._used]:
            lines = (f"{option} {pattern!r} matches no name; {self._advice(pattern)}" for option, pattern in unused)
            raise InputError("\n".join(lines))
        if self._globs and not self._took_any:
            raise InputError("--exclude leaves no problem")

    def _advice(self, pattern: str) -> str:
        if any(pattern in name for name in self._names):
            return f"a pattern must match the whole name: try {'*' + pattern + '*'!r}"
        if likely := closest(pattern, self._names):
            return f"did you mean {likely!r}?"
        return f"the names are {shortened(', '.join(map(repr, self._names)), 200)}"


def expand(entries: Sequence[Entry], mistakes: Mistakes) -> list[Problem]:
    return merged(mentions_in(entries, (), NameFilter(), mistakes))


def mentions_in(
    entries: Sequence[Entry], overrides: Settings, names: NameFilter, mistakes: Mistakes
) -> Iterator[Mention]:
    """Raises InputError, at the latest after the last problem, if anything went into `mistakes`."""
    sizes = sizes_within_limit(entries, overrides, mistakes)
    blamed: dict[int, set[str]] = {}
    # A fault late in a long sweep would otherwise show only after all that comes before it.
    for index, sample in _samples(entries, sizes, overrides):
        deque(_problems(entries[index], sample, names, mistakes, blamed.setdefault(index, set())), maxlen=0)
    # After a mistake, the rest is looked at only to report more of them together.
    points_left = _QUICK_POINTS + len(entries)
    for index, entry in enumerate(entries):
        for problem in _problems(entry, _sweeps(entry, overrides), names, mistakes, blamed.get(index, set())):
            if mistakes.count:
                if not (points_left := points_left - 1):
                    mistakes.raise_any()
            elif problem:
                yield index, problem
    mistakes.raise_any()
    names.refuse_unused()


def check_sample(entries: Sequence[Entry], overrides: Settings, names: NameFilter, mistakes: Mistakes) -> None:
    """Checks a sample of a long sweep before an importer expands it. The first fault raises InputError."""
    before = mistakes.count
    for entry in entries:
        next(_problems(entry, _sweeps(entry, overrides), names, mistakes, set()), None)
        if mistakes.count > before:
            mistakes.raise_any()


def merged(mentions: Iterable[Mention]) -> list[Problem]:
    """Merges equal problems, in order of first mention, and adds their counts unless they come from one entry."""
    found: dict[Problem, Mention] = {}
    for entry, problem in mentions:
        last_entry, first = found.setdefault(problem, (entry, problem))
        if last_entry != entry:
            found[problem] = entry, replace(first, count=first.count + problem.count)
    return [problem for _, problem in found.values()]


def _sweeps(entry: Entry, overrides: Settings) -> Iterator[_Sweep]:
    for settings in entry.variants(overrides):
        yield settings, _points([setting.values for setting in settings])


def _points(lists: Sequence[Sequence[Value]]) -> Iterator[Sequence[Value]]:
    """Walks the product of the lists by index, because `product` would first expand every lazy list."""
    for indexes in product(*(range(len(values)) for values in lists)):
        yield tuple(map(getitem, lists, indexes))


def _samples(entries: Sequence[Entry], sizes: Sequence[int], overrides: Settings) -> Iterator[tuple[int, list[_Sweep]]]:
    """Samples the sweeps of the largest entries. It gives nothing if there are so few points that all are quick."""
    if (total := sum(sizes)) <= _QUICK_POINTS:
        return
    rng = Random(0)
    for index in nlargest(_QUICK_POINTS, range(len(entries)), key=sizes.__getitem__):
        entry, sample = entries[index], list[_Sweep]()
        for turn in range(ceil(_QUICK_POINTS * sizes[index] / total)):
            settings = entry.variant([sampled(table, turn, rng) for table in entry.tables], overrides)
            sample.append((settings, [[sampled(each.values, turn, rng) for each in settings if each.values]]))
        yield index, sample


def _setting_to_blame(key: Key, settings: Sequence[Setting]) -> Setting | None:
    """The setting of this key, else of a mapping that holds it, else of one of its parts."""
    by_key = {setting.key: setting for setting in settings}
    related = key.outer() if key.part else (each for each in by_key if each.part and each.field == key.field)
    return next((by_key[each] for each in (key, *related) if each in by_key), None)


def _problems(
    entry: Entry, sweeps: Iterable[_Sweep], names: NameFilter, mistakes: Mistakes, blamed: set[str]
) -> Iterator[Problem | None]:
    """One item for each point: None if it is faulty or not selected. `blamed` has the fields reported so far."""

    def report(faults: Sequence[Fault], settings: Sequence[Setting], name: str) -> None:
        # One example for each field is enough, however many points of a sweep share the fault.
        fresh = [(key, message) for key, message in faults if key.field not in blamed]
        blamed.update(key.field for key, _ in fresh)
        for key, message in fresh:
            culprit = _setting_to_blame(key, settings)
            place = culprit.place if culprit else entry.place
            spelling = culprit.spelling if culprit and culprit.key == key else str(key)
            context = shortened(name, 80)
            if place.source != entry.place.source or place.line < entry.place.line:
                context = f"{context} at {entry.place}" if context else str(entry.place)
            mistakes.add(place, f"{spelling}: {message}" + (f" (in {context})" if context else ""))

    for settings, points in sweeps:
        own_name = next((str(each.values[0]) for each in settings if each.key.field == "name" and each.values), "")
        if missing := missing_fields(settings):
            report(missing, settings, own_name)
        if missing or not all(setting.values for setting in settings):
            yield None
            continue
        swept = [index for index, setting in enumerate(settings) if setting.tells_apart or len(setting.values) > 1]
        for values in points:
            name = own_name + "".join(swept_suffix(settings[index].key, values[index]) for index in swept)
            problem = None
            # Chosen before it is resolved, so that an override need only suit the problems that were asked for.
            if not own_name or names.takes(own_name, name):
                try:
                    problem = resolve(settings, values, name)
                except Invalid as invalid:
                    report(invalid.faults, settings, name if own_name else name.removeprefix("/"))
            if problem and not own_name:
                name = generated_name(problem)
                problem = replace(problem, name=name) if names.takes(name, name) else None
            yield problem
