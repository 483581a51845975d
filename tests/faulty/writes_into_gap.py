"""Also clears the channel after its slice of a wider output."""

from dataclasses import replace

from convprof.kernel import Bound, as_array

from . import borrowed
from .borrowed import DEVICE, FEATURES, build, configs  # noqa: F401


def bind(built, operands):
    n, k, *size = operands.out.shape
    inner, wider = borrowed.bind(built, operands), as_array(replace(operands.out, shape=(n, k + 1, *size)))

    def launch(stream):
        inner.launch(stream)
        wider[:, k].fill(0)

    return Bound(launch)
