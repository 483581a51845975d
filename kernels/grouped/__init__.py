"""Convolutions with 2 to 32 channels in a group, on mma.sync, with the shape compiled in."""

from convprof.kernel import Problem, Target

from ..shared.family import Family
from ..shared.gemm import unmet_tensor_core_need
from .plans import ForwardPlan, WgradPlan
from .tiles import FORMATS, gemm_of, group_sides

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale", "scalars", "statistics")
DETERMINISTIC = True
PRIORITY = 2
QUICK_CONFIGS = 8
ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")

_MOST_CHANNELS = 32


def _refusal(problem: Problem, target: Target) -> str | None:
    if problem.groups in (1, problem.c) or max(group_sides(problem)) > _MOST_CHANNELS:
        return f"takes only groups of 2 to {_MOST_CHANNELS} channels"
    if limit := gemm_of(problem).unmet_limit():
        return f"needs {limit}; direct takes this problem"
    if need := unmet_tensor_core_need(problem, target, splits_fp32=True):
        return f"needs {need}; simt takes this problem"
    if problem.dtype not in FORMATS:
        return f"needs inputs of one of {', '.join(FORMATS)} (got {problem.dtype}); mma takes this problem"
    return None


_TOO_LARGE = "needs its filters and a patch to fit in shared memory; mma or simt takes this problem"
_ALWAYS_TRIED = ({"gather": False}, {"gather": True})
FAMILY = Family(
    (ForwardPlan, WgradPlan), _refusal, _TOO_LARGE, QUICK_CONFIGS, most_configs=24, always_tried=_ALWAYS_TRIED
)
configs, build, bind = FAMILY.configs, FAMILY.build, FAMILY.bind
