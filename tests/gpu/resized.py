"""Builds a dynamic problem for an example of its range, and runs that build at the problem's own shape.

RESIZED names a built-in kernel and an example, as in hopper:large. One config is offered for each way of working.
"""

import json
import os
from dataclasses import replace
from functools import cache

from convprof.kernel import DynamicBuild
from convprof.kernel.catalog import select
from convprof.kernel.loading import load

_NAME, _EXAMPLE = os.environ["RESIZED"].split(":")
_KERNEL = load(select([_NAME])[0], "cpu")
_N, _SIZES, _CHANNELS = {"large": (96, (4096, 56, 14), 64), "small": (1, (40, 7, 4), 256)}[_EXAMPLE]
_TILING = ("tile_m", "tile_n", "tile_w", "warps", "warps_m", "warps_n", "bands", "step_bytes", "thread", "post")

DEVICE, FEATURES, bind = "cuda", _KERNEL.features, _KERNEL.bind
QUICK_CONFIGS = 3


def _example(problem):
    rank, groups = problem.rank, _CHANNELS if problem.is_depthwise else problem.groups
    each = {name: getattr(problem, name) // problem.groups if problem.is_depthwise else _CHANNELS for name in "ck"}
    changes = {
        "n": {"n": _N},
        "channels": {"c": groups * each["c"], "k": groups * each["k"], "groups": groups},
        "filter": {"filter": (3,) * rank},
        "stride": {"stride": (1,) * rank},
        "pad": {"pad": ((1, 1),) * rank},
    }
    is_bounded = any(problem.view_of(name).channels or problem.view_of(name).row_pitch for name in "xy")
    varying = set(problem.dynamic) - ({"size", "channels"} if is_bounded else set())
    example = replace(problem, **{key: value for name in varying - {"size"} for key, value in changes[name].items()})
    return (
        replace(example, size=tuple(max(_SIZES[rank - 1], span) for span in example.span))
        if "size" in varying
        else example
    )


@cache
def _configs(example, target):
    offered = _KERNEL.configs(example, target) if min(example.out_size) > 0 else "the example has no output"
    if isinstance(offered, str):
        return offered
    ways = {}
    for config in offered:
        way = {
            key: value for key, value in config.items() if key not in _TILING and not isinstance(value, tuple | list)
        }
        way |= {"split": min(config.get("split", 1), 2), "consumers": None, "row_bytes": None}
        ways.setdefault(str(way), config)
    return list(ways.values())


def configs(problem, target):
    return _configs(_example(problem), target) if problem.dynamic else "takes only dynamic problems"


def build(problem, config, target):
    return DynamicBuild.built(_programs(_example(problem), json.dumps(config), target), problem)


@cache
def _programs(example, config, target):
    return _KERNEL.build(example, json.loads(config), target).state.programs
