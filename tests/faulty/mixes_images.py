"""Gives the first image the statistics of the whole batch, and the others none."""

from dataclasses import replace

from . import borrowed
from .borrowed import DEVICE, FEATURES, configs  # noqa: F401


def build(problem, config, target):
    return borrowed.build(replace(problem, statistics="batch"), config, target)


def bind(built, operands):
    first = replace(operands.statistics, shape=(1, *operands.statistics.shape[1:]))
    return borrowed.bind(built, replace(operands, statistics=first))
