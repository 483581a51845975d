"""fprop with few input channels, read in place in either layout, on tensor cores."""

from convprof.kernel import Problem, Target

from ..shared.family import Family
from ..shared.gemm import unmet_tensor_core_need
from .plan import StemPlan
from .squares import SquaresPlan

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale", "scalars", "dynamic", "statistics")
DETERMINISTIC = True
PRIORITY = 2
QUICK_CONFIGS = 4
ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")

_MOST_CHANNELS = 8


def _refusal(problem: Problem, target: Target) -> str | None:
    if problem.op != "fprop" or problem.groups > 1 or problem.c > _MOST_CHANNELS:
        return f"takes only dense fprop with up to {_MOST_CHANNELS} input channels"
    need = unmet_tensor_core_need(problem, target)
    return need and f"needs {need}; simt takes this problem"


_TOO_LARGE = "needs its filters and a patch to fit in shared memory; mma takes this problem"
FAMILY = Family(
    (StemPlan, SquaresPlan),
    _refusal,
    _TOO_LARGE,
    QUICK_CONFIGS,
    most_configs=0,
    most_of_each_method=12,
    always_tried=[{"dynamic": False}],
)
configs, build, bind = FAMILY.configs, FAMILY.build, FAMILY.bind
