"""Any convolution on mma.sync and cp.async, from sm_70 on, with the shape compiled in or given at run time."""

from convprof.kernel import Problem, Target

from ..shared.family import Family
from ..shared.gemm import unmet_tensor_core_need
from .plan import ForwardPlan, WgradPlan, gemm_of

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale", "scalars", "dynamic", "statistics")
DETERMINISTIC = True
QUICK_CONFIGS = 4
ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")


def _refusal(problem: Problem, target: Target) -> str | None:
    if limit := gemm_of(problem, 0).unmet_limit():
        return f"needs {limit}; direct takes this problem"
    need = unmet_tensor_core_need(problem, target, runs_before_ampere=True)
    return need and f"needs {need}; simt takes this problem"


_TOO_LARGE = "needs too large a copy of its input; simt takes this problem"
FAMILY = Family((ForwardPlan, WgradPlan), _refusal, _TOO_LARGE, QUICK_CONFIGS)
configs, build, bind = FAMILY.configs, FAMILY.build, FAMILY.bind
