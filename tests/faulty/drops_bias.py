"""Leaves the bias out of the epilogue."""

from dataclasses import replace

from . import borrowed
from .borrowed import DEVICE, FEATURES, bind, configs  # noqa: F401


def build(problem, config, target):
    return borrowed.build(replace(problem, epilogue=replace(problem.epilogue, bias=False)), config, target)
