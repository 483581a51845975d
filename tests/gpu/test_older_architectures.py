"""`--arch`, which runs the code for older GPUs through PTX."""

import pytest

from convprof.backends.cuda.compilers import nvrtc_version
from tests.gpu.findings import failures, troubles
from tests.random_problems import wide_problems
from tests.sample_kernels import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


@pytest.fixture(params=["sm_70", "sm_75", "sm_80", "sm_86"])
def arch(request):
    if request.param == "sm_70" and not nvrtc_version().startswith("12."):
        pytest.skip("needs CUDA 12's NVRTC")
    return request.param


def test_the_first_choices_pass_edge(run_cases, arch):
    result = run_cases("edge", "--arch", arch, "--kernel", "own", "--tune", "off", "--check-only")
    assert (failures(result), result.exit_code) == ([], 0)
    passed = {case["kernel"] for case in result.cases if case["status"] == "ok"}
    assert passed >= {"direct", "simt", "mma", "depthwise"} and "hopper" not in passed


def test_each_of_mmas_tilings_passes_in_every_op(run_cases, arch):
    result = run_cases(
        "n=3 c=136 size=15x13 k=152 filter=3 pad=1 op=all",
        "--arch",
        arch,
        "--kernel",
        "mma",
        "--config",
        "shapes=compiled",
        "--tune",
        "full",
        "--check-only",
    )
    assert (troubles(result), result.exit_code) == ([], 0)


def test_a_short_fuzz_finds_nothing(cli, arch):
    result = cli(
        "fuzz", "--kernel", "own", "--device", "cuda", "--arch", arch, "--problems", 30, "--jobs", 2, "--budget", 600
    )
    assert result.exit_code == 0, result.stdout


def test_mma_takes_random_problems_on_turing(run_cases):
    problems = wide_problems(21, 16, images=(1, 3, 40), dtype=["fp16", "fp16", "int8", "fp8_e4m3"])
    result = run_cases(*problems, "--arch", "sm_75", "--kernel", "mma", "--tune", "off", "--check-only")
    assert [case["status"] for case in result.cases] == ["ok"] * 16, failures(result)


def test_times_are_marked_and_a_failure_repeats_on_the_same_architecture(run_cases):
    kernels = ["--kernel", "mma", "--kernel", "torch", "--kernel", ROOT / "tests" / "faulty" / "raises.py"]
    result = run_cases("n=8 c=64 size=28 k=256 filter=3", "--arch", "sm_75", *kernels, "--tune", "off")
    mma, torch, raises = (next(c for c in result.cases if c["kernel"] == name) for name in ("mma", "torch", "raises"))
    assert mma["device"].endswith(" running sm_75 code") and mma["device"] in result.stdout
    assert 0 < mma["launches"][0]["shared_bytes"] <= 64 * 1024
    assert (torch["status"], "--arch does not apply" in torch["reason"]) == ("unsupported", True)
    assert "--arch sm_75" in raises["detail"]
