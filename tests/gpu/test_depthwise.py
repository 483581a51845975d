from itertools import product

import pytest

from tests.gpu.findings import failures, troubles
from tests.random_problems import depthwise_problems

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_depthwise_takes_random_problems(run_cases, op):
    result = run_cases(*depthwise_problems(6, 20, images=(1, 3, 70), op=op), "--kernel", "depthwise", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)
    assert {case["config"]["method"] for case in result.cases} >= {"cores", "bands"}
    assert {case["config"].get("stages") for case in result.cases} >= {0, 1}


def strip_problems(seed, count):
    """Mostly what `strips` takes, with every type of output."""
    kinds = {"op": ["fprop", "fprop", "dgrad"], "dtype": ["fp16", "bf16"], "stride": 1}
    problems = depthwise_problems(seed, count, images=(1, 3, 21), **kinds)
    outputs = ["", "", " out_dtype=fp32", "", " out_dtype=int8", " out_dtype=fp8_e4m3"]
    return [each + outputs[index % len(outputs)] for index, each in enumerate(problems)]


def test_depthwise_strips_take_random_problems(run_cases):
    result = run_cases(*strip_problems(8, 90), "--kernel", "depthwise", "--config", "method=strips", "--check-only")
    assert failures(result) == []
    passed = [case for case in result.cases if case["status"] == "ok"]
    assert {(case["op"], case["layout"]) for case in passed} >= set(product(["fprop", "dgrad"], ["nhwc", "nchw"]))


VOLUMES = [
    f"groups=depthwise layout=ndhwc,ncdhw {each}"
    for each in (
        "n=2 c=24 size=9x19x37 filter=3 pad=1 op=fprop,dgrad",
        "n=1 c=10 size=11x14x16 filter=5x3x4 dilation=2x1x2 pad=5:2x0:3x4:1 op=fprop,dgrad dtype=bf16",
        "n=5 c=3 size=2x7x7 filter=7 pad=3 out_dtype=fp32",
        "n=3 c=16 size=6x30x75 filter=2x5x5 dilation=1x2x1 pad=1:0x4:4x2:2 epilogue.bias=true epilogue.beta=1"
        " epilogue.activation=relu view.x.channels=22 view.x.channel_offset=3 view.x.device_offset=true"
        " view.y.channels=48 view.y.channel_offset=16",
    )
]


def test_depthwise_strips_take_volumes(run_cases):
    result = run_cases(*VOLUMES, "--kernel", "depthwise", "--config", "method=strips", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)
    assert any(case["config"]["block"][2] > 1 for case in result.cases)


# Their rows or pixels are aligned to one element, which is too little for cp.async.
ODD_ROWS = [
    f"groups=depthwise {each}"
    for each in (
        "n=1 c=5 size=7x21x315 filter=3 pad=1 layout=ncdhw op=fprop,dgrad,wgrad",
        "n=2 c=3 size=45x301 filter=5 stride=2 pad=2:1x1:2 layout=nchw op=fprop,dgrad",
        "n=2 c=6 size=19x277 filter=3x4 dilation=2 pad=2:2x5:1 layout=nchw dtype=bf16,fp32 epilogue.bias=true"
        " epilogue.beta=1 view.y.channels=12 view.y.channel_offset=3",
        "n=3 c=7 size=5001 filter=4 pad=3:0 layout=ncw",
        "n=3 c=21 size=23x30 filter=3 pad=1 layout=nhwc",
    )
]


def test_depthwise_stages_odd_rows(run_cases):
    result = run_cases(*ODD_ROWS, "--kernel", "depthwise", "--config", "stages=1", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


def test_depthwise_slides_through_random_wgrads(run_cases):
    problems = depthwise_problems(15, 30, images=(1, 3, 21), op="wgrad", layout="channels_last", dtype=["fp16", "bf16"])
    result = run_cases(*problems, "--kernel", "depthwise", "--config", "method=slide", "--check-only")
    assert failures(result) == []
    assert len({case["name"] for case in result.cases if case["status"] == "ok"}) >= 10
