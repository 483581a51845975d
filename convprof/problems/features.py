"""Reads `epilogue` and `view`, gives equal meanings one form, and checks that every feature fits the problem."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

from convprof.problems.entry import Setting
from convprof.problems.epilogue import ACTIVATIONS, Epilogue, parse, read_number
from convprof.problems.fields import MAPPINGS, Fault, Key, normal_spelling, unknown_part_advice
from convprof.problems.mistakes import MAX_MAPPING_SWEEP, MOST_GATHERED, InnerMistakes, Mistake, shortened
from convprof.problems.problem import Problem, View, Views
from convprof.problems.values import Combinations, Value, integer_bounds, joined, read_integer, read_truth, read_word
from convprof.problems.yaml_tree import Node

_NOTHING = ("", "~", "null", "none", "false")
_MAY_BE_NONE = ("activation", "expr", "channels", "row_pitch")
_SUMMED_DTYPES = ("fp16", "bf16", "tf32", "fp32")
_TYPES: dict[str, Callable[..., Value]] = {"epilogue": Epilogue, "view": Views, "view.x": View, "view.y": View}
_EXAMPLES = {"epilogue": "{bias: true, activation: relu}", "view": "{y: {channels: 96, channel_offset: 32}}"}


def read_feature(key: Key, node: Node) -> Sequence[Value]:
    """Returns the field's values, not yet normalised. A list at any level is a sweep."""
    found: list[tuple[int, str]] = []
    values = _values(key, node, found)
    if found:
        raise InnerMistakes(found)
    return values


def _values(key: Key, node: Node, found: list[tuple[int, str]]) -> Sequence[Value]:
    if len(found) >= MOST_GATHERED:
        return ()
    try:
        if isinstance(node.value, str):
            return (_read_text(key, node.value),)
        if isinstance(node.value, dict):
            return _mapping(key, node.value, found)
        if not node.value:
            raise Mistake("the list is empty; give a value or leave it out")
        return joined(_values(key, item, found) for item in node.value)
    except Mistake as mistake:
        found.append((node.line, f"{key}: {mistake}"))
        return ()


def _mapping(key: Key, members: dict[str, Node], found: list[tuple[int, str]]) -> Sequence[Value]:
    if str(key) not in MAPPINGS:
        raise Mistake("expected a value, not a mapping")
    expr = members.get("expr")
    if expr and isinstance(expr.value, str) and "(" in expr.value and any(name[-1:] == ")" for name in members):
        raise Mistake('a comma ends a value between braces; put the expression in quotes: {expr: "min(acc, 6)"}')
    parts: dict[str, Sequence[Value]] = {}
    for spelling, node in members.items():
        name = normal_spelling(spelling)
        if name not in MAPPINGS[str(key)]:
            found.append((node.line, f"{key}.{shortened(spelling)}: {unknown_part_advice(str(key), name)}"))
        elif name in parts:
            found.append((node.line, f"{key}.{name}: given twice; keep one"))
        else:
            parts[name] = _values(key.inner(name), node, found)
    if prod(map(len, parts.values())) > MAX_MAPPING_SWEEP:
        raise Mistake(f"its lists give over {MAX_MAPPING_SWEEP:,} combinations, the limit; sweep fewer values")
    combinations = Combinations(_TYPES[str(key)], tuple(parts.items()))
    return combinations if len(combinations) > 1 else tuple(combinations)


@lru_cache(maxsize=4096)
def _read_text(key: Key, text: str) -> Value:
    word, name = text.strip().lower(), key.part.rpartition(".")[2]
    if str(key) in MAPPINGS:
        if word in _NOTHING:
            return _TYPES[str(key)]()
        raise Mistake(f"expected none or a mapping, got {shortened(text)!r}; {_mapping_advice(key, word)}")
    if not word:
        raise Mistake("has no value; give one or leave it out")
    if name in _MAY_BE_NONE and word in _NOTHING:
        return None
    if name == "expr":
        return str(parse(text))
    if name == "activation":
        return read_word(word, ACTIVATIONS, {"swish": "silu"}, "none, ")
    if name in ("alpha", "beta"):
        return read_number(word)
    if bounds := integer_bounds(key):
        return read_integer(word, *bounds)
    return read_truth(word)


def _mapping_advice(key: Key, word: str) -> str:
    if ":" in word:
        return "put it between braces, and on a command line in quotes, or the shell takes the braces away"
    if key.field == "epilogue" and word in ACTIVATIONS:
        return f"write {{activation: {word}}}"
    if key.field == "epilogue" and "acc" in word:
        return f'write {{expr: "{shortened(word)}"}}'
    return f"write one such as {_EXAMPLES.get(str(key), '{channels: 96, channel_offset: 32}')}"


def with_features(problem: Problem, given: Iterable[tuple[Setting, Value]]) -> Problem:
    """`given` has the settings of `epilogue` and `view` that hold. A part changes the mapping that it lies in."""
    whole: dict[str, Any] = {"epilogue": Epilogue(), "view": Views()}
    for setting, value in sorted(given, key=lambda pair: len(pair[0].key.part)):
        field, *path = str(setting.key).split(".")
        whole[field] = _with_part(whole[field], path, value)
    # A bare acc is no epilogue, but it still excludes the other keys.
    epilogue = None if whole["epilogue"] in (Epilogue(), Epilogue(expr="acc")) else whole["epilogue"]
    views = Views(*(_normalised(getattr(whole["view"], tensor), problem, tensor) for tensor in "xy"))
    return replace(problem, epilogue=epilogue, view=views if views.stated() else None)


def feature_faults(problem: Problem) -> Iterator[Fault]:
    if problem.epilogue:
        if problem.op != "fprop":
            yield Key("epilogue"), f"is only for fprop, and op is {problem.op}; leave it out, or use op: fprop"
        elif problem.epilogue.expr and (others := [name for name in problem.epilogue.stated() if name != "expr"]):
            yield (
                Key("epilogue", part="expr"),
                f"is the whole epilogue and excludes {', '.join(others)}; "
                "write everything in it, as in relu(0.5 * acc + bias), or leave it out",
            )
    if problem.filter_scale and (problem.op != "fprop" or problem.transposed):
        what = "this problem is transposed" if problem.transposed else f"op is {problem.op}"
        yield Key("filter_scale"), f"is only for plain fprop, and {what}; leave it out"
    if problem.statistics:
        if problem.op != "fprop":
            yield Key("statistics"), f"is only for fprop, and op is {problem.op}; leave it out, or use op: fprop"
        elif problem.out_dtype not in _SUMMED_DTYPES:
            yield Key("statistics"), f"needs an out_dtype of {', '.join(_SUMMED_DTYPES)}, got {problem.out_dtype}"
        elif problem.dynamic or problem.view_of("y") != View():
            yield Key("statistics"), f"excludes {'dynamic' if problem.dynamic else 'a view of y'}; leave one out"
    if problem.view:
        for tensor in "xy":
            yield from _view_faults(problem, tensor)


def _with_part(whole: Any, path: list[str], value: Value) -> Any:
    return replace(whole, **{path[0]: _with_part(getattr(whole, path[0]), path[1:], value)}) if path else value


def _normalised(view: View, problem: Problem, tensor: str) -> View:
    return replace(
        view,
        channels=None if view.channels == problem.shape(tensor)[1] else view.channels,
        row_pitch=None if view.row_pitch == _row(view, problem, tensor) else view.row_pitch,
    )


def _row(view: View, problem: Problem, tensor: str) -> int:
    """The elements in a dense row of the wider tensor."""
    _, own, *_, width = problem.shape(tensor)
    return width * (view.channels or own) if problem.channels_last else width


def _view_faults(problem: Problem, tensor: str) -> Iterator[Fault]:
    view, key = problem.view_of(tensor), Key("view", part=tensor)
    _, own, *_, width = problem.shape(tensor)
    if (needed := view.channel_offset + own) > (view.channels or own):
        yield (
            key.inner("channels" if view.channels else "channel_offset"),
            f"{'c' if tensor == 'x' else 'k'}={own} channels from offset {view.channel_offset} do not fit in "
            f"{view.channels or own}; set channels, those of the wider tensor, to at least {needed}",
        )
    elif view.row_pitch and view.row_pitch < (row := _row(view, problem, tensor)):
        parts = f"width {width} × {view.channels or own} channels" if problem.channels_last else "the width"
        yield key.inner("row_pitch"), f"must be at least a row, {row} elements ({parts}), got {view.row_pitch}"
