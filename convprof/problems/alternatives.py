"""The problems near a given one, which a model could use in its place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from convprof.errors import InputError
from convprof.problems.elements import ELEMENTS
from convprof.problems.inline import to_inline
from convprof.problems.problem import CHANNELS_FIRST, CHANNELS_LAST, Problem
from convprof.problems.sources import load_problems

_NEAR_TYPES = {
    "fp64": ("fp32",),
    "fp32": ("tf32", "fp16", "bf16"),
    "tf32": ("fp16", "bf16"),
    "fp16": ("bf16",),
    "bf16": ("fp16",),
    "fp8_e4m3": ("fp8_e5m2",),
    "fp8_e5m2": ("fp8_e4m3",),
}
_CHANNEL_MULTIPLE = 8


@dataclass(frozen=True, slots=True)
class Change:
    kind: str  # "layout", "type" or "channels"
    settings: tuple[str, ...]  # as --set takes them
    cost: str  # what the measured time does not show


def near_changes(problem: Problem, has_tf32: bool) -> list[Change]:
    """A view keeps its layout and channels, which are those of the tensor around it."""
    dtypes = [dtype for dtype in _NEAR_TYPES.get(problem.dtype, ()) if has_tf32 or dtype != "tf32"]
    changes = [_type_change(problem, dtype) for dtype in dtypes]
    if not problem.view:
        layout = (CHANNELS_FIRST if problem.channels_last else CHANNELS_LAST)[problem.rank - 1]
        changes.insert(0, Change("layout", (f"layout={layout}",), "the layers around it must use that layout too"))
        if padded := _padded_channels(problem):
            changes.append(Change("channels", padded, "the tensors must be stored padded, with zero filters"))
    return [change for change in changes if changed(problem, [change])]


def changed(problem: Problem, changes: Sequence[Change]) -> Problem | None:
    """None if that is no valid problem."""
    settings = [setting for change in changes for setting in change.settings]
    try:
        (other,) = load_problems([to_inline(problem)], settings)
    except InputError:
        return None
    return replace(other, name="/".join([problem.name, *settings]))


def _type_change(problem: Problem, dtype: str) -> Change:
    old, new = ELEMENTS[problem.dtype], ELEMENTS[dtype]
    losses = ["precision"] if dtype == "tf32" or new.precision_bits < old.precision_bits else []
    if problem.dtype == "tf32" and dtype == "fp16":
        losses = []  # both multiply 11 bits
    if new.min_exponent > old.min_exponent:
        losses.append("range")
    return Change("type", (f"dtype={dtype}",), f"{dtype} has less {' and '.join(losses)}")


def _padded_channels(p: Problem) -> tuple[str, ...]:
    """Depthwise layers get more groups, and the others wider ones."""
    if p.groups == p.c > 1:
        groups = _rounded_up(p.c, _CHANNEL_MULTIPLE)
        padded = {"c": groups, "k": p.k // p.c * groups, "groups": groups}
    else:
        padded = {field: _rounded_up(getattr(p, field), _CHANNEL_MULTIPLE * p.groups) for field in "ck"}
    return tuple(f"{field}={value}" for field, value in padded.items() if value != getattr(p, field))


def _rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
