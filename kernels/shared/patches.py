"""A patch embedding restated as the plain matrix product that it is, on the same memory."""

from dataclasses import replace
from typing import Any

from convprof.kernel import CHANNELS_LAST, ROLES, Operands, Problem


def with_patches_as_channels(problem: Problem) -> Problem:
    """Where windows do not overlap and their taps lie together in memory, those taps are just more channels."""
    needs_channels = problem.op == "dgrad" and (problem.epilogue or problem.statistics)  # those of x, as they are
    if problem.view or needs_channels:
        return problem
    if set(problem.dynamic) - {"n"}:
        return problem
    merged, can_merge = problem, problem.channels_last and problem.groups == 1
    is_one_window = all(_is_tiled(problem, axis) and problem.out_size[axis] == 1 for axis in range(problem.rank))
    if is_one_window and not problem.channels_last:
        # With a single pixel, the two layouts are the same memory.
        merged, can_merge = replace(problem, layout=CHANNELS_LAST[problem.rank - 1]), True
    for axis in reversed(range(problem.rank)):
        if not (can_merge and _is_tiled(problem, axis)):
            break
        changes = {"size": problem.out_size[axis], "filter": 1, "stride": 1, "dilation": 1}
        axes: dict[str, Any] = {
            name: (*getattr(merged, name)[:axis], to, *getattr(merged, name)[axis + 1 :])
            for name, to in changes.items()
        }
        merged = replace(merged, c=merged.c * problem.filter[axis], **axes)
        can_merge = problem.out_size[axis] == 1
    return merged


def _is_tiled(problem: Problem, axis: int) -> bool:
    """Whether the windows cover the axis exactly once."""
    taps, outputs = problem.filter[axis], problem.out_size[axis]
    is_dense = problem.pad[axis] == (0, 0) and problem.span[axis] == taps
    return is_dense and problem.size[axis] == outputs * taps and (outputs == 1 or problem.stride[axis] == taps)


def operands_for(problem: Problem, operands: Operands) -> Operands:
    """With the shapes that the restated problem gives them."""
    tensors = operands.tensors()
    shaped: dict[str, Any] = {
        name: replace(tensors[name], shape=problem.shape(role), strides=problem.strides(role))
        for name, role in zip(("a", "b", "out"), ROLES[problem.op], strict=True)
    }
    return replace(operands, **shaped)
