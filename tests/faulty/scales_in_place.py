"""Folds the scales into the caller's filters."""

from dataclasses import replace

from . import borrowed
from .borrowed import DEVICE, FEATURES, build, configs  # noqa: F401


def bind(built, operands):
    return borrowed.bind(built, replace(operands, prepared=operands.b.pointer))
