"""Turns one value for each setting into a valid Problem: the rank, the defaults and the rules between fields."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from convprof.problems.entry import Setting
from convprof.problems.features import feature_faults, with_features
from convprof.problems.fields import AXIS_FIELDS, MAPPINGS, Fault, Key
from convprof.problems.mistakes import MAX_INTEGER
from convprof.problems.problem import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Axes,
    Problem,
    default_fields,
    in_dynamic_order,
    span_of,
)
from convprof.problems.values import Scalar, UnevenPad, Value, axes_or_sweep, value_text

_AXIS_DEFAULTS = {"stride": 1, "dilation": 1, "pad": 0, "output_pad": 0}
_LAYOUT_RANKS = {name: rank for names in (CHANNELS_LAST, CHANNELS_FIRST) for rank, name in enumerate(names, 1)}
_REQUIRED = {
    "c": "the input channels",
    "k": "the output channels",
    "size": "the input's size, such as 56 or 56x40",
    "filter": "the filter's size, such as 3 or 1x7",
}


class Invalid(Exception):
    """The settings make no problem. Each fault names the field to blame."""

    def __init__(self, *faults: Fault) -> None:
        self.faults = faults


def missing_fields(settings: Sequence[Setting]) -> list[Fault]:
    given = {setting.key.field for setting in settings}
    for setting in settings:
        if setting.key.field == "groups" and all(groups == "depthwise" for groups in setting.values):
            given.add("k")
    return [(Key(field), f"missing; give {what}") for field, what in _REQUIRED.items() if field not in given]


def resolve(settings: Sequence[Setting], values: Sequence[Value], name: str) -> Problem:
    """`settings` lack no required field, and `values` has one of the values of each."""
    whole: dict[str, Any] = dict(_AXIS_DEFAULTS)
    single_axes: list[tuple[Key, Value]] = []
    mappings: list[tuple[Setting, Value]] = []
    for setting, value in zip(settings, values, strict=True):
        if setting.key.axis:
            single_axes.append((setting.key, value))
        elif setting.key.field in MAPPINGS:
            mappings.append((setting, value))
        else:
            whole[setting.key.field] = value
    rank = _rank(whole, single_axes)
    if single_axes:
        _refuse_axes_given_twice(settings, whole)
        _apply_single_axes(whole, single_axes, rank)
    fields = default_fields(rank, whole.get("dtype", "fp16")) | {"k": whole["c"]} | whole
    fields["name"] = name
    fields |= {field: (whole[field],) * rank for field in AXIS_FIELDS if not isinstance(whole[field], tuple)}
    paddings = map(partial(_padding, fields["transposed"]), *(fields[field] for field in AXIS_FIELDS))
    fields["pad"], fields["output_pad"] = zip(*paddings, strict=True)
    if fields["groups"] == "depthwise":
        fields["groups"] = fields["c"]
    channels_first = fields["layout"] in (*CHANNELS_FIRST, "channels_first")
    fields["layout"] = (CHANNELS_FIRST if channels_first else CHANNELS_LAST)[rank - 1]
    fields["dynamic"] = in_dynamic_order(fields.get("dynamic", "").split("+"))
    fields["statistics"] = None if fields["statistics"] == "none" else fields["statistics"]
    problem = Problem(**fields)
    if mappings:
        problem = with_features(problem, mappings)
    rules = (_channel_faults, _type_faults, _geometry_faults, feature_faults)
    if faults := [fault for rule in rules for fault in rule(problem)]:
        raise Invalid(*faults)
    return problem


def _rank(whole: dict[str, Any], single_axes: list[tuple[Key, Value]]) -> int:
    per_axis = [field for field in AXIS_FIELDS if isinstance(whole.get(field), tuple)]
    if per_axis:
        rank = len(whole[per_axis[0]])
        for field in per_axis:
            if len(whole[field]) != rank:
                raise Invalid((Key(field), _wrong_length(field, whole[field], per_axis[0], rank)))
        for key, _ in single_axes:
            if key.axis > rank:
                raise Invalid((key, f"no such axis: {per_axis[0]} makes this a {rank}D problem"))
        return rank
    outermost = max((key.axis for key, _ in single_axes), default=0)
    if "size" not in whole or "filter" not in whole:
        return outermost
    return max(outermost, _LAYOUT_RANKS.get(whole.get("layout", ""), 2))


def _wrong_length(field: str, axes: tuple[Scalar, ...], other: str, rank: int) -> str:
    fitted = ", ".join(map(str, (axes * rank)[:rank]))
    advice = axes_or_sweep(Key(field), map(str, axes), example=fitted)
    if field == "pad" and all(isinstance(axis, int) for axis in axes) and len(axes) == 2:
        advice += f"; for before and after, write pad: {axes[0]}:{axes[1]}"
    return f"has {len(axes)} {'axis' if len(axes) == 1 else 'axes'}, but {other} has {rank}. {advice}"


def _refuse_axes_given_twice(settings: Sequence[Setting], whole: dict[str, Any]) -> None:
    per_axis = {
        (setting.key.field, setting.strength): setting.spelling
        for setting in settings
        if setting.key.takes_axes and isinstance(whole[setting.key.field], tuple)
    }
    for setting in settings:
        if setting.key.axis and (other := per_axis.get((setting.key.field, setting.strength))):
            raise Invalid((setting.key, f"given twice, also in {other}; keep one"))


def _apply_single_axes(whole: dict[str, Any], single_axes: list[tuple[Key, Value]], rank: int) -> None:
    for key, value in single_axes:
        rest = whole.get(key.field)
        axes = list(rest) if isinstance(rest, tuple) else [rest] * rank
        axes[-key.axis] = value
        whole[key.field] = tuple(axes)
    faults = [
        (Key(field, rank - index), f"missing; this {rank}D problem needs every axis of its {field}")
        for field in ("size", "filter")
        if isinstance(whole[field], tuple)
        for index, axis in enumerate(whole[field])
        if axis is None
    ]
    if faults:
        raise Invalid(*faults)


def _padding(
    transposed: bool, size: int, taps: int, stride: int, dilation: int, pad: Scalar, output_pad: int
) -> tuple[tuple[int, int], int]:
    """The (before, after) padding of one axis, and its output padding."""
    if isinstance(pad, int):
        return (pad, pad), output_pad
    if isinstance(pad, UnevenPad):
        return (pad.before, pad.after), output_pad
    if pad == "valid":
        return (0, 0), output_pad
    span = span_of(taps, dilation)
    if transposed:
        # A filter shorter than its stride reaches size * stride only with output padding.
        output_pad = max(output_pad, stride - span)
        total = span - stride + output_pad
        before = total // 2 if pad == "same" else 0
    elif pad == "same":
        total = max((size - 1) // stride * stride + span - size, 0)
        before = total // 2
    else:
        total = before = span - 1
    return (before, total - before), output_pad


def _channel_faults(problem: Problem) -> Iterator[Fault]:
    for field, channels in (("c", problem.c), ("k", problem.k)):
        if channels % problem.groups:
            yield Key("groups"), f"{problem.groups} does not divide {field}={channels}; c and k are totals over groups"


def _type_faults(problem: Problem) -> Iterator[Fault]:
    if problem.dtype == "fp64" and problem.out_dtype != "fp64":
        yield Key("out_dtype"), f"fp64 inputs give only fp64, not {problem.out_dtype}; leave out_dtype out"
    elif problem.dtype != "fp64" and problem.out_dtype == "fp64":
        yield Key("out_dtype"), f"fp64 needs fp64 inputs, and dtype is {problem.dtype}; use fp32"
    elif problem.dtype != "int8" and problem.out_dtype == "int32":
        yield (
            Key("out_dtype"),
            f"int32 needs int8 inputs, and dtype is {problem.dtype}; use a float type, int8 or uint8",
        )


def _geometry_faults(problem: Problem) -> Iterator[Fault]:
    if any(problem.output_pad):
        limits: Axes = tuple(map(max, problem.stride, problem.dilation))
        if not problem.transposed:
            yield Key("output_pad"), "is only for transposed problems; add transposed: true, or leave it out"
        elif any(extra >= limit for extra, limit in zip(problem.output_pad, limits, strict=True)):
            got = value_text(problem.output_pad)
            yield Key("output_pad"), f"must be less than the stride or the dilation ({value_text(limits)}), got {got}"
    if min(problem.out_size) < 1:
        if problem.transposed:
            yield Key("pad"), "crops away the whole output of this transposed problem; lower it"
        else:
            padded = tuple(size + sum(pad) for size, pad in zip(problem.size, problem.pad, strict=True))
            yield (
                Key("filter"),
                f"spans {value_text(problem.span)}, more than the padded input of {value_text(padded)}, "
                "so there is no output; raise size or pad",
            )
    elif max(*problem.out_size, *map(max, problem.pad)) > MAX_INTEGER:
        yield Key("size"), f"an axis of the output or its padding would be over {MAX_INTEGER:,}; use smaller values"
