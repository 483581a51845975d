"""Reads the device offset of its output once, on the host."""

from dataclasses import replace

from convprof.kernel import as_array

from . import borrowed
from .borrowed import DEVICE, FEATURES, build, configs  # noqa: F401


def bind(built, operands):
    moved = replace(operands.out, pointer=operands.out.pointer + int(as_array(operands.out_offset)[0]))
    return borrowed.bind(built, replace(operands, out=moved, out_offset=None))
