"""Depthwise convolutions of any rank and filter, native in both layouts, with the shape compiled in."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from functools import lru_cache

from convprof.kernel import (
    Bound,
    Built,
    Config,
    Operands,
    Problem,
    Target,
    bind_scaled,
    build_scaled,
    compile_cuda,
    in_order,
    launcher,
    types_header,
)
from convprof.kernel.gemm import OPTIONS, adder, compile_adder, slices_bytes, varied

from .bands import Bands, BandsPlan
from .blocks import Blocks, arguments, shape_of
from .candidates import on_bands, on_cores, on_strips
from .cores import Cores, CoresPlan
from .costs import Plan, estimate_clocks
from .strips import Strips, StripsPlan

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale")
DETERMINISTIC = True
PRIORITY = 2
QUICK_CONFIGS = 8
ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")

_DTYPES = ("fp32", "tf32", "fp16", "bf16")
_MOST_CONFIGS = 32
_LONGEST_AXIS = 2**30
_METHODS: dict[str, tuple[Callable[..., Plan], Callable[..., object]]] = {
    "cores": (CoresPlan, Cores),
    "bands": (BandsPlan, Bands),
    "strips": (StripsPlan, Strips),
}


@lru_cache(maxsize=64)
def configs(problem: Problem, target: Target) -> Sequence[Config] | str:
    if problem.groups != problem.c or (problem.groups == 1 and problem.k > 1):
        return "takes only depthwise problems and single-channel images"
    if problem.dtype not in _DTYPES:
        return f"needs inputs of one of {', '.join(_DTYPES)} (got {problem.dtype}); direct takes this problem"
    shape = shape_of(problem)
    if problem.k * problem.taps > _LONGEST_AXIS:
        return "needs filters of fewer than 2^30 elements; direct takes this problem"
    if any(abs(walk.origin) + walk.out * walk.stride + walk.reach + walk.size > _LONGEST_AXIS for walk in shape.walks):
        return "needs padded axes shorter than 2^30; direct takes this problem"
    plans: list[Plan] = [*on_cores(shape, target), *dict.fromkeys(on_bands(shape, target)), *on_strips(shape, target)]
    ranked = varied(plans, estimate_clocks, _kind)
    chosen = ranked[:_MOST_CONFIGS]
    for method in _METHODS:  # so that `--config` can pin any
        chosen += [plan for plan in ranked if plan.name == method][:QUICK_CONFIGS]
    offered = [{"method": plan.name} | asdict(plan.config) for plan in dict.fromkeys(chosen)]
    return offered or "needs fewer than 2^31 blocks; direct takes this problem"


def _kind(plan: Plan) -> Hashable:
    if isinstance(plan, StripsPlan):
        return plan.config.post
    return (plan.config.thread, plan.config.stages) if isinstance(plan, CoresPlan) else plan.tile[1]


def plan_of(problem: Problem, config: Config, target: Target) -> Plan:
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in config.items()}
    plan, parse = _METHODS[str(values.pop("method"))]
    return plan(shape_of(problem), target, parse(**values))


def build(problem: Problem, config: Config, target: Target) -> Built:
    plan = plan_of(problem, config, target)
    headers = {"constants.cuh": plan.header(), **types_header(problem)}
    binaries, workspace = [compile_cuda(plan.source, target, headers=headers, options=OPTIONS)], 0
    if problem.op == "wgrad":
        binaries.append(compile_adder(problem, target))
        workspace = slices_bytes(problem, plan.slices)
    return build_scaled(Built(plan, binaries, workspace, shared_bytes=plan.shared_bytes), problem, target)


@bind_scaled
def bind(built: Built, operands: Operands) -> Bound:
    plan: Blocks = built.state
    how = (plan.grid, plan.threads, [arguments(operands)], plan.shared_bytes, plan.target.starts_early)
    launches = [launcher(built.binaries[0], plan.function, *how)]
    if plan.shape.is_wgrad:
        launches.append(
            adder(built.binaries[1], operands, plan.slices, plan.target, filters_first=plan.name == "cores")
        )
    return Bound(in_order(launches))
