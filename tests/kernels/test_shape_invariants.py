"""A config that a kernel cannot run, and that no planner offers, fails to compile and says why."""

import pytest

from convprof.backends.target import typical_target
from convprof.kernel import CompileError
from convprof.problems.sources import load_problems
from kernels import depthwise, grouped, simt

DEPTHWISE = "n=2 c=16 groups=depthwise size=16 filter=5 pad=2"
GROUPED = "n=2 c=32 k=32 groups=4 size=16 filter=3 pad=1"
BLOCK = [1, 16, 1, 16, 16]


@pytest.mark.parametrize(
    ("kernel", "source", "config", "reason"),
    [
        (
            depthwise,
            DEPTHWISE,
            {"method": "cores", "thread": [2, 3, 4], "block": BLOCK, "stages": 1},
            "divide the tile",
        ),
        (depthwise, DEPTHWISE, {"method": "strips", "post": [3, 4], "block": BLOCK}, "divide the tile"),
        (depthwise, f"{DEPTHWISE} stride=2", {"method": "bands", "block": BLOCK, "warps": 8}, "unit strides"),
        (grouped, GROUPED, {"tile": [1, 16, 16], "strip": 3, "slab": 32}, "divide the tile"),
        (grouped, f"{GROUPED} op=wgrad", {"tile": [1, 8, 8], "strip": 2, "slab": 32, "teams": 1, "stages": 1}, "stage"),
        (
            simt,
            f"{GROUPED} dtype=fp32",
            {"tile_m": 64, "tile_n": 24, "thread_m": 4, "thread_n": 6, "depth": 8},
            "squares",
        ),
    ],
)
def test_a_config_that_breaks_an_invariant_does_not_compile(kernel, source, config, reason):
    (problem,) = load_problems([source])
    with pytest.raises(CompileError, match=f"static assertion failed.*{reason}"):
        kernel.build(problem.lowered(), config, typical_target("sm_90a"))
