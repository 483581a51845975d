"""The fields of a problem, and every way to spell them."""

from dataclasses import dataclass

from convprof.problems.mistakes import closest

AXIS_FIELDS = ("size", "filter", "stride", "dilation", "pad", "output_pad")
LATER_FIELDS = ("epilogue", "filter_scale", "view")
FIELDS = ("name", "n", "c", "k", *AXIS_FIELDS, "groups", "op", "transposed", "dtype", "out_dtype", "layout", "count")

_ALIASES = {
    "batch": "n",
    "in_channels": "c",
    "out_channels": "k",
    "kernel_size": "filter",
    "padding": "pad",
    "output_padding": "output_pad",
    "g": "groups",
}
# Other tools' words. They earn a hint but are not accepted, so that files stay alike.
_FOREIGN = {
    "kernel": "filter",
    "kh": "r",
    "kw": "s",
    "kd": "t",
    "ic": "c",
    "cin": "c",
    "channels": "c",
    "oc": "k",
    "cout": "k",
    "filters": "k",
    "mb": "n",
    "batch_size": "n",
    "depth": "d",
    "height": "h",
    "width": "w",
    "precision": "dtype",
    "format": "layout",
    "channels_last": "layout",
    "channels_first": "layout",
    "depthwise": "groups",
}
_DERIVED = ("id", "out_size", "flops", "bytes")


@dataclass(frozen=True, slots=True)
class Key:
    """A field, or one axis of it."""

    field: str
    axis: int = 0  # counted from the innermost, so that it holds at any rank: w is 1, h 2, d 3; 0 is the whole field

    @property
    def takes_axes(self) -> bool:
        return self.axis == 0 and self.field in AXIS_FIELDS

    def __str__(self) -> str:
        if not self.axis:
            return self.field
        letter = ("srt" if self.field == "filter" else "whd")[self.axis - 1]
        return letter if self.field in ("size", "filter") else f"{self.field}_{letter}"


def _spellings() -> dict[str, Key]:
    keys = {field: Key(field) for field in (*FIELDS, *LATER_FIELDS)}
    keys |= {alias: Key(field) for alias, field in _ALIASES.items()}
    for spelling, whole in list(keys.items()):
        if whole.takes_axes:
            for axis, letter in enumerate("whd", 1):
                key = Key(whole.field, axis)
                keys[str(key)] = keys[f"{spelling}_{letter}"] = key
    return keys


_SPELLINGS = _spellings()


def find_key(spelling: str) -> Key | None:
    return _SPELLINGS.get(spelling) or _SPELLINGS.get(spelling.strip().lower().replace("-", "_"))


def likely_spelling(unknown: str) -> str | None:
    if unknown in _DERIVED:
        return None
    return _FOREIGN.get(unknown.lower()) or closest(unknown, (*_SPELLINGS, "sweep"))


def unknown_field_advice(unknown: str) -> str:
    if unknown in _DERIVED:
        return "follows from the other fields; leave it out"
    if unknown == "sweep":
        return "belongs directly in a problem of a YAML file; inline, commas sweep: n=1,8"
    if likely := likely_spelling(unknown):
        return f"did you mean {likely}?"
    if ":" in unknown:
        return "put a space after the colon"
    if unknown.isdigit():
        return "not a field; several values need brackets: [56, 40]"
    return f"not a field; the fields are {', '.join(FIELDS)}"
