"""The fields of a problem, and every way to spell them."""

from dataclasses import dataclass, fields
from functools import lru_cache

from convprof.problems.epilogue import ACTIVATIONS, Epilogue
from convprof.problems.mistakes import closest
from convprof.problems.problem import View, Views
from convprof.problems.spellings import AMBIGUOUS, squashed, usual_meaning

AXIS_FIELDS = ("size", "filter", "stride", "dilation", "pad", "output_pad")
FLAG_FIELDS = ("transposed", "filter_scale")
FIELDS = (
    *("name", "n", "c", "k", *AXIS_FIELDS, "groups", "op", "transposed", "dtype", "out_dtype", "layout"),
    *("epilogue", "filter_scale", "view", "dynamic", "statistics", "count"),
)
# The keys of each mapping, by its dotted spelling.
MAPPINGS = {
    spelling: tuple(part.name for part in fields(cls))
    for spelling, cls in (("epilogue", Epilogue), ("view", Views), ("view.x", View), ("view.y", View))
}

_ALIASES = {
    "batch": "n",
    "in_channels": "c",
    "out_channels": "k",
    "kernel_size": "filter",
    "padding": "pad",
    "output_padding": "output_pad",
    "g": "groups",
}
# These are no other names for a field, but show which one is wanted.
_HINTS = {"channels_last": "layout", "channels_first": "layout", "depthwise": "groups"}
_HINTS |= {part: f"epilogue.{part}" for part in MAPPINGS["epilogue"]}
_SLIP_SIMILARITY = 0.75  # At this ratio, "szie" is taken for a typo of "size", but "comment" not of "count".
_FOREIGN_PARTS = {
    "act": "activation",
    "scale": "alpha",
    "residual": "beta",
    "dx": "x",
    "input": "x",
    "dy": "y",
    "output": "y",
    "offset": "channel_offset",
    "pitch": "row_pitch",
}
_DERIVED = ("id", "out_size", "flops", "bytes")


@dataclass(frozen=True, slots=True)
class Key:
    """A field, or one axis or part of it."""

    field: str
    axis: int = 0  # counted from the innermost, so that it holds at any rank: w is 1, h 2, d 3; 0 is the whole field
    part: str = ""  # the path within a mapping, such as "y.channels"

    def inner(self, name: str) -> "Key":
        return Key(self.field, part=f"{self.part}.{name}".removeprefix("."))

    def outer(self) -> tuple["Key", ...]:
        """The keys that this one lies within, nearest first."""
        if not self.axis and not self.part:
            return ()
        nearest = Key(self.field, part=self.part.rpartition(".")[0])
        return (nearest, *nearest.outer())

    @property
    def takes_axes(self) -> bool:
        return self.axis == 0 and self.field in AXIS_FIELDS

    def __str__(self) -> str:
        if not self.axis:
            return f"{self.field}.{self.part}" if self.part else self.field
        letter = ("srt" if self.field == "filter" else "whd")[self.axis - 1]
        return letter if self.field in ("size", "filter") else f"{self.field}_{letter}"


Fault = tuple[Key, str]  # a rule between fields that is broken, and the field to blame


def _spellings() -> dict[str, Key]:
    keys = {field: Key(field) for field in FIELDS}
    keys |= {alias: Key(field) for alias, field in _ALIASES.items()}
    for spelling, whole in list(keys.items()):
        if whole.takes_axes:
            for axis, letter in enumerate("whd", 1):
                key = Key(whole.field, axis)
                keys[str(key)] = keys[f"{spelling}_{letter}"] = key
    for spelling, parts in MAPPINGS.items():
        keys |= {f"{spelling}.{part}": keys[spelling].inner(part) for part in parts}
    return keys


_SPELLINGS = _spellings()


def find_key(spelling: str) -> Key | None:
    return _SPELLINGS.get(spelling) or _SPELLINGS.get(normal_spelling(spelling))


def normal_spelling(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_")


def unknown_part_advice(mapping: str, unknown: str) -> str:
    parts = MAPPINGS[mapping]
    if ":" in unknown:
        return "put a space after the colon"
    if mapping == "view" and unknown in MAPPINGS["view.x"]:
        return f"belongs under x or y, as in view.y.{unknown}"
    if mapping == "epilogue" and unknown in ACTIVATIONS:
        return f"did you mean activation: {unknown}?"
    likely = _FOREIGN_PARTS.get(unknown) or closest(unknown, parts)
    return f"did you mean {likely}?" if likely in parts else f"unknown; {mapping} has {', '.join(parts)}"


@lru_cache(maxsize=1024)
def likely_spelling(unknown: str) -> str | None:
    """Other tools' names are not accepted outside tables, so that all problem files use the same ones."""
    word = normal_spelling(unknown[:100])
    if word in _DERIVED:
        return None
    meanings = AMBIGUOUS.get(squashed(word), ()) if len(word) > 2 else ()
    if meant := _HINTS.get(word) or usual_meaning(word) or (meanings[0] if len(meanings) == 1 else None):
        return str(key) if (key := find_key(meant)) else None
    # A slip seldom changes the first letter, or drops a whole word.
    known = [each for each in (*_SPELLINGS, "sweep") if each[0] == word[:1] and not each.startswith(f"{word}_")]
    likely = closest(word, known, _SLIP_SIMILARITY)
    # No one can tell which axis or side is meant by stride_0 or pad_b.
    is_unknown_axis = likely in _SPELLINGS and _SPELLINGS[likely].field in word.split("_")
    return None if is_unknown_axis else likely


def unknown_field_advice(unknown: str) -> str:
    if unknown in _DERIVED:
        return "follows from the other fields; leave it out"
    if unknown == "sweep":
        return "belongs directly in a problem of a YAML file; inline, commas sweep: n=1,8"
    mapping, _, part = normal_spelling(unknown).rpartition(".")
    if mapping in MAPPINGS:
        return unknown_part_advice(mapping, part)
    if likely := likely_spelling(unknown):
        return f"did you mean {likely}?"
    if ":" in unknown:
        return "put a space after the colon"
    if unknown.isdigit():
        return "not a field; several values need brackets: [56, 40]"
    return f"not a field; the fields are {', '.join(FIELDS)}"
