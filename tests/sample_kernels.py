"""The sources of small CPU kernels for 1x1 problems, for tests to write out and vary."""

from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
POINTWISE = "c=4 size=3 k=2 filter=1 dtype=fp32"

_HEAD = """
import os, time
import numpy as np
from convprof.kernel import *

DEVICE = "cpu"

def pointwise(x, w):
    return np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0])
"""


def short_form(then="pass", top=""):
    """A correct kernel, whose `run` ends with the statement `then`."""
    return f"""{_HEAD}
def run(problem, x, w, y):
    y[...] = pointwise(x, w)
    {then}
{dedent(top)}
"""


def full_form(configs="[{}]", then="pass", top=""):
    """A correct kernel, whose launch ends with the statement `then`. `top` may replace any step."""
    return f"""{_HEAD}
def configs(problem, target):
    return {configs}

def build(problem, config, target):
    return Built(config)

def bind(built, operands):
    config = built.state
    x, w, y = map(as_array, (operands.a, operands.b, operands.out))
    def launch(stream):
        y[...] = pointwise(x, w)
        {then}
    return Bound(launch)
{dedent(top)}
"""
