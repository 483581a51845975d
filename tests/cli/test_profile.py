"""`profile` and `run --sanitize`, as far as they go with no GPU. tests/gpu/test_profile.py has the rest."""

import csv
import sys
from functools import partial
from io import StringIO
from pathlib import Path

import pytest

from convprof.analysis.bottlenecks import Counters, Profile, Span, bottleneck
from convprof.errors import InputError
from convprof.kernel.catalog import select
from convprof.measure import ncu, sanitize
from convprof.measure.messages import Job
from convprof.measure.process import WorkerUnderTool
from convprof.measure.supervisor import Supervisor
from convprof.problems.sources import load_problems
from convprof.report.profile import write_profiles
from convprof.store.header import Settings
from tests.sample_kernels import POINTWISE, ROOT, full_form, short_form
from tests.sample_runs import AWKWARD_NAME, case

SLEEPS = full_form([{"ms": 3}, {"ms": 0}, {"ms": 1}], "time.sleep(config['ms'] / 1000)")


@pytest.fixture
def profile(cli):
    return partial(cli, "profile", "--device", "cpu")


def test_on_the_cpu_it_times_the_best_config_and_says_what_is_missing(profile, write):
    result = profile(POINTWISE, "--kernel", write("mine.py", SLEEPS), "--kernel", "numpy")
    assert result.stdout.splitlines()[3].split() == ["mine", "numpy"]
    assert {"mine: ms=0", "No launch times or counters: they need a GPU."} <= set(result.stdout.splitlines())
    assert result.exit_code == 0


def test_the_values_of_a_sweep_stand_side_by_side(profile, write):
    result = profile(POINTWISE, "--kernel", write("mine.py", SLEEPS), "--config", "ms=1,3", "--format", "csv")
    assert [row["config"] for row in csv.DictReader(StringIO(result.stdout))] == ['{"ms":1}', '{"ms":3}']


def test_a_run_gives_its_best_configs_but_never_its_code(profile, run_cases, write):
    write("mine.py", SLEEPS)
    run_cases(POINTWISE, "--kernel", "mine.py", "--kernel", "numpy", "--config", "ms=3", output="run.jsonl")
    built_in = profile("run.jsonl", "--format", "json")
    assert [row["kernel"] for row in built_in.rows] == ["numpy"]
    assert "mine is left out" in built_in.stderr
    assert [row["config"] for row in profile("run.jsonl", "--kernel", "mine.py", "--format", "json").rows] == [
        {"ms": 3}
    ]
    assert "no --set" in profile("run.jsonl", "--set", "n=2").stderr


def test_a_kernel_that_is_wrong_or_declines_is_explained_and_not_profiled(profile, write):
    wrong = profile(POINTWISE, "--kernel", write("off.py", short_form("y += 1")))
    assert (wrong.exit_code, wrong.stdout, "wrong" in wrong.stderr) == (1, "", True)
    declining = profile(POINTWISE, "--kernel", write("picky.py", full_form("'takes nothing'")))
    assert (declining.exit_code, "takes nothing" in declining.stderr) == (3, True)


def test_a_kept_report_is_not_replaced_unasked(profile, write):
    write("old.ncu-rep", "precious")
    assert "old.ncu-rep exists" in profile(POINTWISE, "--keep", "old").stderr


def test_counters_are_read_from_a_report_of_an_h100():
    launches = list(ncu.launches_in((ROOT / "tests" / "data" / "ncu-h100.csv").read_text()))
    assert [label for label, _, _ in launches] == ["convprof_3f3ab3a8048c"] * 2 + ["convprof_cac7883a5aa4"] * 4
    _, name, counters = launches[1]
    assert (name, counters.dram_bytes, counters.waves, counters.tensor_pipe) == ("hopper_fprop", 13_649_408, 1, 0.4227)
    assert (round(counters.idle_sms, 2), round(counters.bank_conflicts, 2)) == (0.09, 0.04)
    assert list(counters.stalls) == ["long_scoreboard", "wait", "short_scoreboard"]


def test_a_lack_of_permission_is_named():
    log = "==PROF== Connected\n==ERROR== ERR_NVGPUCTRPERM - The user does not have permission\n"
    assert "may not read the GPU's counters" in ncu.first_error(log)


@pytest.mark.parametrize(
    ("kind", "time_us", "counters"),
    [
        ("memory", 98, Counters(dram=0.83, l2=0.77, l1=0.2, waves=1, idle_sms=0.05)),
        ("memory", 70, Counters(dram=0.77, l2=0.84, waves=1)),
        ("L2", 70, Counters(dram=0.3, l2=0.84, waves=1)),
        ("tensor cores", 458, Counters(tensor_pipe=0.91, dram=0.16, waves=1.6, idle_sms=0)),
        ("tail wave", 266, Counters(dram=0.29, l2=0.3, waves=1.02, idle_sms=0.41)),
        ("tail wave", 50, Counters(dram=0.29, waves=1.3, idle_sms=0.02)),
        ("bank conflicts", 1060, Counters(l1=0.98, shared=0.97, bank_conflicts=0.97, waves=1)),
        ("L1", 100, Counters(l1=0.9, shared=0.01, bank_conflicts=0.9)),
        ("idle SMs", 24, Counters(tensor_pipe=0.29, waves=0.3, idle_sms=0.7)),
        ("launch", 3, Counters(waves=0.1, idle_sms=0.9)),
        ("latency", 40, Counters(dram=0.2, waves=8, stalls={"barrier": 0.6})),
    ],
)
def test_the_bottleneck_follows_from_the_counters(kind, time_us, counters):
    assert bottleneck(Profile(case(outcome=time_us), (Span("conv", time_us, 0, counters),))).kind == kind


def test_overlap_is_counted_once_and_the_longest_launch_is_judged():
    spans = (Span("copy", 30, 0, Counters(dram=0.9)), Span(AWKWARD_NAME, 90, 20, Counters(tensor_pipe=0.8)))
    write_profiles([Profile(case(outcome=101), spans)], True, text := StringIO())
    assert "the tensor cores, which are busy 80% of the time, in launch 2 of 2 (70% of the call)" in text.getvalue()
    assert "| all launches | 100 µs |" in text.getvalue()
    assert "<script>" not in text.getvalue()


def test_a_worker_runs_under_a_tool_that_passes_no_descriptor_on(write, tmp_path):
    tool = write("tool.py", "import subprocess, sys; subprocess.run(sys.argv[2:]); open(sys.argv[1], 'w').close()")
    with (
        Supervisor("cpu", select(["numpy"]), 60) as supervisor,
        supervisor.under_tool(["numpy"], lambda name: [sys.executable, str(tool), f"{tmp_path}/{name}.log"]) as watched,
    ):
        (found,) = watched.measure(Job(*load_problems([POINTWISE]), ("numpy",), Settings(check_only=True)))
    assert (found.status, len([*tmp_path.glob("*.log")])) == ("ok", 1)
    with pytest.raises(InputError, match="false did not start the worker"):
        WorkerUnderTool(["false"], "cpu")


@pytest.mark.parametrize(("device", "cause"), [("cpu", "needs a GPU"), ("cpu,cpu", "one GPU of this machine")])
def test_sanitize_is_refused_before_a_run_is_written(cli, device, cause):
    result = cli("run", POINTWISE, "--kernel", "numpy", "--sanitize", "--device", device, "-o", "run.jsonl")
    assert (result.exit_code, cause in result.stderr, Path("run.jsonl").exists()) == (2, True, False)


LOG = """========= COMPUTE-SANITIZER
========= Invalid __global__ read of size 4 bytes
=========     at scale+0x90
=========     by thread (0,0,0) in block (0,0,0)
=========
========= Invalid __global__ write of size 4 bytes
========= ERROR SUMMARY: 2 errors
"""


def test_the_first_finding_goes_to_the_config_that_has_it(run_cases, write, monkeypatch):
    def launch(supervisor, job, cases, tool):
        is_faulty = any(each.config["ms"] == 1 for each in cases)
        return sanitize.first_finding(
            LOG if is_faulty else "========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0"
        ), []

    monkeypatch.setattr(sanitize, "require_sanitizer", lambda target: "")
    monkeypatch.setattr(sanitize, "_launch", launch)
    result = run_cases(POINTWISE, "--kernel", write("mine.py", SLEEPS), "--sanitize")
    cases = {each["config"]["ms"]: each for each in result.cases}
    assert ({ms: each["status"] for ms, each in cases.items()}, result.exit_code) == ({0: "ok", 1: "wrong", 3: "ok"}, 1)
    finding = "memcheck: Invalid __global__ read of size 4 bytes at scale+0x90 by thread (0,0,0) in block (0,0,0)"
    assert (cases[1]["reason"], cases[1]["time_us"]) == (finding, None)
    assert cases[1]["detail"].endswith("--check-only --sanitize-tool memcheck")
