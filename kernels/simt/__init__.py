"""A register-tiled implicit GEMM on CUDA cores, from sm_70 on, for the problems that tensor cores do not take."""

from convprof.kernel import Problem, Target

from ..shared.family import Family
from ..shared.gemm import Gemm, fed_type, unmet_tensor_core_need
from .plan import SimtPlan, gemm_of

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale", "scalars", "statistics")
DETERMINISTIC = True
QUICK_CONFIGS = 4
ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")


def _refusal(problem: Problem, target: Target) -> str | None:
    if limit := gemm_of(problem).unmet_limit():
        return f"needs {limit}; direct takes this problem"
    need = unmet_tensor_core_need(problem, target, runs_before_ampere=True)
    if need or Gemm(problem, fed_type(problem.dtype)).has_oversized_copy:
        return None
    return f"leaves {problem.dtype} to tensor cores; mma takes this problem"


_TOO_LARGE = "needs fewer than 2^31 blocks; direct takes this problem"
FAMILY = Family([SimtPlan], _refusal, _TOO_LARGE, QUICK_CONFIGS, most_configs=24)
configs, build, bind = FAMILY.configs, FAMILY.build, FAMILY.bind
