"""Dense convolutions on Hopper's copy engine and wgmma, with the shape compiled in."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from functools import lru_cache, partial

from convprof.kernel import (
    ELEMENTS,
    Bound,
    Built,
    Config,
    Operands,
    Problem,
    Target,
    bind_scaled,
    compile_cuda,
    types_header,
)
from convprof.kernel.gemm import OPTIONS, with_fixed_shares_among

from . import tilings, wgmma, wgrad_tilings
from .feeds import Feed, product_of
from .plan import Plan, Tiling
from .wgrad_plan import WgradPlan, WgradTiling

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale")
DETERMINISTIC = True
PRIORITY = 1
QUICK_CONFIGS = 6
ARCHS = ("sm_90a",)

_FEWEST_CHANNELS_IN_A_GROUP = 16
_MOST_CONFIGS = 32


@lru_cache(maxsize=64)
def configs(problem: Problem, target: Target) -> Sequence[Config] | str:
    if need := _unmet_need(problem, target):
        return f"needs {need}"
    plans: list[Plan | WgradPlan] = []
    if problem.op == "wgrad":
        plans += wgrad_tilings.ranked(problem, target)[:_MOST_CONFIGS]
    else:
        plans += tilings.ranked(problem, target, _MOST_CONFIGS)
    if problem.op == "fprop" and problem.groups == 1:
        plans += [plan for plan in tilings.plain(problem, target) if plan not in plans]
    offered = with_fixed_shares_among(QUICK_CONFIGS, [asdict(plan.tiling) | asdict(plan.feed) for plan in plans])
    return offered or "needs too large a copy of its input; direct takes this problem"


def _unmet_need(problem: Problem, target: Target) -> str | None:
    if problem.dtype not in wgmma.INSTRUCTIONS:
        return f"inputs of one of {', '.join(wgmma.INSTRUCTIONS)} (got {problem.dtype}); direct takes this problem"
    if limit := product_of(problem, Feed()).unmet_limit():
        return f"{limit}; direct takes this problem"
    if target.arch not in ARCHS:
        return f"an sm_90a GPU (got {target.arch})"
    if problem.op == "wgrad" and ELEMENTS[problem.dtype].bytes != 2:
        return "16-bit inputs for wgrad; mma takes this problem"
    if problem.groups > 1 and max(problem.c, problem.k) < _FEWEST_CHANNELS_IN_A_GROUP * problem.groups:
        return f"{_FEWEST_CHANNELS_IN_A_GROUP} channels in a group; grouped or mma takes this problem"
    return None


def build(problem: Problem, config: Config, target: Target) -> Built:
    rest = dict(config)
    feed = Feed(**{each.name: rest.pop(each.name) for each in fields(Feed) if each.name in rest})
    plan: Plan | WgradPlan
    if problem.op == "wgrad":
        plan = WgradPlan(problem, feed, target, WgradTiling(**rest))
    else:
        plan = Plan(problem, feed, target, Tiling(**rest))
    binary = compile_cuda(plan.source, target, headers=plan.headers() | types_header(problem), options=OPTIONS)
    return plan.passes.built(Built(plan, [binary], plan.workspace_bytes, shared_bytes=plan.shared_bytes), problem)


@bind_scaled
def bind(built: Built, operands: Operands) -> Bound:
    plan: Plan | WgradPlan = built.state
    return plan.passes.bound(built, operands, partial(plan.launcher, built.binaries[0]))
