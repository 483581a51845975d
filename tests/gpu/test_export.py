import subprocess

import pytest

pytestmark = pytest.mark.gpu


def test_the_winners_of_a_table_pass_the_checker_and_the_self_check_as_c(cli, run_cases):
    from cuda.pathfinder import find_nvidia_header_directory

    tuned = cli("tune", "fused", "--device", "cuda", "--kernel", "own", "--tune", "off", "-o", "t.jsonl")
    assert tuned.exit_code == 0, tuned.stdout
    exported = cli("export", "t.jsonl", "-o", "out", "--format", "json")
    assert all(row["checked_on"] for row in exported.rows)
    result = run_cases("fused", "--kernel", "out", "--tune", "off")
    outcomes = [(case["status"], case["timer"]) for case in result.cases]
    assert outcomes == [("ok", "graph")] * len(exported.rows), result.stdout

    headers = find_nvidia_header_directory("cudart")
    subprocess.run(["cc", "-O2", "-I", headers, "out/conv.c", "out/conv_check.c", "-l:libcuda.so.1"], check=True)
    done = subprocess.run("./a.out", capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(": ok\n")) == (0, len(exported.rows)), done.stdout


def test_a_source_is_tuned_for_this_gpu_and_other_architectures_get_first_choices(cli, run_cases):
    import cupy

    problem, here = "n=2 c=32 size=12 k=48 filter=3 pad=1 op=all", f"sm_{cupy.cuda.Device().compute_capability}"
    rows = cli("export", problem, "--arch", here, "--arch", "sm_120", "-o", "out", "--format", "json").rows
    assert [bool(row["checked_on"]) for row in rows] == [True, False] * 3
    assert [case["status"] for case in run_cases(problem, "--kernel", "out").cases] == ["ok"] * 3


def test_a_problem_with_no_winner_stops_the_export(cli):
    problem = "n=1 c=64 groups=depthwise size=128 filter=1 dtype=fp16"
    result = cli("export", problem, "--kernel", "stem", "-o", "out")
    assert (result.exit_code, "no kernel passes" in result.stderr, "stem: unsupported" in result.stderr) == (
        2,
        True,
        True,
    )
