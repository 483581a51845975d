"""tf32, fp32 and fp64 in `mma`, `stem`, `grouped` and `simt`."""

import numpy as np
import pytest

import convprof
from tests.gpu.test_kernels import failures, troubles
from tests.random_problems import grouped_problems, random_problems, wide_problems, with_any_storage

pytestmark = pytest.mark.gpu

OPS = ("fprop", "dgrad", "wgrad")
GROUPS = "n=8 size=14 filter=3 pad=1 groups=4 op=all"

# `simt` as it is on a GPU whose tensor cores convprof does not use.
SIMT_FOR_EVERY_TYPE = """
    from dataclasses import replace

    from convprof.kernel.catalog import select
    from convprof.kernel.loading import load

    DEVICE = "cuda"
    FEATURES = ("epilogue", "view", "filter_scale")

    _SIMT = load(select(["simt"])[0])
    build, bind = _SIMT.build, _SIMT.bind


    def configs(problem, target):
        return _SIMT.configs(problem, replace(target, arch="sm_70"))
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


def test_simt_takes_every_type_before_sm_75(run_cases, write):
    problems = [*random_problems(seed=3, count=10), *with_any_storage(4, wide_problems(4, 8))]
    result = first_choices(run_cases, write("older.py", SIMT_FOR_EVERY_TYPE), *problems)
    assert (troubles(result), result.exit_code) == ([], 0)
