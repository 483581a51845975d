import random
import shutil
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import pytest

from tests.gpu.quick import FUNCTIONS
from tests.random_problems import depthwise_problems, grouped_problems, random_problems, wide_problems, with_any_storage

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def hopper():
    import cupy

    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("needs an sm_90 GPU")


def troubles(result):
    return [
        (case["name"], case["kernel"], case["config"], case["status"], case["reason"])
        for case in result.cases
        if case["status"] != "ok"
    ]


def dense_problems(seed, count):
    """What hopper takes, with tails everywhere, and from a fraction of a tile to several for each SM."""
    rng = random.Random(seed)
    for index in range(count):
        r, s = rng.choice([(1, 1), (1, 1), (3, 3), (2, 3), (5, 1)])
        window = f"filter={r}x{s} stride={rng.randint(1, 2)}x{rng.randint(1, 3)} dilation={rng.randint(1, 2)}x1"
        window += f" pad={rng.randint(0, 2)}:{rng.randint(0, 2)}x{rng.randint(0, 2)}:{rng.randint(0, 2)}"
        yield (
            f"name=d{index} n={rng.choice([1, 3, 47, 150])} size={rng.randint(9, 30)}x{rng.randint(9, 30)} "
            f"c={8 * rng.randint(1, 40)} k={8 * rng.randint(1, 70)} dtype={rng.choice(['fp16', 'bf16'])} "
            f"{'filter=1' if index % 4 == 0 else window}"
        )


def test_direct_takes_every_edge_problem(run_cases):
    result = run_cases("edge", "--kernel", "direct", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


def test_direct_takes_random_problems(run_cases):
    result = run_cases(*random_problems(seed=7, count=40), "--kernel", "direct", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


def test_every_hopper_config_passes_the_dense_edge_problems(run_cases, hopper):
    result = run_cases("edge", "--match", "dense.*", "--kernel", "hopper", "--tune", "full", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


def test_every_hopper_config_passes_random_problems(run_cases, hopper):
    result = run_cases(*dense_problems(seed=1, count=12), "--kernel", "hopper", "--tune", "full", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)
    for key in ("pingpong", "resident", "split"):
        assert len({case["config"][key] for case in result.cases}) > 1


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


def failures(result):
    return [trouble for trouble in troubles(result) if trouble[3] != "unsupported"]


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_hopper_takes_random_problems_of_every_rank_type_and_layout(run_cases, hopper, op):
    dtypes = {"dtype": ["fp16", "bf16"]} if op == "wgrad" else {}
    result = run_cases(
        *wide_problems(2, 24, images=(1, 3, 40, 150), op=op, **dtypes), "--kernel", "hopper", "--check-only"
    )
    assert failures(result) == []
    passed = [case["config"] for case in result.cases if case["status"] == "ok"]
    assert len(passed) > 80
    for key in ("reuse", "row_bytes", "fold"):
        assert len({config[key] for config in passed}) > 1


@pytest.mark.parametrize("dtype", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_hopper_gathers_random_problems_in_place(run_cases, hopper, op, dtype):
    problems = wide_problems(12, 10, images=(1, 3, 40, 150), op=op, dtype=dtype)
    result = run_cases(*problems, "--kernel", "hopper", "--config", "gather=true", "--check-only")
    assert failures(result) == []
    passed = [case for case in result.cases if case["status"] == "ok"]
    # Unless it has to be split, an aligned input with channels last is left to TMA.
    assert {case["layout"][1] == "c" for case in passed} >= ({True, False} if dtype == "fp32" else {True})
    assert op == "wgrad" or not any(case.get("workspace_bytes") for case in passed)


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_hopper_is_as_accurate_as_direct_in_fp32_and_unbiased_in_tf32(run_cases, hopper, op):
    shapes = [
        "n=2 c=16 size=6 k=16 filter=1",
        "n=8 c=64 size=28 k=64 filter=1",
        "n=8 c=256 size=14 k=256 filter=3 pad=1",
    ]
    problems = [f"{shape} op={op} dtype=fp32,tf32 layout=nhwc,nchw" for shape in shapes]
    cases = run_cases(*problems, "--kernel", "hopper", "--kernel", "direct", "--check-only").cases
    direct = {case["id"]: case["relative_error"] for case in cases if case["kernel"] == "direct"}
    for case in (case for case in cases if case["kernel"] == "hopper"):
        assert case["status"] == "ok", case["reason"]
        if case["dtype"] == "fp32":
            assert case["relative_error"] <= 2 * direct[case["id"]], case
        else:
            assert (case["relative_error"] < 4e-4, abs(case["error_bias"]) < 1e-4) == (True, True), case


def planes_problems(seed, count, op):
    """With channels first. Half of them are tf32, as a 16-bit type needs an even width."""
    layouts = {"layout": "channels_first", "dtype": ["tf32", "tf32", "fp16", "bf16"]}
    problems = wide_problems(seed, count, images=(1, 3, 40, 150), op=op, **layouts)
    return [*problems[4:], *with_any_storage(seed, problems[:4])]


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_hopper_reads_random_planes_in_place(run_cases, hopper, op):
    result = run_cases(*planes_problems(13, 24, op), "--kernel", "hopper", "--config", "planes=true", "--check-only")
    assert failures(result) == []
    passed = [case for case in result.cases if case["status"] == "ok"]
    assert {case["dtype"] for case in passed} == {"tf32", "fp16", "bf16"}
    assert op == "wgrad" or not any(case.get("workspace_bytes") for case in passed)


# Each once met a fault of the compiler, which lines.cuh and planes_wgrad.cu describe.
MISCOMPILED = [
    "n=128 c=512 size=28 k=1024 filter=1 stride=2 op=dgrad layout=nchw",
    "n=1,90 c=48 size=10 k=20 filter=4x1 stride=1x3 pad=2:2x2:0 op=wgrad layout=nchw",
]


def test_planes_are_right_where_the_compiler_has_been_wrong(run_cases, hopper):
    pins = ["--kernel", "hopper", "--config", "planes=true", "--tune", "full", "--check-only"]
    result = run_cases(*MISCOMPILED, *pins)
    assert (troubles(result), result.exit_code) == ([], 0)


THIN = [
    "n=2 c=40 size=5x37x34 k=3 filter=3 pad=1 layout=ncdhw,ndhwc epilogue={bias:true,beta:1}",
    "n=5 c=3 size=61x70 k=24 filter=7 stride=2 pad=3 op=dgrad layout=nchw,nhwc dtype=fp16,tf32",
    "n=3 c=24 size=45x38 k=10 filter=5x3 stride=2x1 dilation=2x1 pad=0:3x1 layout=nchw,nhwc out_dtype=fp32",
    "n=2 c=1 size=150x131 k=1 filter=21x17 pad=4 dtype=tf32,fp32,fp16 op=fprop,dgrad",
    "n=3 c=16 size=[3001] k=2 filter=9 pad=4 dtype=bf16,int8",
    "n=3 c=96 groups=3 size=33x30 k=12 filter=3 pad=1 layout=nchw,nhwc view.y.row_pitch=512",
]


@pytest.mark.parametrize("block", [2, 4, 8, 16, 64])
def test_hopper_blocks_the_outputs_of_thin_layers(run_cases, hopper, block):
    result = run_cases(*THIN, "--kernel", "hopper", "--config", f"block={block}", "--check-only")
    assert (failures(result), any(case["status"] == "ok" for case in result.cases)) == ([], True)


def test_pairs_of_blocks_share_random_wgrads(run_cases, hopper):
    problems = wide_problems(14, 12, images=(40, 150), op="wgrad", dtype=["fp16", "bf16", "tf32", "fp32"])
    result = run_cases(*problems, "--kernel", "hopper", "--config", "paired=true", "--check-only")
    assert failures(result) == []
    assert len({case["name"] for case in result.cases if case["status"] == "ok"}) >= 8


def test_the_gradient_of_a_channels_last_stem_is_read_in_place(run_cases, hopper):
    shapes = [
        "c=3 size=61x72 k=72 filter=7 stride=2 pad=3",
        "c=1 size=[4002] k=8 filter=10 stride=5",
        "c=4 size=5x9x11 k=136 filter=2x3x1 dilation=2x2x1",
    ]
    problems = [f"n=7 {shape} op=wgrad dtype=bf16" for shape in shapes]
    result = run_cases(*problems, "--kernel", "hopper", "--config", "planes=true", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


# Tiles of pixels that are no multiple of 64, with one round and with several, and tails of rows and of filters.
SWAPPED = [
    "n=61 c=200 size=7 k=760 filter=1 op=fprop epilogue={bias:true,activation:relu}",
    "n=37 c=72 size=29x27 k=328 filter=3 stride=1x2 pad=1 dtype=bf16 view.y.device_offset=true",
    "n=53 c=1000 size=13 k=40 filter=2 op=dgrad",
    "n=3 c=64 size=[9001] k=136 filter=3 dtype=int8 out_dtype=fp16 epilogue={alpha:0.001,bias:true}",
]


def test_hopper_swaps_its_operands(run_cases, hopper):
    result = run_cases(*SWAPPED, "--kernel", "hopper", "--config", "swapped=true", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)
    assert {case["config"]["pingpong"] for case in result.cases} == {False, True}
    assert all(case["config"]["tile_m"] % 64 for case in result.cases)


STACKED = [
    "n=2 c=20 size=9x12x20 k=24 filter=3 pad=1 layout=ncdhw dtype=fp16,tf32",
    "n=5 c=34 groups=2 size=21x32 k=20 filter=3x4 stride=1x2 dilation=2x1 pad=4:1x1:1 layout=nchw dtype=bf16",
    "n=1 c=150 size=6x8 k=8 filter=3x1 layout=nchw view.x.device_offset=true",
]


def test_hopper_stacks_the_taps_of_a_thin_wgrad(run_cases, hopper):
    result = run_cases(*STACKED, "--set", "op=wgrad", "--kernel", "hopper", "--config", "stack=3", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


def test_filters_of_over_a_billion_elements(run_cases, hopper):
    problem = "groups=200 c=102400 k=102400 size=4 filter=3x7 pad=1x3 layout=nchw"
    result = run_cases(problem, "--kernel", "hopper", "--kernel", "mma", "--tune", "off", "--check-only")
    assert result.statuses == {"hopper": "ok", "mma": "ok"}, troubles(result)


PATCHES = [
    "n=70 c=3 size=2x8x8 k=72 filter=2x8x8 stride=2x8x8 layout=ncdhw,ndhwc op=all",
    "n=70 c=32 groups=2 size=3x2 k=48 filter=3x2 layout=nchw,nhwc op=all",
    "n=5 c=3 size=32x48 k=40 filter=8 stride=8 op=all",
    "n=5 c=5 size=9x4 k=40 filter=3x4 stride=3x1 dtype=fp32 filter_scale=true epilogue={bias:true,beta:1}",
    "n=9 c=8 size=1 k=16 filter=4 transposed=true layout=nchw epilogue.bias=true",
]


def test_hopper_takes_patch_embeddings(run_cases, hopper):
    result = run_cases(*PATCHES, "--kernel", "hopper", "--tune", "off", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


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


# Three rounds or more of rows that hopper prefetches: gathered in each rank, and as a matrix that moves.
PREFETCHED = [
    "n=3 c=136 size=[30001] k=120 filter=3 pad=1",
    "n=41 c=128 size=45x43 k=136 filter=3 pad=1 op=fprop,dgrad",
    "n=9 c=128 size=9x31x33 k=72 filter=3x3x1 pad=1x1x0",
    "n=37 c=264 size=37x39 k=1032 filter=1 stride=2",
    "n=29 c=392 size=19x17 k=1096 filter=1 view.x.device_offset=true",
]


def test_hopper_prefetches_in_every_rank(run_cases, hopper):
    result = run_cases(*PREFETCHED, "--kernel", "hopper", "--config", "dynamic=false", "--check-only")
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


def in_shards(name, kernel, sources):
    return {f"{name}-{index}": (kernel, [*sources, "--shard", f"{index}/8"]) for index in range(1, 9)}


MEMCHECKS = {
    "direct": ("direct", ["edge", "fused"]),
    # hopper has over 700 cases in each, which take many minutes in one process.
    **in_shards("hopper-edge", "hopper", ["edge", "n=37 c=136 size=29x27 k=328 filter=3 pad=1 op=all"]),
    **in_shards("hopper-fused", "hopper", ["fused", *wide_problems(2, 12, images=(1, 3, 40))]),
    "hopper-widest-taps": ("hopper", ["n=37 c=128 size=29x27 k=256 filter=3x4 dilation=1x2 pad=1x3 op=wgrad"]),
    "hopper-prefetch": (
        "hopper",
        [*PREFETCHED, "--config=tile_m=128", "--config=pingpong=true", "--config=row_bytes=128"],
    ),
    "mma-edge": ("mma", ["edge"]),
    "mma-fused": ("mma", ["fused", *wide_problems(3, 8)]),
    "stem": ("stem", ["edge", "fused", *wide_problems(4, 8, op="fprop", groups=1, c=[1, 3, 4])]),
    "squares": ("stem", [*square_problems(5, 7), "--config", "wgmma=true"]),
    **{f"{kernel}-claims": (kernel, [each[0], "--config", "dynamic=true"]) for kernel, each in CLAIMED.items()},
    "depthwise": ("depthwise", ["edge", "fused", *depthwise_problems(6, 10, images=(1, 3, 70))]),
    "strips": (
        "depthwise",
        ["n=5 c=20 groups=depthwise size=14,37 filter=7 pad=3 layout=nhwc,nchw", *strip_problems(9, 6)],
    ),
    "volumes": ("depthwise", [VOLUMES[0], ODD_ROWS[1]]),
    "grouped": ("grouped", ["fused", *grouped_problems(7, 6, images=(1, 3, 70))]),
}


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(("kernel", "sources"), MEMCHECKS.values(), ids=MEMCHECKS)
def test_memcheck_is_clean(kernel, sources, tmp_path, hopper):
    assert_sanitizer_is_clean("memcheck", [*sources, "--kernel", kernel, "--tune", "full", "--check-only"], tmp_path)


def assert_sanitizer_is_clean(tool, arguments, folder):
    # By whole names: cuBLAS has "xmma_" and "reduce" in its own, and checking its products takes minutes.
    ours = [f"--kernel-name=kne={name}" for name in sorted(FUNCTIONS)]
    options = [f"--tool={tool}", "--target-processes=all", "--report-api-errors=no", "--error-exitcode=9", *ours]
    run = [sys.executable, "-m", "convprof", "run", *arguments, "-o", folder / "run.jsonl"]
    done = subprocess.run(["compute-sanitizer", *options, *run], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[:3000] + done.stdout[-1000:] + done.stderr[-3000:]
    assert ("ERROR SUMMARY: 0 errors" if tool == "memcheck" else "RACECHECK SUMMARY: 0 hazards") in done.stdout
