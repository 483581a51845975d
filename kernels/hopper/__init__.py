"""Dense channels-last 2D fprop on Hopper's copy engine and wgmma, with the shape compiled in."""

from collections.abc import Sequence
from dataclasses import asdict
from math import prod
from pathlib import Path

from convprof.kernel import (
    ELEMENTS,
    Bound,
    Built,
    Config,
    Operands,
    Problem,
    Target,
    bind_scaled,
    build_scaled,
    compile_cuda,
    launcher,
    types_header,
)

from . import constants, tensor_maps
from .plan import ROW_BYTES, Plan, Tiling, is_aligned, is_pointwise
from .tilings import ranked

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale")
DETERMINISTIC = True
QUICK_CONFIGS = 6
ARCHS = ("sm_90a",)

_SOURCE = Path(__file__).with_name("hopper.cu")
_MOST_PIXELS = 2**31 - 2**16  # the copy engine's coordinates are 32-bit, and the last tile overhangs


def configs(problem: Problem, target: Target) -> Sequence[Config] | str:
    if need := _unmet_need(problem, target):
        return f"needs {need}; direct takes this problem"
    return [asdict(tiling) for tiling in ranked(problem, target)]


def _unmet_need(problem: Problem, target: Target) -> str | None:
    if target.arch not in ARCHS:
        return f"an sm_90a GPU (got {target.arch})"
    if problem.op != "fprop" or problem.groups != 1 or problem.layout != "nhwc":
        return "dense 2D fprop, channels last"
    if problem.dtype not in constants.WGMMA:
        return f"inputs of one of {', '.join(constants.WGMMA)} (got {problem.dtype})"
    size = ELEMENTS[problem.dtype].bytes
    for name, channels, multiple in (("c", problem.c, 16 // size), ("k", problem.k, 8)):
        if channels % multiple:
            return f"{name} to be a multiple of {multiple} (got {channels})"
    if not is_aligned(problem, "x", 16 // size):
        return f"a view of x in multiples of {16 // size} elements"
    if problem.view_of("x").device_offset and not is_pointwise(problem) and problem.c * size % ROW_BYTES:
        return f"c to be a multiple of {ROW_BYTES // size} when x has a device offset (got {problem.c})"
    if max(problem.stride) > tensor_maps.LARGEST_STRIDE:
        return f"a stride of at most {tensor_maps.LARGEST_STRIDE}"
    lower, upper = tensor_maps.corners(problem)
    reach_fits = max(problem.span) - 1 <= tensor_maps.LARGEST_TAP_OFFSET
    if not (reach_fits and all(corner in tensor_maps.CORNER_RANGE for corner in lower + upper)):
        return "padding and a dilated filter that reach at most 128 pixels"
    if problem.n * max(prod(problem.size), prod(problem.out_size)) > _MOST_PIXELS:
        return "fewer than 2^31 pixels"
    return None


def build(problem: Problem, config: Config, target: Target) -> Built:
    plan = Plan(problem, Tiling(**config), target)
    binary = compile_cuda(_SOURCE, target, headers={"constants.cuh": constants.header(plan), **types_header(problem)})
    return build_scaled(Built(plan, [binary], shared_bytes=plan.shared_bytes), problem, target)


@bind_scaled
def bind(built: Built, operands: Operands) -> Bound:
    plan: Plan = built.state
    tiling = plan.tiling
    if plan.is_pointwise:
        x = tensor_maps.pixel_rows(operands.a, bool(operands.a_offset), tiling.tile_m)
    else:
        x = tensor_maps.im2col(operands.a, plan.problem, tiling.tile_m)
    y = tensor_maps.pixel_rows(operands.out, bool(operands.out_offset), 16) if plan.is_staged else tensor_maps.UNUSED
    pointers = operands.pointers("out", "bias", "residual", "a_offset", "out_offset")
    arguments = [x, tensor_maps.filter_rows(operands.b, tiling.tile_n), y, pointers]
    threads = (tiling.consumers + 1) * 128
    return Bound(launcher(built.binaries[0], "hopper_fprop", plan.grid, threads, arguments, plan.shared_bytes))
