"""Convolutions with 2 to 32 channels in a group, on mma.sync, with the shape compiled in."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial

from convprof.kernel import (
    Bound,
    Built,
    Config,
    Launch,
    Operands,
    Problem,
    Target,
    bind_scaled,
    compile_cuda,
    in_order,
    types_header,
)
from convprof.kernel.gemm import OPTIONS, adder, compile_adder, slices_bytes, unmet_tensor_core_need

from .plans import Gather, Wgrad
from .ranking import ranked
from .tiles import group_sides, product_of

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale")
DETERMINISTIC = True
PRIORITY = 2
QUICK_CONFIGS = 8
ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")

_MOST_CHANNELS = 32
_MOST_CONFIGS = 24


def configs(problem: Problem, target: Target) -> Sequence[Config] | str:
    if problem.groups in (1, problem.c) or max(group_sides(problem)) > _MOST_CHANNELS:
        return f"takes only groups of 2 to {_MOST_CHANNELS} channels"
    if need := unmet_tensor_core_need(problem, target) or product_of(problem).unmet_limit():
        return f"needs {need}; direct takes this problem"
    if product_of(problem).has_oversized_copy:
        return "needs too large a copy of its input; direct takes this problem"
    if problem.dtype not in ("fp16", "bf16"):
        return f"needs fp16 or bf16 (got {problem.dtype}); mma takes this problem"
    plans = ranked(problem, target)[:_MOST_CONFIGS]
    offered = [{each.name: getattr(plan, each.name) for each in fields(plan)[2:]} for plan in plans]
    return offered or "needs its filters and a patch to fit in shared memory; mma takes this problem"


def build(problem: Problem, config: Config, target: Target) -> Built:
    plan = Wgrad(problem, target, **config) if problem.op == "wgrad" else Gather(problem, target, **config)
    headers = {"constants.cuh": plan.header(), **types_header(problem)}
    binary = compile_cuda(plan.source, target, headers=headers, options=OPTIONS)
    if isinstance(plan, Wgrad):
        own = Built(plan, [binary, compile_adder(problem, target)], slices_bytes(problem, plan.slices))
    else:
        own = Built(plan, [binary], prepared_bytes=plan.prepared_bytes)
    return plan.passes.built(replace(own, shared_bytes=plan.shared_bytes), problem)


@bind_scaled
def bind(built: Built, operands: Operands) -> Bound:
    plan: Gather | Wgrad = built.state
    binary = built.binaries[0]
    if isinstance(plan, Gather):
        bound = plan.passes.bound(built, operands, partial(plan.launcher, binary))
        return replace(bound, prepare=plan.preparer(binary, operands))

    def multiply(operands: Operands) -> Launch:
        return in_order(
            [plan.launcher(binary, operands), adder(built.binaries[-1], operands, plan.slices, plan.target)]
        )

    return plan.passes.bound(built, operands, multiply)
