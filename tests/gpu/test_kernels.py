import random
from dataclasses import replace
from functools import partial

import pytest

from convprof.problems.inline import to_inline
from convprof.problems.sources import load_problems
from tests.gpu.findings import failures, troubles
from tests.gpu.quick import RUNS, arguments
from tests.random_problems import depthwise_problems, grouped_problems, random_problems, wide_problems, with_any_storage

pytestmark = pytest.mark.gpu


def test_direct_takes_every_edge_problem(run_cases):
    result = run_cases("edge", "--kernel", "direct", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


def test_direct_takes_random_problems(run_cases):
    result = run_cases(*random_problems(seed=7, count=40), "--kernel", "direct", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


# The problems of `fused` that each kernel has to take.
FUSED = {
    "hopper": ("dense.", "many."),
    "mma": ("dense.", "many.", "unaligned"),
    "stem": ("stem.", "unaligned"),
    "grouped": ("grouped.",),
    "depthwise": ("depthwise.", "causal-1d"),
}


@pytest.mark.parametrize("kernel", FUSED)
def test_every_config_passes_the_fused_problems_that_it_takes(run_cases, request, kernel):
    if kernel == "hopper":
        request.getfixturevalue("hopper")
    result = run_cases("fused", "--kernel", kernel, "--tune", "full", "--check-only")
    assert (failures(result), result.exit_code) == ([], 0)
    assert {case["status"] for case in result.cases if case["name"].startswith(FUSED[kernel])} == {"ok"}


WITHOUT_EPILOGUE = ("hopper-paired", "hopper-stack", "hopper-winograd-4", "depthwise-slide")


@pytest.mark.parametrize("name", [name for name in RUNS if "dynamic" not in name and name not in WITHOUT_EPILOGUE])
def test_each_method_takes_scalars_and_writes_uint8(run_cases, hopper, name):
    kernel, pinned, problems = RUNS[name]
    plain = [each for each in load_problems(problems) if each.op == "fprop"][:2]
    problems = [to_inline(replace(each, epilogue=None)) for each in plain]
    fused = ["--set", "epilogue.expr=relu(scalar.gain*acc+bias-scalar.shift)+9"]
    fused += ["--set", "out_dtype=uint8"] * (
        name not in ("hopper-swapped", "hopper-statistics", "stem-wgmma", "simt-split") and "winograd" not in name
    )
    result = run_cases(*arguments(kernel, pinned, problems), *fused)
    assert (troubles(result), result.exit_code) == ([], 0)


def test_filters_of_over_a_billion_elements(run_cases, hopper):
    problem = "groups=200 c=102400 k=102400 size=4 filter=3x7 pad=1x3 layout=nchw"
    result = run_cases(problem, "--kernel", "hopper", "--kernel", "mma", "--tune", "off", "--check-only")
    assert result.statuses == {"hopper": "ok", "mma": "ok"}, troubles(result)


@pytest.mark.parametrize("shapes", ["compiled", "runtime"])
@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_mma_takes_random_problems(run_cases, op, shapes):
    problems = wide_problems(3, 16, images=(1, 3, 40), op=op)
    result = run_cases(*problems, "--kernel", "mma", "--config", f"shapes={shapes}", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


@pytest.mark.parametrize("kernel", ["hopper", "mma", "stem", "depthwise", "grouped"])
def test_fast_kernels_pass_tiny_and_awkward_problems(run_cases, kernel):
    result = run_cases("edge", *random_problems(seed=5, count=40), "--kernel", kernel, "--tune", "off", "--check-only")
    assert (failures(result), result.exit_code) == ([], 0)
    assert any(case["status"] == "ok" for case in result.cases)


STORED = {
    "hopper": wide_problems,
    "mma": wide_problems,
    "stem": partial(wide_problems, op="fprop", groups=1, c=[1, 3, 4]),
    "grouped": grouped_problems,
    "depthwise": depthwise_problems,
}


@pytest.mark.parametrize("kernel", STORED)
def test_fast_kernels_store_every_type_and_pitch(run_cases, kernel):
    result = run_cases(*with_any_storage(10, STORED[kernel](10, 16)), "--kernel", kernel, "--check-only")
    assert (failures(result), result.exit_code) == ([], 0)
    assert {case["out_dtype"] for case in result.cases if case["status"] == "ok"} >= {"int8", "bf16", "fp32"}


def test_stem_takes_random_problems(run_cases):
    problems = wide_problems(4, 16, images=(1, 3, 90), op="fprop", groups=1, c=[1, 2, 3, 3, 4, 7])
    result = run_cases(*problems, "--kernel", "stem", "--check-only")
    assert (failures(result), result.exit_code) == ([], 0)


def square_problems(seed, count):
    """What stem's wgmma takes: every stride, with filter rows that end at each place in a chunk."""
    rng = random.Random(seed)
    extras = ["", "epilogue={bias:true,activation:relu}", "epilogue={alpha:0.5,activation:gelu}", "filter_scale=true"]
    extras += ["view.x.device_offset=true view.y.device_offset=true"]
    for index in range(count):
        stride, depth = (1, 2, 4)[index % 3], rng.choice(["", "", "2x"])
        yield (
            f"name=q{index} n={rng.choice([1, 3, 20])} c={rng.randint(1, 8 // stride)} k={8 * rng.randint(1, 20)} "
            f"size={depth and '4x'}{rng.randint(9, 40)}x{rng.randint(9, 70)} pad={rng.randint(0, 3)} "
            f"filter={depth}{rng.randint(1, 4)}x{index % 7 + 1} stride={depth}{rng.randint(1, 3)}x{stride} "
            f"dilation={depth}{rng.randint(1, 2)}x1 dtype={rng.choice(['fp16', 'bf16'])} {extras[index % len(extras)]}"
        )


def test_stem_takes_random_problems_on_wgmma(run_cases, hopper):
    pins = ["--kernel", "stem", "--config", "wgmma=true", "--tune", "full", "--check-only"]
    result = run_cases(*square_problems(5, 21), *pins)
    assert (troubles(result), result.exit_code) == ([], 0)


# Enough tiles for blocks to claim them, with a ragged last round.
CLAIMED = {
    "hopper": [
        "n=97 c=72 size=53x55 k=200 filter=1 epilogue={bias:true,beta:1,activation:relu}",
        "n=91 c=32 size=57x55 k=56 filter=2x1 pad=1",
        "n=61 c=40 size=57x55 k=88 filter=1 layout=nchw",
        "n=45 c=192 size=51x49 k=144 groups=3 filter=1 op=dgrad dtype=int8",
        "n=3 c=16 size=[90001] k=64 filter=1 view.x.device_offset=true view.y.device_offset=true",
    ],
    "stem": [
        "n=83 c=3 size=203x197 k=72 filter=5 stride=2 pad=2 epilogue.bias=true",
        "n=29 c=2 size=201x199 k=24 filter=3 layout=nchw dtype=tf32",
    ],
}


@pytest.mark.parametrize("kernel", CLAIMED)
def test_claimed_tiles_are_each_computed(run_cases, hopper, kernel):
    pins = ["--kernel", kernel, "--config", "dynamic=true", "--tune", "full", "--check-only"]
    result = run_cases(*CLAIMED[kernel], *pins)
    assert (troubles(result), result.exit_code) == ([], 0)


# Enough tiles for each block to take several, with a ragged last round.
PIPELINED = [
    "n=93 c=96 groups=12 size=27x29 k=96 filter=3 pad=1 dtype=fp16,tf32,fp32 epilogue={bias:true,beta:1}",
    "n=77 c=120 groups=10 size=31x26 k=200 filter=3x2 stride=2 pad=1 op=fprop,dgrad out_dtype=fp32,bf16",
    "n=41 c=64 groups=16 size=5x19x18 k=32 filter=3 pad=1 layout=ncdhw,ndhwc view.y.device_offset=true",
]


@pytest.mark.parametrize("stages", [2, 3])
def test_grouped_pipelines_its_tiles(run_cases, stages):
    result = run_cases(*PIPELINED, "--kernel", "grouped", f"--config=stages={stages}", "--tune", "off", "--check-only")
    assert failures(result) == []
    assert sum(case["status"] == "ok" for case in result.cases) >= 5


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_grouped_gathers_random_problems_in_place(run_cases, op):
    problems = grouped_problems(16, 8, images=(1, 3, 70), op=op, layout="channels_first")
    result = run_cases(*problems, "--kernel", "grouped", "--config", "gather=true", "--check-only")
    assert failures(result) == []
    passed = [case for case in result.cases if case["status"] == "ok"]
    assert len({case["name"] for case in passed}) >= 6
    assert op == "wgrad" or not any(case.get("workspace_bytes") for case in passed)


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_grouped_takes_random_problems(run_cases, op):
    result = run_cases(*grouped_problems(7, 12, images=(1, 3, 70), op=op), "--kernel", "grouped", "--check-only")
    assert failures(result) == []
    assert len({case["name"] for case in result.cases if case["status"] == "ok"}) >= 10


@pytest.mark.quick
def test_cudnn_runs_all_three_ops(run_cases):
    result = run_cases("n=2 c=16 size=13x11 k=24 filter=3x2 stride=2x1 pad=1x2 op=all", "--kernel", "cudnn")
    assert result.exit_code == 0, result.stdout
    assert {case["op"] for case in result.cases if case["status"] == "ok"} == {"fprop", "dgrad", "wgrad"}


def test_cudnn_fuses_an_epilogue(run_cases):
    problem = "n=2 c=64 size=14 k=64 filter=3 pad=1 epilogue={bias:true,activation:relu}"
    (case,) = run_cases(problem, "--kernel", "cudnn", "--tune", "off").cases
    assert case["status"] == "ok", case["reason"]


def test_a_timed_case_records_how_it_was_timed(run_cases):
    result = run_cases("n=8 c=64 size=28 k=64 filter=3 pad=1", "--kernel", "direct", "--repeat", 2)
    (case,) = result.cases
    assert (case["status"], case["timer"], case["cache"]) == ("ok", "graph", "cold")
    assert [(launch["name"], launch["grid"]) for launch in case["launches"]] == [
        ("tiled", [98, 2, 1]),
        ("reduce", [1568, 1, 1]),
    ]


def test_tensors_of_over_two_billion_elements(run_cases, hopper):
    problem = "n=33 c=64 size=1024x1024 k=64 filter=1x2 pad=0x0:1"
    result = run_cases(problem, "--kernel", "hopper", "--kernel", "direct", "--tune", "off", "--check-only")
    assert result.statuses == {"hopper": "ok", "direct": "ok"}, troubles(result)
