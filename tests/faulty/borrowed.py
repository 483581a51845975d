"""The built-in kernel that takes everything on a device, for faults in the features around a convolution."""

from convprof.kernel.catalog import select
from convprof.kernel.loading import load

DEVICE = ("cpu", "cuda")
FEATURES = ("epilogue", "view", "filter_scale", "statistics")

_KERNELS = {"cpu": load(select(["numpy"])[0]), "cuda": load(select(["direct"])[0])}


def configs(problem, target):
    return [{}]


def build(problem, config, target):
    return _KERNELS[target.kind].build(problem, config, target)


def bind(built, operands):
    return _KERNELS[operands.out.device].bind(built, operands)
