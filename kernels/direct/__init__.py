"""Every valid problem on plain CUDA cores, on every architecture. direct.cu says how an op becomes a product."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, prod
from pathlib import Path

from convprof.kernel import (
    ELEMENTS,
    Bound,
    Built,
    Config,
    Operands,
    Problem,
    Target,
    Tensor,
    bind_scaled,
    build_scaled,
    compile_cuda,
    in_order,
    launcher,
    types_header,
)

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale")
DETERMINISTIC = True
PRIORITY = -1
ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")

_SOURCE = Path(__file__).with_name("direct.cu")
_THREADS = 256
_TILE = 64
_DEPTH = 16
_FEWEST_TILED_COLUMNS = 3
_FEWEST_STEPS_TO_SPLIT = 256
_BLOCKS_PER_SM = 4


@dataclass(frozen=True, slots=True)
class _Plan:
    problem: Problem
    function: str
    blocks: int
    outputs: int
    splits: int
    steps_per_split: int


def configs(problem: Problem, target: Target) -> Sequence[Config]:
    return [{}]


def build(problem: Problem, config: Config, target: Target) -> Built:
    columns = (problem.c if problem.op == "dgrad" else problem.k) // problem.groups
    outputs = prod(problem.shape({"fprop": "y", "dgrad": "x", "wgrad": "w"}[problem.op]))
    if columns >= _FEWEST_TILED_COLUMNS:
        rows = outputs // columns // problem.groups
        function, blocks = "tiled", ceil(rows / _TILE) * problem.groups * ceil(columns / _TILE)
    else:
        function, blocks = "single", ceil(outputs / _THREADS)
    wanted_splits = max(1, min(_BLOCKS_PER_SM * target.sm_count // blocks, problem.terms // _FEWEST_STEPS_TO_SPLIT))
    steps_per_split = ceil(problem.terms / wanted_splits / _DEPTH) * _DEPTH
    splits = ceil(problem.terms / steps_per_split)

    sum_type = ELEMENTS[problem.dtype].accumulator
    reach = (
        size + sum(map(abs, pad)) + span
        for size, pad, span in zip(problem.size, problem.pad, problem.span, strict=True)
    )
    largest_index = max(*(problem.shape(tensor)[0] * problem.strides(tensor)[0] for tensor in "xwy"), *reach)
    defines = {
        "INDEX": "int" if largest_index < 2**30 else "i64",
        "WGRAD": int(problem.op == "wgrad"),
        "DIVIDES": int(problem.op == "dgrad" and max(problem.stride) > 1),
    }
    built = Built(
        _Plan(problem, function, blocks, outputs, splits, steps_per_split),
        [compile_cuda(_SOURCE, target, defines=defines, headers=types_header(problem))],
        workspace_bytes=splits * outputs * ELEMENTS[sum_type].bytes if splits > 1 else 0,
    )
    return build_scaled(built, problem, target)


@bind_scaled
def bind(built: Built, operands: Operands) -> Bound:
    plan, binary = built.state, built.binaries[0]
    pointers = operands.pointers("a", "b", "out", "bias", "residual", "a_offset", "b_offset", "out_offset")
    arguments = [_packed(_shape(plan, operands)), pointers + _packed([operands.workspace])]
    launches = [launcher(binary, plan.function, (plan.blocks, plan.splits), _THREADS, arguments)]
    if plan.splits > 1:
        launches.append(launcher(binary, "reduce", ceil(plan.outputs / _THREADS), _THREADS, arguments))
    return Bound(in_order(launches))


def _packed(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def _three(axes: Sequence[int], absent: int) -> list[int]:
    return [absent] * (3 - len(axes)) + list(axes)


def _walk(
    tensor: Tensor, axis: int, extent: int, scale: Sequence[int], origin: Sequence[int], gathered_stride: int
) -> list[int]:
    """A `Walk` over the spatial axes of `tensor` and the first `extent` of its `axis`."""
    extents = [*_three(tensor.shape[2:], 1), extent]
    strides = [*_three(tensor.strides[2:], 0), tensor.strides[axis]]
    return [prod(extents), *extents, *_three(scale, 0), *_three(origin, 0), gathered_stride, *strides]


def _shape(plan: _Plan, operands: Operands) -> list[int]:
    """The fields of `Shape`, in order."""
    problem, a, b, out = plan.problem, operands.a, operands.b, operands.out
    c, k = problem.c // problem.groups, problem.k // problem.groups
    before, divisor = [pair[0] for pair in problem.pad], [1] * problem.rank
    if problem.op == "dgrad":
        rows = _walk(out, 0, problem.n, [1] * problem.rank, before, a.strides[0])
        steps = _walk(b, 0, k, [-each for each in problem.dilation], [], a.strides[1])
        columns, divisor = c, list(problem.stride)
        strides = [k * a.strides[1], k * b.strides[0], c * out.strides[1], b.strides[1], out.strides[1]]
    else:
        y, w = (out, b) if problem.op == "fprop" else (b, out)
        pixels = _walk(y, 0, problem.n, problem.stride, [-each for each in before], a.strides[0])
        taps = _walk(w, 1, c, problem.dilation, [], a.strides[1])
        rows, steps = (pixels, taps) if problem.op == "fprop" else (taps, pixels)
        dense, stored = (w.strides[0], y.strides[1]) if problem.op == "fprop" else (y.strides[1], w.strides[0])
        columns, strides = k, [c * a.strides[1], k * dense, k * stored, dense, stored]
    gathered = [*_three(a.shape[2:], 1), *_three(a.strides[2:], 0), *_three(divisor, 1)]
    residual = operands.residual or out
    walks = [*rows, *steps, *_walk(residual, 0, residual.shape[0], [], [], 0)]
    return [*walks, columns, problem.groups, plan.steps_per_split, *gathered, *strides, residual.strides[1]]
