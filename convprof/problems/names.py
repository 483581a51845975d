"""Names for problems that have none, or that share one. They need no quotes in a shell and are no globs."""

from convprof.problems.fields import Key
from convprof.problems.inline import short_fields
from convprof.problems.problem import Problem
from convprof.problems.values import Value, value_text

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


def generated_name(problem: Problem) -> str:
    """Such as `c64-56x56-k64-f3-p1`. It spells every field that is not at its default, so no two problems share it."""
    return "-".join(
        field if field == "transposed" else _PREFIXES.get(field, field) + text.strip("[]")
        for field, text in short_fields(problem).items()
    )


def swept_suffix(key: Key, value: Value) -> str:
    text = value_text(value).strip("[]")
    return f"/{text}" if key.field in _SELF_EVIDENT else f"/{key}={text}"
