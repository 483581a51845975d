"""One of oneDNN's benchdnn descriptors, such as `g32mb50ic128ih56oc128oh28kh3sh2ph1n"name*3"`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from convprof.problems.importers.findings import Skipped
from convprof.problems.importers.padding import pad_reaching, span_of, transposed_pad_reaching
from convprof.problems.limits import MAX_INTEGER
from convprof.problems.mistakes import Mistake, shortened
from convprof.problems.values import read_integer

_KEY = "g|mb|[io]c|[iokspd][dhw]"
_PAIR = re.compile(rf"({_KEY})(-?[0-9]+)_*", re.IGNORECASE)
_START = re.compile(rf"(?:(?:{_KEY})-?[0-9]+_*){{3}}", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Descriptor:
    name: str | None
    count: int
    n: int
    geometry: Mapping[str, object]  # by field


def looks_like_descriptor(word: str) -> bool:
    return _START.match(word) is not None


def read_descriptor(word: str, transposed: bool) -> Descriptor:
    keys, position = {"g": 1, "mb": 2}, 0
    given: set[str] = set()
    while pair := _PAIR.match(word, position):
        key, position = pair[1].lower(), pair.end()
        if key in given:
            raise Mistake(f"{key} is given twice; keep one")
        given.add(key)
        try:
            keys[key] = read_integer(pair[2], -MAX_INTEGER if key[0] == "p" else 1 if key[0] == "s" else 0)
        except Mistake as mistake:
            raise Mistake(f"{key}: {mistake}") from None
    rest = word[position:]
    if not given or (rest and rest[0] not in "nN"):
        raise Mistake(f'expected a descriptor such as ic64ih56oc64kh3ph1n"name", and cannot read {shortened(rest)!r}')
    if rest.count('"') % 2:
        raise Mistake("the quote of the name is not closed")
    name, count = rest[1:].replace('"', ""), 1
    stem, star, times = name.rpartition("*")
    if star and times.isdecimal():
        name, count = stem, read_integer(times, 1)
    return Descriptor(name or None, count, keys["mb"], _geometry(keys, transposed))


def _geometry(keys: Mapping[str, int], transposed: bool) -> dict[str, object]:
    named = "".join(axis for axis in "dhw" if any(f"{letter}{axis}" in keys for letter in "iokspd"))
    # Alone, h stands for a square and d for a cube.
    axes = {"h": "hh", "d": "ddd", "dh": "dhw", "dw": "dhw", "": "hh"}.get(named, named)
    needed = dict.fromkeys(("ic", "oc", *(f"{letter}{axis}" for axis in axes for letter in "ik")))
    if missing := [key for key in needed if key not in keys]:
        why = "; an axis is copied from another only if it has no key at all" if len(named) > 1 else ""
        raise Mistake(f"{', '.join(missing)}: missing{why}")
    if not all(keys[key] for key in needed):
        raise Skipped("it has a tensor of size zero")
    pads, output_pads = zip(*(_padding(keys, axis, transposed) for axis in axes), strict=True)
    return {
        "c": keys["ic"],
        "k": keys["oc"],
        "groups": keys["g"] or 1,
        "size": [keys[f"i{axis}"] for axis in axes],
        "filter": [keys[f"k{axis}"] for axis in axes],
        "stride": [keys.get(f"s{axis}", 1) for axis in axes],
        "dilation": [keys.get(f"d{axis}", 0) + 1 for axis in axes],
        "pad": pads,
        "output_pad": output_pads if transposed else None,
        "transposed": transposed or None,
    }


def _padding(keys: Mapping[str, int], axis: str, transposed: bool) -> tuple[tuple[int, int], int]:
    size, out, stride, before = keys[f"i{axis}"], keys.get(f"o{axis}"), keys.get(f"s{axis}", 1), keys.get(f"p{axis}")
    span = span_of(keys[f"k{axis}"], keys.get(f"d{axis}", 0) + 1)
    if not out:
        before = before or 0
        if transposed:
            out = (size - 1) * stride + span - 2 * before
        else:
            out = _towards_zero(size - span + 2 * before, stride) + 1
        if out < 1:
            raise Skipped("it has a tensor of size zero")
    elif before is None:
        few, many = (size, out) if transposed else (out, size)
        before = _towards_zero((few - 1) * stride - many + span, 2)
    if transposed:
        return transposed_pad_reaching(out, size, span, stride, before)
    return pad_reaching(out, size, span, stride, before), 0


def _towards_zero(dividend: int, divisor: int) -> int:
    return dividend // divisor if dividend >= 0 else -(-dividend // divisor)
