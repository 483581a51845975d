"""Any convolution on mma.sync and cp.async, from sm_80 on, with the shape compiled in or given at run time."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from convprof.kernel import Bound, Built, Config, Operands, Problem, Target, bind_scaled, compile_cuda, types_header
from convprof.kernel.gemm import OPTIONS, unmet_tensor_core_need

from .plan import Plan, Tiling, product_of
from .tilings import ranked

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale")
DETERMINISTIC = True
QUICK_CONFIGS = 4
ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")


def configs(problem: Problem, target: Target) -> Sequence[Config] | str:
    if need := unmet_tensor_core_need(problem, target) or product_of(problem, 0).unmet_limit():
        return f"needs {need}; direct takes this problem"
    offered = [asdict(tiling) for tiling in ranked(problem, target)]
    return offered or "needs too large a copy of its input; direct takes this problem"


def build(problem: Problem, config: Config, target: Target) -> Built:
    plan = Plan(problem, Tiling(**config), target)
    headers = {"constants.cuh": plan.header(), **types_header(problem)}
    binary = compile_cuda(plan.source, target, headers=headers, options=OPTIONS)
    return plan.passes.built(Built(plan, [binary], shared_bytes=plan.shared_bytes), problem)


@bind_scaled
def bind(built: Built, operands: Operands) -> Bound:
    plan: Plan = built.state
    return plan.passes.bound(built, operands, partial(plan.launcher, built.binaries[0]))
