"""Reads a field's value, or a sweep of values, from its text as typed, whatever the format it came in."""

import re
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from math import prod
from random import Random
from typing import Any, TypeAlias, TypeVar

from convprof.problems.elements import ELEMENTS, INPUT_DTYPES
from convprof.problems.epilogue import Epilogue, number_text
from convprof.problems.fields import FLAG_FIELDS, Key
from convprof.problems.mistakes import MAX_FILTER, MAX_INTEGER, MAX_NAME_LENGTH, Mistake, closest, shortened
from convprof.problems.problem import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    DYNAMIC_FIELDS,
    OPS,
    STATISTICS,
    View,
    Views,
    in_dynamic_order,
)

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Combinations(Sequence[_Value]):
    """`make` called with each combination of its keywords' values. The last keyword varies fastest."""

    make: Callable[..., _Value]
    keywords: tuple[tuple[str, Sequence[object]], ...]

    def __len__(self) -> int:
        return prod(len(values) for _, values in self.keywords)

    def __getitem__(self, index: Any) -> Any:
        index, chosen = range(len(self))[index], {}
        for name, values in reversed(self.keywords):
            index, place = divmod(index, len(values))
            chosen[name] = values[place]
        return self.make(**chosen)


@dataclass(frozen=True)
class _Joined(Sequence[_Value]):
    parts: tuple[Sequence[_Value], ...]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return self.parts[part][index - self._starts[part]]


def joined(parts: Iterable[Sequence[_Value]]) -> Sequence[_Value]:
    """Concatenates the parts lazily, dropping repeated parts. Parts that only overlap give some values twice."""
    distinct: dict[Hashable, Sequence[_Value]] = {}
    for part in parts:
        for piece in [(value,) for value in part] if isinstance(part, tuple) or len(part) < 2 else [part]:
            distinct.setdefault(piece, piece)
    if all(isinstance(piece, tuple) for piece in distinct.values()):
        return tuple(piece[0] for piece in distinct.values())
    return _Joined(tuple(distinct.values()))


def sampled(values: Sequence[_Value], turn: int, rng: Random) -> _Value:
    """An even `turn` takes the values in order. An odd one favours the first and last, as most rules are bounds."""
    if turn % 2 == 0:
        return values[turn // 2 % len(values)]
    return values[rng.choice((0, -1, rng.randrange(len(values))))]


@dataclass(frozen=True, slots=True)
class UnevenPad:
    before: int
    after: int

    def __str__(self) -> str:
        return f"{self.before}:{self.after}"


Typed: TypeAlias = "str | tuple[Typed, ...]"  # text as the user typed it, or a list of such
Scalar: TypeAlias = int | str | UnevenPad
Value: TypeAlias = Scalar | tuple[Scalar, ...] | float | Epilogue | Views | View | None  # a tuple is per axis

_PAD_WORDS = ("same", "valid", "causal")
_WORDS = {
    "op": OPS,
    "dtype": INPUT_DTYPES,
    "out_dtype": tuple(ELEMENTS),
    "layout": (*CHANNELS_LAST, *CHANNELS_FIRST, "channels_last", "channels_first"),
    "statistics": ("none", *STATISTICS),
}
# The names of types that CUTLASS and oneDNN share.
SHORT_DTYPES = {"f64": "fp64", "f32": "fp32", "f16": "fp16", "bf16": "bf16", "s8": "int8", "s32": "int32"}
DTYPE_ALIASES = SHORT_DTYPES | {
    alias: name
    for name, aliases in {
        "fp64": "float64 double",
        "fp32": "float32 float single",
        "tf32": "tfloat32 tensorfloat32",
        "fp16": "float16 half",
        "bf16": "bfloat16",
        "fp8_e4m3": "float8_e4m3fn float8_e4m3 fp8_e4m3fn e4m3",
        "fp8_e5m2": "float8_e5m2 e5m2",
        "int8": "i8",
        "uint8": "u8",
        "int32": "i32",
    }.items()
    for alias in aliases.split()
}
OP_ALIASES = {
    alias: op
    for op, aliases in {
        "fprop": "forward fwd",
        "dgrad": "backward_data bwd_data bwd_d",
        "wgrad": "backward_weights backward_filter bwd_weight bwd_weights bwd_filter bwd_w wrw",
    }.items()
    for alias in aliases.split()
}
_ALIASES = {
    "op": OP_ALIASES,
    "dtype": DTYPE_ALIASES,
    "out_dtype": DTYPE_ALIASES,
    "layout": {"channels_last_3d": "ndhwc", "nlc": "nwc", "ncl": "ncw"},
    "statistics": dict.fromkeys(("false", "null", "~"), "none"),
}
_DYNAMIC_ALIASES = {"batch": "n", "c": "channels", "k": "channels", "kernel_size": "filter", "padding": "pad"}
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_LEAST_IN_VIEW = {"channels": 1, "channel_offset": 0, "row_pitch": 1}
_INTEGER = re.compile(r"[+-]?[0-9]+(_[0-9]{3})*")
_AXIS_SEPARATOR = re.compile("[xX×]")


def read_values(key: Key, typed: Typed) -> tuple[Value, ...]:
    """The values that a field takes in turn: one, unless it is swept."""
    if isinstance(typed, str):
        return _read_text(key, typed)
    if not typed:
        raise Mistake("the list is empty; give a value or leave the field out")
    if key.takes_axes:
        return (_read_axes(key, typed),)
    if key.field == "pad":
        return (_read_pad(typed),)
    return read_sweep(key, typed)


def read_sweep(key: Key, items: Iterable[Typed]) -> tuple[Value, ...]:
    values = tuple(dict.fromkeys(value for item in items for value in read_values(key, item)))
    if not values:
        raise Mistake("the list is empty; give a value or leave the field out")
    if key.field in ("name", "count") and len(values) > 1:
        raise Mistake("cannot be swept; give one value")
    if key.field == "dynamic" and all(value in DYNAMIC_FIELDS for value in values):  # nobody means a sweep by this
        return (_dynamic_value("+".join(map(str, values))),)
    return values


def read_integer(text: str, least: int, most: int = MAX_INTEGER) -> int:
    text = text.strip()
    if not _INTEGER.fullmatch(text):
        raise Mistake(f"expected a whole number, got {shortened(text)!r}" if text else "a number is missing")
    # Python refuses to convert thousands of digits.
    number = int(text) if len(text) < 100 else most + 1
    if number < least:
        raise Mistake(f"must be at least {least}, got {shortened(text)}")
    if number > most:
        raise Mistake(f"must be at most {most:,}, got {shortened(text)}")
    return number


def read_truth(word: str) -> bool:
    if word not in _TRUTHS:
        raise Mistake(f"expected true or false, got {shortened(word)!r}")
    return _TRUTHS[word]


def integer_bounds(key: Key) -> tuple[int, int] | None:
    """The least and the most that a field may be, or None if it is no quantity."""
    if (least := _LEAST_IN_VIEW.get(key.part.rpartition(".")[2])) is not None:
        return least, MAX_INTEGER
    if key.field in _WORDS or key.field in ("name", "count", "epilogue", "view", "dynamic", *FLAG_FIELDS):
        return None
    return 0 if key.field in ("pad", "output_pad") else 1, MAX_FILTER if key.field == "filter" else MAX_INTEGER


def value_text(value: Value) -> str:
    """The short form of a value, which reads back as it is."""
    if isinstance(value, tuple):
        return "x".join(map(str, value)) if len(value) > 1 else f"[{value[0]}]"
    if isinstance(value, Epilogue | Views | View):
        return mapping_text(value.stated())
    if isinstance(value, float):
        return number_text(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def mapping_text(stated: Mapping[str, Any], space: str = "") -> str:
    """The text is safe between a shell's double quotes. With a space after each colon and comma, it is YAML."""

    def text(name: str, value: Any) -> str:
        if isinstance(value, dict):
            return mapping_text(value, space)
        return f"'{value}'" if name == "expr" else value_text(value)

    return "{" + f",{space}".join(f"{name}:{space}{text(name, value)}" for name, value in stated.items()) + "}"


@lru_cache(maxsize=4096)
def _read_text(key: Key, text: str) -> tuple[Value, ...]:
    if key.field == "name":
        if len(text) > MAX_NAME_LENGTH:
            raise Mistake(f"must be at most {MAX_NAME_LENGTH:,} characters long")
        # A command line can hold bytes that are not text, and that no output could then encode.
        return (text.encode(errors="backslashreplace").decode(),)
    word = text.strip().lower()
    if not word:
        raise Mistake("has no value; give one or leave the field out")
    if key.field == "dynamic":
        return (_dynamic_value(word),)
    if "," in word:
        items = shortened(word.strip("()"))
        if key.takes_axes:
            raise Mistake(f"write [{items}] for one value per axis, or sweep: {{{key}: [{items}]}} for a sweep")
        raise Mistake(f"write numbers without commas, and a sweep in brackets: [{items}]")
    if key.field == "op" and word == "all":
        return OPS
    if key.takes_axes and _AXIS_SEPARATOR.search(word):
        return (_read_axes(key, tuple(_AXIS_SEPARATOR.split(word))),)
    return (_read_scalar(key, word),)


def read_dynamic(text: str) -> tuple[str, ...]:
    """The fields that the text names, with + or commas between them."""
    if (word := text.strip().lower()) in ("none", "null", "~", "false", "all"):
        return DYNAMIC_FIELDS if word == "all" else ()
    words = re.split(r"\s*[+,]\s*", word)
    return in_dynamic_order(
        [read_word(each, DYNAMIC_FIELDS, _DYNAMIC_ALIASES, "all, none, or some of ") for each in words]
    )


def _dynamic_value(text: str) -> str:
    return "+".join(read_dynamic(text)) or "none"


def _read_axes(key: Key, items: tuple[Typed, ...]) -> tuple[Scalar, ...]:
    if len(items) > 3:
        raise Mistake(
            f"has {len(items)} axes, and a problem has 1 to 3. {axes_or_sweep(key, map(_typed_text, items[:20]))}"
        )
    if key.field == "pad":
        return tuple(map(_read_pad, items))
    if not all(isinstance(item, str) and not _AXIS_SEPARATOR.search(item) for item in items):
        raise Mistake(f"each axis takes one number. {axes_or_sweep(key, map(_typed_text, items))}")
    return tuple(_read_scalar(key, str(item)) for item in items)


def axes_or_sweep(key: Key, items: Iterable[str], example: str = "3, 5") -> str:
    """Suggests both things that a list of the wrong shape is likely to mean."""
    listed = shortened(", ".join(items), 60)
    return f"A list here is one value per axis, as in {key}: [{example}]; to sweep, write sweep: {{{key}: [{listed}]}}"


def _typed_text(typed: Typed) -> str:
    return typed if isinstance(typed, str) else f"[{', '.join(map(_typed_text, typed[:20]))}]"


def _read_scalar(key: Key, word: str) -> Scalar:
    if key.field in _WORDS:
        return read_word(word.removeprefix("torch."), _WORDS[key.field], _ALIASES[key.field])
    if key.field in FLAG_FIELDS:
        return False if key.field == "filter_scale" and word in ("none", "null", "~") else read_truth(word)
    if key.field == "pad":
        return _read_pad(word)
    if key.field == "groups" and word.isalpha():
        return read_word(word, ("depthwise",), {}, "a whole number or ")
    return read_integer(word, *integer_bounds(key) or (1, MAX_INTEGER))


def _read_pad(typed: Typed) -> Scalar:
    """The padding of one axis."""
    if isinstance(typed, str):
        word = typed.strip().lower()
        if word.isalpha():
            return read_word(word, _PAD_WORDS, {}, "a whole number, before:after or ")
        if ":" not in word:
            return read_integer(word, 0)
        typed = tuple(word.split(":"))
    match typed:
        case (str(before), str(after)):
            return UnevenPad(read_integer(before, 0), read_integer(after, 0))
    raise Mistake(
        f"one axis takes a number, [before, after] or before:after, got {shortened(_typed_text(typed))}; "
        "to sweep, put the list under sweep:"
    )


def read_word(word: str, known: tuple[str, ...], aliases: Mapping[str, str], others: str = "") -> str:
    meant = aliases.get(word, word)
    if meant in known:
        return meant
    likely = closest(word, known) if meant not in ELEMENTS else None
    guess = f"did you mean {likely}? Expected" if likely else "expected"
    raise Mistake(f"got {shortened(word)!r}; {guess} {others}{', '.join(known)}")
