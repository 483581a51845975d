"""Depthwise convolutions of any rank and filter, native in both layouts."""

from convprof.kernel import Problem, Target, always_equal, exceeds

from ..shared.family import Family
from .bands import BandsPlan
from .blocks import shape_of
from .cores import CoresPlan
from .loops import LoopsPlan, with_fixed_geometry
from .slide import SlidePlan
from .strips import StripsPlan

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale", "scalars", "dynamic", "statistics")
DETERMINISTIC = True
PRIORITY = 2
QUICK_CONFIGS = 8
ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")

_DTYPES = ("fp32", "tf32", "fp16", "bf16")
_LONGEST_AXIS = 2**30


def _refusal(problem: Problem, target: Target) -> str | None:
    is_single = always_equal(problem.groups, 1)
    if not always_equal(problem.groups, problem.c) or (is_single and ("channels" in problem.dynamic or problem.k > 1)):
        return "takes only depthwise problems and single-channel images"
    if problem.dtype not in _DTYPES:
        return f"needs inputs of one of {', '.join(_DTYPES)} (got {problem.dtype}); mma or simt takes this problem"
    shape = shape_of(problem)
    if exceeds(problem.k * problem.taps, _LONGEST_AXIS):
        return "needs filters of fewer than 2^30 elements; direct takes this problem"
    if any(
        exceeds(abs(axis.origin) + axis.out * axis.stride + axis.reach + axis.size, _LONGEST_AXIS)
        for axis in shape.axes
    ):
        return "needs padded axes shorter than 2^30; direct takes this problem"
    return None


_TOO_LARGE = "needs fewer than 2^31 blocks; direct takes this problem"
_METHODS = (CoresPlan, BandsPlan, StripsPlan, SlidePlan, LoopsPlan)
# The model ranks the tiles of a method better than it ranks these.
_ALWAYS_TRIED = ({"method": "strips"}, {"method": "slide"}, {"method": "cores", "stages": 1})
FAMILY = Family(
    _METHODS,
    _refusal,
    _TOO_LARGE,
    QUICK_CONFIGS,
    most_configs=32,
    most_of_each_method=QUICK_CONFIGS,
    always_tried=_ALWAYS_TRIED,
    narrowed=with_fixed_geometry,
    mixes_configs=True,
)
configs, build, bind = FAMILY.configs, FAMILY.build, FAMILY.bind
