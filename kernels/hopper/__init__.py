"""Dense convolutions on Hopper's TMA and wgmma."""

from convprof.kernel import ELEMENTS, Problem, Target

from ..shared.family import Family
from ..shared.patches import with_patches_as_channels
from .load_modes import PLANES_DTYPES, LoadMode, gemm_of
from .plan import ForwardPlan
from .planes_plan import PlanesPlan
from .planes_wgrad_plan import PlanesWgradPlan
from .swapped_plan import SwappedPlan
from .wgrad_plan import WgradPlan
from .winograd import WinogradPlan

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale", "scalars", "dynamic", "statistics")
DETERMINISTIC = True
PRIORITY = 1
QUICK_CONFIGS = 6
ARCHS = ("sm_90a",)

_FEWEST_CHANNELS_IN_A_GROUP = 16
_FEWEST_PLANES_IN_A_GROUP = 4  # which are read in place, where `grouped` would copy them


def _refusal(problem: Problem, target: Target) -> str | None:
    if problem.dtype == "fp64":
        return "needs a type that wgmma takes, or fp32 (got fp64); simt takes this problem"
    if limit := gemm_of(problem, LoadMode()).unmet_limit():
        return f"needs {limit}; direct takes this problem"
    if target.arch not in ARCHS:
        return f"needs an sm_90a GPU (got {target.arch})"
    if problem.op == "wgrad" and ELEMENTS[problem.dtype].bytes == 1:
        return "needs inputs of 16 bits or more for wgrad; mma takes this problem"
    if problem.groups == 1:
        return None
    if "channels" in problem.dynamic:
        return "takes dynamic channels only without groups; mma takes this problem"
    has_planes = not problem.channels_last and problem.dtype in PLANES_DTYPES and problem.c > problem.groups
    has_planes &= not problem.dynamic
    fewest = _FEWEST_PLANES_IN_A_GROUP if has_planes else _FEWEST_CHANNELS_IN_A_GROUP
    if max(problem.c, problem.k) < fewest * problem.groups:
        return f"needs {fewest} channels in a group; grouped or mma takes this problem"
    return None


_TOO_LARGE = "needs too large a copy of its input; simt takes this problem"
# The model ranks tiles better than it ranks these, and those who allow no workspace need some of them.
_ALWAYS_TRIED = (
    {"dynamic": False},
    {"gather": True},
    {"gather": False, "planes": False, "block": 1},
    {"gather": False, "reuse": True, "resident": True},
    {"planes": True},
    {"planes": True, "pingpong": False},
    {"planes": True, "pingpong": True},
    {"planes": True, "paired": False, "consumers": 1},
    {"winograd": 2},
    {"winograd": 4},
)
FAMILY = Family(
    (WinogradPlan, SwappedPlan, ForwardPlan, PlanesPlan, WgradPlan, PlanesWgradPlan),
    _refusal,
    _TOO_LARGE,
    QUICK_CONFIGS,
    most_configs=32,
    most_of_each_method=12,
    restate=with_patches_as_channels,
    always_tried=_ALWAYS_TRIED,
)
configs, build, bind = FAMILY.configs, FAMILY.build, FAMILY.bind
