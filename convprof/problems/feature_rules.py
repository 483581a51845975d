"""How `epilogue`, `view` and `filter_scale` fit the rest of a problem, and the one form that equal meanings share."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from convprof.problems.entry import Setting
from convprof.problems.epilogue import Epilogue
from convprof.problems.fields import Fault, Key
from convprof.problems.problem import Problem
from convprof.problems.values import Value
from convprof.problems.view import View, Views


def with_features(problem: Problem, given: Iterable[tuple[Setting, Value]]) -> Problem:
    """`given` has the settings of `epilogue` and `view` that hold. A part changes the mapping that it lies in."""
    whole: dict[str, Any] = {"epilogue": Epilogue(), "view": Views()}
    for setting, value in sorted(given, key=lambda pair: len(pair[0].key.part)):
        field, *path = str(setting.key).split(".")
        whole[field] = _with_part(whole[field], path, value)
    epilogue = replace(whole["epilogue"], expr=None) if whole["epilogue"].expr == "acc" else whole["epilogue"]
    if whole["epilogue"].expr and epilogue != Epilogue():
        epilogue = whole["epilogue"]  # even a bare acc excludes the other keys
    views = Views(*(_normalised(getattr(whole["view"], tensor), problem, tensor) for tensor in "xy"))
    return replace(problem, epilogue=epilogue if epilogue.stated() else None, view=views if views.stated() else None)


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
