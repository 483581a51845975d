"""A right kernel but for eight bugs, each of which needs a rare combination of fields.

With RARE_BUG in the environment, it has only that one.
"""

import os
import signal
from dataclasses import replace
from math import prod

from convprof.kernel import Bound
from kernels import direct, numpy

DEVICE = ("cpu", "cuda")
FEATURES = numpy.FEATURES

BUGS = {
    "channel_tail": lambda p, tile: p.op == "fprop" and p.c // p.groups > 32 and p.c // p.groups % 8 == 1,
    "stride_and_dilation": lambda p, tile: p.op == "dgrad" and p.stride[-1] > 1 and p.dilation[-1] > 1 < p.filter[-1],
    "uneven_groups": lambda p, tile: p.op == "wgrad" and p.groups > 1 and p.pad[-1][0] > p.pad[-1][1],
    "pixel_tail": lambda p, tile: tile == 32 and (pixels := p.n * prod(p.out_size)) > 32 and pixels % 32 == 1,
    "deep_channels_first": lambda p, tile: p.rank == 3 and not p.channels_last and p.stride[0] == 2 and p.n > 1,
    "multiplier": lambda p, tile: p.groups == p.c > 1 and p.k > p.c and p.dtype == "bf16",
    "residual_in_groups": lambda p, tile: p.uses("residual") and p.groups > 1 and p.k // p.groups % 2 == 1,
    "crash_on_wide_pad": lambda p, tile: p.pad[-1][1] >= p.span[-1] > 1 and p.k % 16 == 0,
}
ACTIVE = [name for name in BUGS if os.environ.get("RARE_BUG", name) == name]


def configs(problem, target):
    return [{"tile": tile} for tile in (16, 32, 64)]


def build(problem, config, target):
    right = direct if target.kind == "cuda" else numpy
    built = right.build(problem, right.configs(problem, target)[0], target)
    bugs = [name for name in ACTIVE if BUGS[name](problem, config["tile"])]
    return replace(built, state=(right, built, bugs))


def bind(built, operands):
    right, inner, bugs = built.state
    bound = right.bind(inner, operands)

    def launch(stream):
        if "crash_on_wide_pad" in bugs:
            os.kill(os.getpid(), signal.SIGSEGV)
        if not bugs:
            bound.launch(stream)

    return Bound(launch, bound.prepare)
