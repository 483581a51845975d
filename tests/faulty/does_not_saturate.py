"""Lets int8 outputs wrap around."""

from dataclasses import replace
from math import prod

from convprof.kernel import Bound, as_array

from . import borrowed
from .borrowed import DEVICE, FEATURES, configs  # noqa: F401


def build(problem, config, target):
    built = borrowed.build(replace(problem, out_dtype="int32"), config, target)
    return replace(built, workspace_bytes=4 * prod(problem.shape("y")))


def bind(built, operands):
    wide = replace(operands.out, pointer=operands.workspace, dtype="int32")
    inner, out, sums = borrowed.bind(built, replace(operands, out=wide)), as_array(operands.out), as_array(wide)

    def launch(stream):
        inner.launch(stream)
        out[...] = sums

    return Bound(launch)
