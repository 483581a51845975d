"""Names for problems that have none, or that share one. They need no quotes in a shell and are no globs."""

import hashlib

from convprof.problems.epilogue import Epilogue
from convprof.problems.fields import FLAG_FIELDS, MAPPINGS, Key
from convprof.problems.inline import short_fields
from convprof.problems.problem import Problem
from convprof.problems.values import Value, value_text
from convprof.problems.view import View, Views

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
    """An expression is full of the shell's own marks."""
    return hashlib.sha256(expr.encode()).hexdigest()[:8]
