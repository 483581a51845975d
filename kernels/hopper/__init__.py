"""Dense channels-last 2D fprop on Hopper's copy engine and wgmma, with the shape compiled in."""

import ctypes
from collections.abc import Sequence
from dataclasses import asdict
from math import prod
from pathlib import Path

from convprof.kernel import ELEMENTS, Bound, Built, Config, Operands, Problem, Target, compile_cuda, launcher

from . import constants, tensor_maps
from .plan import Plan, Tiling
from .tilings import ranked

DEVICE = "cuda"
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
        return f"{' or '.join(constants.WGMMA)} inputs (got {problem.dtype})"
    for name, channels, multiple in (("c", problem.c, 16 // ELEMENTS[problem.dtype].bytes), ("k", problem.k, 8)):
        if channels % multiple:
            return f"{name} to be a multiple of {multiple} (got {channels})"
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
    binary = compile_cuda(_SOURCE, target, headers={"constants.cuh": constants.header(plan)})
    return Built(plan, [binary], shared_bytes=plan.shared_bytes)


def bind(built: Built, operands: Operands) -> Bound:
    plan: Plan = built.state
    problem, tiling, x, w, y = plan.problem, plan.tiling, operands.a, operands.b, operands.out
    c, k, pixels_loaded = problem.c, problem.k, tiling.tile_m // tiling.cluster_n
    if plan.is_pointwise:
        x_map = tensor_maps.tiled(x, (c, plan.pixels, 1), (c, c), pixels_loaded)
    else:
        x_map = tensor_maps.im2col(x, problem, pixels_loaded)
    w_map = tensor_maps.tiled(w, (c, k, problem.taps), (problem.taps * c, c), tiling.tile_n // tiling.cluster_m)
    y_map = tensor_maps.tiled(y, (k, plan.pixels, 1), (k, k), 16) if plan.is_staged else tensor_maps.UNUSED
    arguments = [x_map, w_map, y_map, ctypes.c_void_p(y.pointer)]
    threads = (tiling.consumers + 1) * 128
    return Bound(launcher(built.binaries[0], "hopper_fprop", plan.grid, threads, arguments, plan.shared_bytes))
