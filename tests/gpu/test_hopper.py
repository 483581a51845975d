import random

import pytest

from tests.gpu.findings import failures, troubles
from tests.random_problems import wide_problems, with_any_storage

pytestmark = pytest.mark.gpu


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


def test_every_hopper_config_passes_the_dense_edge_problems(run_cases, hopper):
    result = run_cases("edge", "--match", "dense.*", "--kernel", "hopper", "--tune", "full", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


def test_every_hopper_config_passes_random_problems(run_cases, hopper):
    result = run_cases(*dense_problems(seed=1, count=12), "--kernel", "hopper", "--tune", "full", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)
    for key in ("pingpong", "resident", "split"):
        assert len({case["config"][key] for case in result.cases}) > 1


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
