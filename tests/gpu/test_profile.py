"""`profile` and `run --sanitize`, with the real CUPTI, ncu and compute-sanitizer."""

import shutil
from pathlib import Path

import pytest

from tests.sample_kernels import ROOT

pytestmark = pytest.mark.gpu
needs_ncu = pytest.mark.skipif(not shutil.which("ncu"), reason="needs ncu")
needs_sanitizer = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")

PLANTED = ROOT / "tests" / "planted"
SCALING = "c=64 groups=depthwise size=128 filter=1 dtype=fp32"
LAYER = "n=32 c=64 size=56 k=64 filter=3 pad=1 layout=nchw"


@needs_ncu
def test_each_planted_bottleneck_is_named(cli):
    kinds = {"memory": "memory", "tensor": "tensor cores", "tail": "tail wave", "conflicts": "bank conflicts"}
    sweep = f"--config=planted={','.join(kinds)}"
    result = cli("profile", f"n=32 {SCALING}", "--kernel", PLANTED, sweep, "--format", "json", "--keep", "kept")
    assert {row["config"]["planted"]: row["limited_by"] for row in result.rows} == kinds, result.stdout + result.stderr
    assert Path("kept.ncu-rep").stat().st_size


@needs_ncu
def test_every_launch_of_a_stored_run_has_its_time_and_counters(cli, run_cases):
    run_cases(LAYER, "--kernel", "mma", "--kernel", "cudnn", "--tune", "off", output="run.jsonl")
    rows = cli("profile", "run.jsonl", "--format", "json").rows
    assert [row["function"] for row in rows if row["kernel"] == "mma"] == ["pack_rows", "mma_gather"]
    assert {row["kernel"] for row in rows} == {"mma", "cudnn"}
    assert all(row["launch_us"] and not row["missing"] for row in rows)
    assert all(row["dram_bytes"] for row in rows if row["function"] != "memset")


def test_without_ncu_the_launch_times_remain(cli, monkeypatch):
    monkeypatch.setattr("convprof.measure.profile.find_tool", lambda name: None)
    result = cli("profile", LAYER, "--kernel", "mma", "--tune", "off")
    assert "µs pack_rows" in result.stdout
    assert ("No counters: ncu was not found" in result.stdout, result.exit_code) == (True, 0)


@needs_sanitizer
@pytest.mark.parametrize(
    ("planted", "option", "finding"),
    [
        ("overread", "--sanitize", "memcheck: Invalid __global__ read of size 4 bytes at "),
        ("race", "--sanitize-tool=racecheck", "racecheck: Error: Race reported between "),
    ],
)
def test_a_fault_that_leaves_the_answer_right_is_the_reason_of_its_case(run_cases, planted, option, finding):
    result = run_cases(f"n=1 {SCALING}", "--kernel", PLANTED, f"--config=planted=memory,{planted}", option)
    cases = {case["config"]["planted"]: case for case in result.cases}
    assert {name: case["status"] for name, case in cases.items()} == {"memory": "ok", planted: "wrong"}, result.stderr
    assert cases[planted]["reason"].startswith(finding)
    assert result.exit_code == 1
