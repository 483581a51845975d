import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

from convprof.measure.runner import Runner
from tests.sample_kernels import POINTWISE, full_form, short_form

DECLINES = short_form(top="def supports(problem): return 'never'")


def test_with_no_options_a_machine_without_a_gpu_runs_on_the_cpu(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = cli("run", POINTWISE)
    (saved,) = Path("reports").glob("run-*.jsonl")
    assert result.exit_code == 0
    assert "running on the CPU" in result.stderr
    assert "numpy" in result.stdout
    assert str(saved) in result.stderr


@pytest.mark.parametrize(
    ("kernels", "exit_code"),
    [("right", 0), ("right wrong", 1), ("declines", 3), ("right declines", 3), ("wrong declines", 1)],
)
def test_exit_status(run_cases, write, kernels, exit_code):
    sources = {"right": short_form(), "wrong": short_form("y += 1"), "declines": DECLINES}
    options = [f"--kernel={write(f'{name}.py', sources[name])}" for name in kernels.split()]
    assert run_cases(POINTWISE, *options, "--check-only").exit_code == exit_code


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--kernel nunpy", "did you mean numpy?"),
        ("--kernel =numpy", "no name before"),
        ("--device gpu", "expected auto, cpu, cuda"),
        ("--device cuda:99", "no such GPU"),
        ("--arch turing", "expected a name such as sm_80"),
        ("--arch sm_75 --device cpu", "needs a GPU to run on"),
        ("--arch sm_75 --device cuda:all", "runs on one GPU"),
        ("--config tile", "expected KEY=VALUE"),
        ("--timeout nan", "not a positive number"),
        ("--resume", "pass -o FILE"),
        ("-o a --resume --force", "pass one of them"),
        ("-o a --junit a", "would overwrite the run"),
        ("-o .", "not a regular file"),
    ],
)
def test_bad_usage_names_its_fix_and_writes_nothing(cli, options, message):
    result = cli("run", POINTWISE, *options.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(Path().iterdir())


def test_a_bug_in_convprof_is_not_taken_for_a_failed_kernel(run_cases, monkeypatch):
    monkeypatch.setattr(Runner, "run", lambda *_: 1 / 0)
    result = run_cases(POINTWISE, "--kernel", "numpy")
    assert result.exit_code == 70
    assert "ZeroDivisionError" in result.stderr


def test_a_problem_too_large_for_memory_costs_only_its_case(run_cases):
    result = run_cases("n=4096 c=4096 size=1024 k=8 filter=1", POINTWISE, "--kernel", "numpy")
    assert [case["status"] for case in result.cases] == ["out_of_memory", "ok"]


def test_the_printed_command_repeats_the_failure(cli, run_cases, write):
    source = full_form("[{'tile': [1, 2]}, {'tile': [3, 4]}]", "y[0, 0, 0, 0] += config['tile'][0] == 3")
    write("my kernels/k.py", source)
    first = run_cases(f"{POINTWISE} n=2 layout=nchw", "--kernel", "mine=my kernels/k.py", "--seed", 5)
    (command,) = [line.partition("repeat: ")[2] for line in first.stdout.splitlines() if "repeat: " in line]
    assert cli(*shlex.split(command)[1:], "-o", "again.jsonl").exit_code == 1
    (again,) = cli("show", "again.jsonl", "--all", "--format", "json").rows
    (failed,) = [case for case in first.cases if case["status"] == "wrong"]
    for key in ("id", "kernel", "config", "status", "reason"):
        assert again[key] == failed[key]


def test_what_a_kernel_prints_goes_to_stderr(run_cases, write):
    source = short_form("print('from Python'); os.write(1, b'from C')", top="print('from its import')")
    result = run_cases(POINTWISE, "--kernel", write("k.py", source), "--check-only")
    for text in ("from Python", "from C", "from its import"):
        assert text in result.stderr
        assert text not in result.stdout


def test_an_existing_file_is_replaced_only_by_force(cli, run_cases, write):
    path = write("run.jsonl", "precious")
    for options in ((), ("--resume",)):
        assert cli("run", POINTWISE, "-o", path, *options).exit_code == 2
        assert path.read_text() == "precious"
    assert run_cases(POINTWISE, "--kernel", "numpy", "--force", output=path).statuses == {"numpy": "ok"}


def test_resume_refuses_changed_conditions(run_cases, write):
    write("k.py", short_form(top="from . import sibling"))
    write("sibling.py", "")
    run_cases(POINTWISE, "--kernel", "k.py", output="run.jsonl")
    before = Path("run.jsonl").read_bytes()
    write("sibling.py", "TILE = 2")
    result = run_cases(POINTWISE, "--kernel=k.py", "--kernel=numpy", "--seed", 1, "--resume", output="run.jsonl")
    assert result.exit_code == 2
    for change in ("seed was 0, and is now 1", "source of kernel k has changed", "numpy was not part of it"):
        assert change in result.stderr
    assert Path("run.jsonl").read_bytes() == before


def test_resume_keeps_a_stored_failure_and_does_not_run_it_again(run_cases, write):
    arguments = (POINTWISE, "--kernel", write("k.py", short_form("y += 1; print('called')")), "--resume")
    first, second = (run_cases(*arguments, output="run.jsonl") for _ in range(2))
    assert (first.exit_code, second.exit_code) == (1, 1)
    assert ("called" in first.stderr, "called" in second.stderr) == (True, False)


def test_each_repeat_is_a_fresh_process(run_cases, write):
    source = short_form(top="print('process', os.getpid())")
    result = run_cases(POINTWISE, "--kernel", write("k.py", source), "--repeat", 3)
    assert len(result.cases[0]["process_times_us"]) == 3
    assert len({line for line in result.stderr.splitlines() if line.startswith("process")}) == 3


def test_junit_has_each_outcome(run_cases, write):
    write("wrong.py", short_form("y += 1"))
    write("declines.py", DECLINES)
    run_cases(POINTWISE, "--kernel=numpy", "--kernel=wrong.py", "--kernel=declines.py", "--junit", "junit.xml")
    tree = ElementTree.parse("junit.xml")
    assert [len(tree.findall(f".//{tag}")) for tag in ("testcase", "failure", "skipped")] == [3, 1, 1]


def test_a_sustained_run_is_timed_and_says_so(run_cases):
    (case,) = run_cases(POINTWISE, "--kernel", "numpy", "--sustained").cases
    assert case["sustained"]
    assert case["time_us"] > 0


def test_check_only_takes_problems_from_stdin_and_times_nothing(run_cases):
    result = run_cases("-", "--kernel", "own", "--check-only", stdin=b"problems: [{c: 2, k: 2, size: 4, filter: 3}]")
    assert [(case["status"], case["time_us"]) for case in result.cases] == [("ok", None)]
