"""tf32, fp32 and fp64 in `mma`, `stem`, `grouped` and `simt`, and `hopper`'s Winograd method for fp32."""

import numpy as np
import pytest

import convprof
from tests.gpu.findings import failures, troubles
from tests.random_problems import grouped_problems, random_problems, wide_problems, with_any_storage

pytestmark = pytest.mark.gpu

OPS = ("fprop", "dgrad", "wgrad")
GROUPS = "n=8 size=14 filter=3 pad=1 groups=4 op=all"

RAGGED = "n=24 c=203 size=15x13 k=149 filter=3 pad=[[0,2],[3,1]] dtype=fp32 layout=nhwc,nchw"
ALIGNED = "n=16 c=256 size=16 k=192 filter=3 pad=1 dtype=fp32 layout=nhwc,nchw"
VIEWS = "view={x:{channels:272,channel_offset:6,device_offset:true},y:{channels:208,channel_offset:8,row_pitch:3400}}"
FUSED = "epilogue={bias:true,beta:1,activation:relu}"

# `simt` as it is on a GPU with no tensor cores.
SIMT_FOR_EVERY_TYPE = """
    from dataclasses import replace

    from convprof.kernel.catalog import select
    from convprof.kernel.loading import load

    DEVICE = "cuda"
    FEATURES = ("epilogue", "view", "filter_scale")

    _SIMT = load(select(["simt"])[0])
    build, bind = _SIMT.build, _SIMT.bind


    def configs(problem, target):
        return _SIMT.configs(problem, replace(target, arch="sm_61"))
"""


def first_choices(run_cases, kernel, *problems):
    return run_cases(*problems, "--kernel", kernel, "--tune", "off", "--check-only")


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        ("mma", "n=4 c=64 size=14 k=64 filter=3 pad=1 op=all"),
        ("stem", "n=4 c=3 size=64 k=32 filter=7 stride=2"),
        ("grouped", f"{GROUPS} c=64 k=64"),
    ],
)
def test_tf32_is_rounded_to_nearest(run_cases, kernel, problem):
    """Truncation gives a bias of -7e-4 and an error of 8e-4. Truncating only one operand gives half that bias."""
    result = first_choices(run_cases, kernel, f"{problem} dtype=tf32")
    assert (troubles(result), result.exit_code) == ([], 0)
    assert max(abs(case["error_bias"]) for case in result.cases) < 5e-5
    assert max(case["relative_error"] for case in result.cases) < 3.5e-4


@pytest.mark.parametrize("channels", [4, 32])
def test_grouped_fp32_is_as_precise_as_cuda_cores(run_cases, channels):
    problem = f"{GROUPS} c={4 * channels} k={4 * channels} dtype=fp32"
    ours, plain = (first_choices(run_cases, kernel, problem).cases for kernel in ("grouped", "direct"))
    assert [case["status"] for case in ours] == ["ok"] * 3
    assert all(a["relative_error"] <= 2 * b["relative_error"] for a, b in zip(ours, plain, strict=True))


@pytest.mark.parametrize(("x_scale", "w_scale"), [(3.4028234e38, 1e-30), (1e-30, 3.4028234e38), (1e-15, 1e-15)])
def test_grouped_fp32_keeps_its_range(x_scale, w_scale):
    import cupy

    rng = np.random.default_rng(1)
    x, w = (rng.uniform(-1.2, 1.2, shape).clip(-1, 1) for shape in ((2, 16, 8, 8), (16, 8, 1, 1)))
    x, w = (x * x_scale).astype("float32"), (w * w_scale).astype("float32")
    y = convprof.conv(cupy.asarray(x), cupy.asarray(w), groups=2, kernels="grouped", config={"slab": 16}).get()
    exact = np.einsum("ngcp,gkc->ngkp", x.reshape(2, 2, 8, 64).astype(float), w.reshape(2, 8, 8).astype(float))
    assert abs(y.reshape(exact.shape) - exact).max() < 3e-7 * abs(exact).max()


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize(
    "problem",
    [
        f"{RAGGED} op=fprop,dgrad",
        f"{ALIGNED} op=fprop,dgrad {VIEWS}",
        f"{ALIGNED} filter_scale=true view={{y:{{device_offset:true}}}}",
        "n=32 c=512 size=9 k=256 filter=3 dtype=fp32",
    ],
    ids=["ragged", "views", "scaled", "unpadded"],
)
@pytest.mark.usefixtures("hopper")
def test_winograd_is_as_precise_as_cuda_cores(run_cases, problem, side):
    ours = first_choices(run_cases, "hopper", problem, f"--config=winograd={side}")
    plain = first_choices(run_cases, "direct", problem)
    assert (troubles(ours), ours.exit_code) == ([], 0)
    assert {case["config"]["winograd"] for case in ours.cases} == {side}
    assert all(a["relative_error"] <= 2 * b["relative_error"] for a, b in zip(ours.cases, plain.cases, strict=True))


@pytest.mark.usefixtures("hopper")
def test_winograd_applies_the_epilogue(run_cases):
    problems = [
        f"{RAGGED} {FUSED} filter_scale=true",
        f"{ALIGNED} {FUSED} {VIEWS} out_dtype=fp32,fp16",
        f"{ALIGNED} {FUSED} transposed=true",
    ]
    result = first_choices(run_cases, "hopper", *problems, "--config=winograd=2")
    assert (troubles(result), result.exit_code) == ([], 0)
    assert [case["config"]["winograd"] for case in result.cases] == [2] * 8


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize(("x_scale", "w_scale"), [(3.4028234e38, 1e-30), (1e-30, 3.4028234e38), (1e-15, 1e-15)])
@pytest.mark.usefixtures("hopper")
def test_winograd_keeps_the_range_of_fp32(x_scale, w_scale, side):
    import cupy

    rng = np.random.default_rng(1)
    x, w = (rng.uniform(-1.2, 1.2, shape).clip(-1, 1) for shape in ((16, 256, 18, 18), (192, 256, 3, 3)))
    x, w = (x * x_scale).astype("float32"), (w * w_scale).astype("float32")
    y = convprof.conv(cupy.asarray(x), cupy.asarray(w), kernels="hopper", config={"winograd": side}).get()
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(float), (3, 3), axis=(1, 2))
    exact = np.einsum("chwrs,kcrs->khw", windows, w.astype(float), optimize=True)
    assert np.isfinite(y).all()
    assert np.linalg.norm(y[0] - exact) < 1e-6 * np.linalg.norm(exact)


@pytest.mark.usefixtures("hopper")
def test_a_search_tries_winograd_but_never_starts_with_it(run_cases):
    problem = "n=32 c=512 size=8 k=512 filter=3 pad=1 dtype=fp32"
    (first,) = first_choices(run_cases, "hopper", problem).cases
    result = run_cases(problem, "--kernel", "hopper", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)
    assert "winograd" not in first["config"]
    assert {case["config"].get("winograd") for case in result.cases} == {None, 2, 4}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["tf32", "fp32"])
def test_grouped_takes_random_problems(run_cases, dtype, op):
    problems = grouped_problems(len(dtype + op) + ord(dtype[0]), 8, images=(1, 3, 40), op=op, dtype=dtype)
    result = first_choices(run_cases, "grouped", *problems[:6], *with_any_storage(1, problems[6:]))
    assert failures(result) == []
    assert sum(case["status"] == "ok" for case in result.cases) >= 6


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["fp32", "fp64"])
def test_simt_takes_random_problems(run_cases, dtype, op):
    channels = (1, 2, 3, 5, 8, 20, 64, 136)
    problems = wide_problems(ord(op[0]) + int(dtype[2:]), 10, (1, 3, 40), channels, op=op, dtype=dtype)
    result = first_choices(run_cases, "simt", *problems)
    assert (troubles(result), result.exit_code) == ([], 0)


def test_simt_takes_every_type_without_tensor_cores(run_cases, write):
    problems = [*random_problems(seed=3, count=10), *with_any_storage(4, wide_problems(4, 8))]
    result = first_choices(run_cases, write("older.py", SIMT_FOR_EVERY_TYPE), *problems)
    assert (troubles(result), result.exit_code) == ([], 0)
