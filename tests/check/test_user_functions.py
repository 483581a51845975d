"""A user's own functions in epilogues, through the commands and the Python calls."""

import shlex
from pathlib import Path

import numpy as np
import pytest

import convprof
from tests.sample_kernels import EXAMPLES

FUNCTIONS = EXAMPLES / "functions.py"
GIVEN = ("--functions", FUNCTIONS)
LAYER = "n=2 c=16 size=9x7 k=24 filter=3 pad=1"
MISH = 'epilogue={expr:"user.mish(acc / 8 + bias)"}'
SNAKE = 'epilogue={expr:"relu(user.snake(acc + residual, 0.3) - user.mish(bias))"}'
ALMOST_MISH = """
    from dataclasses import replace
    from convprof.problems.epilogue import Epilogue
    from kernels import numpy

    DEVICE, FEATURES, configs, bind = "cpu", numpy.FEATURES, numpy.configs, numpy.bind

    def build(problem, config, target):
        expr = "(acc / 8 + bias) * tanh(log(1 + exp(acc / 8 + bias))) * {factor}"
        return numpy.build(replace(problem, epilogue=Epilogue(expr=expr)), config, target)
"""


@pytest.mark.parametrize("epilogue", [MISH, SNAKE])
def test_own_kernels_pass_and_peers_decline(run_cases, epilogue):
    result = run_cases(f"{LAYER} dtype=fp16,fp32,fp64 {epilogue}", *GIVEN, "--kernel", "numpy", "--check-only")
    assert [case["status"] for case in result.cases] == ["ok"] * 3, result.stdout
    (case,) = run_cases(f"{LAYER} {epilogue}", *GIVEN, "--kernel", "torch", "--check-only").cases
    assert (case["status"], "cannot call a function of your own" in case["reason"]) == ("unsupported", True)


@pytest.mark.parametrize(("dtype", "factor"), [("fp32", 1.001), ("fp16", 1.01)])
def test_the_twin_is_the_reference_and_a_failure_repeats(cli, run_cases, write, dtype, factor):
    right, off = (write(f"{name}.py", ALMOST_MISH.format(factor=f)) for name, f in (("right", 1), ("off", factor)))
    result = run_cases(f"{LAYER} dtype={dtype} {MISH}", *GIVEN, "--kernel", right, "--kernel", off, "--check-only")
    cases = {case["kernel"]: case for case in result.cases}
    assert (cases["right"]["status"], cases["off"]["status"]) == ("ok", "wrong")
    _, *arguments = shlex.split(cases["off"]["detail"].rpartition("repeat: ")[2])
    assert cli(*arguments).exit_code == 1


def test_a_problem_only_names_a_function(cli, write):
    write("user.py", "open('ran', 'w')")
    listed = cli("problems", f"{LAYER} {MISH}", "--format", "yaml")
    assert "user.mish(acc / 8 + bias)" in listed.stdout
    for command in ("run", "build", "explain", "profile"):
        result = cli(command, write("layer.yaml", listed.stdout))
        assert (result.exit_code, "give its code with --functions FILE" in result.stderr) == (2, True)
    result = cli("fuzz", "--kernel", "numpy", "--device", "cpu", "--set", "op=fprop", "--set", MISH)
    assert (result.exit_code, "give its code with --functions FILE" in result.stderr) == (2, True)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read: No such file"),
        ("def mish(x:", "cannot be run: SyntaxError"),
        ("raise SystemExit('\x1b[2J')", "cannot be run: SystemExit"),
        ("mish = abs", "needs a string named CUDA"),
        ("CUDA = ''", "has no Python function mish"),
        ("CUDA = ''\ndef mish(): pass", "fails on NumPy arrays: TypeError"),
        ("CUDA = ''\ndef mish(x): return x if x > 0 else 0", "fails on NumPy arrays: ValueError"),
        ("CUDA = ''\ndef mish(x): return x.sum()", "it gave the shape ()"),
        pytest.param("#" * 2**24, "MB, the limit", id="long"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(run_cases, write, text, message):
    result = run_cases(f"{LAYER} {MISH}", "--functions", "mine.py" if text is None else write("mine.py", text))
    assert (result.exit_code, message in result.stderr, result.cases) == (2, True, []), result.stderr
    assert "\x1b" not in result.stderr


def test_the_file_is_never_overwritten(cli, write):
    path = write("mine.py", FUNCTIONS.read_text())
    assert cli("run", f"{LAYER} {MISH}", "--functions", path, "-o", path, "--force").exit_code == 2
    assert path.read_text() == FUNCTIONS.read_text()


def test_the_other_commands_take_them(cli, run_cases):
    problem, on_cpu = f"{LAYER} dtype=fp32 {MISH}", ("--device", "cpu", "--kernel", "numpy", *GIVEN)
    run_cases(problem, *on_cpu[2:], output="run.jsonl")
    assert len(run_cases(problem, *on_cpu[2:], "--resume", output="run.jsonl").cases) == 1
    assert [row["kernel"] for row in cli("profile", "run.jsonl", *on_cpu, "--format", "json").rows] == ["numpy"]
    assert cli("explain", problem, *on_cpu, "-o", "explained.jsonl").exit_code == 0
    assert len({row["id"] for row in cli("show", "explained.jsonl", "--format", "json").rows}) > 1
    fuzzed = cli("fuzz", *on_cpu, "--set", "op=fprop", "--set", MISH, "--problems", 12, "--jobs", 1)
    assert (fuzzed.exit_code, "12 cases ran" in fuzzed.stdout) == (0, True), fuzzed.stdout
    frame = convprof.run(problem, kernels="numpy", device="cpu", functions=FUNCTIONS, check_only=True)
    assert list(frame["status"]) == ["ok"]


def test_the_device_function_is_compiled_and_exported(cli, write):
    pytest.importorskip("cuda.bindings.nvrtc")
    options = (f"{LAYER} {SNAKE}", "--arch", "sm_90a", "--device", "cpu", "-o", "out")
    broken = write("mine.py", FUNCTIONS.read_text().replace("wave * wave", "wave * wav"))
    result = cli("export", *options, "--functions", broken)
    assert (result.exit_code, 'CUDA(8): error: identifier "wav" is undefined' in result.stderr) == (2, True)
    assert [row["kernel"] for row in cli("export", *options, *GIVEN, "--format", "json").rows] == ["hopper"]


def test_results_from_before_an_edit_of_the_file_are_not_mixed_with_later_ones(cli):
    file = Path("mine.py")
    given = (f"{LAYER} {MISH}", "--functions", file, "--device", "cpu", "--kernel", "numpy", "--tune", "off")

    def resumed(code):
        file.write_bytes(code)
        assert cli("tune", *given, "-o", "t.jsonl", "--resume").exit_code == 0
        return cli("run", *given, "-o", "old.jsonl", "--resume"), Path("t.jsonl").read_text()

    _, table = resumed(FUNCTIONS.read_bytes())
    same, same_table = resumed(FUNCTIONS.read_bytes().replace(b"\n", b"\r\n"))
    assert (same.exit_code, same_table) == (0, table)
    edited, edited_table = resumed(FUNCTIONS.read_bytes().replace(b"return x *", b"return 2 * x *"))
    assert edited_table != table
    assert cli("run", *given, "-o", "new.jsonl").exit_code == 0
    for result in (edited, cli("merge", "old.jsonl", "new.jsonl", "-o", "both.jsonl")):
        assert (result.exit_code, "the --functions file has changed" in result.stderr) == (2, True)


def test_calls_take_a_file_or_pairs_and_find_a_tables_winner(cli):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 3, 5, 5)), rng.normal(size=(4, 3, 3, 3))
    acc = convprof.conv(x, w)
    for scale in (2, 3):  # the same name with other code is another function

        def scaled(values, scale=scale):
            values *= scale
            return values

        y = convprof.conv(x, w, epilogue="user.f(acc) + acc", functions={"f": ("", scaled)})
        np.testing.assert_allclose(y, (scale + 1) * acc)
    problem = "n=2 c=3 size=5 k=4 filter=3 dtype=fp64 layout=nchw epilogue.expr=user.mish(acc)"
    assert cli("tune", problem, *GIVEN, "--device", "cpu", "--kernel", "numpy", "-o", "t.jsonl").exit_code == 0
    plan = convprof.ConvPlan(x, w, epilogue="user.mish(acc)", functions=FUNCTIONS, table="t.jsonl")
    np.testing.assert_allclose(plan(x), acc * np.tanh(np.log1p(np.exp(acc))))
    assert plan.tuned
    for functions, message in [(None, "functions="), ({"mish": abs}, "a dict such as"), ({}, "no Python function")]:
        with pytest.raises(convprof.InputError, match=message):
            convprof.conv(x, w, epilogue="user.mish(acc)", functions=functions)


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", [MISH, SNAKE], ids=["mish", "snake"])
def test_every_gpu_kernel_calls_the_device_function(run_cases, epilogue):
    layers = [
        f"{LAYER} dtype=fp16,tf32,fp32,fp64 layout=nhwc,nchw",
        "n=2 c=3 size=37x41 k=24 filter=5 stride=2 pad=2",
        "n=3 c=48 groups=12,48 size=15x13 k=48 filter=3 pad=1",
    ]
    problems = [f"{layer} {epilogue}" for layer in layers]
    result = run_cases(*problems, *GIVEN, "--kernel", "own", "--tune", "off", "--check-only")
    ran = [case for case in result.cases if case["status"] != "unsupported"]
    assert [(case["name"], case["kernel"], case["reason"]) for case in ran if case["status"] != "ok"] == []
    assert {case["kernel"] for case in ran} == {"hopper", "mma", "stem", "grouped", "depthwise", "simt", "direct"}


@pytest.mark.gpu
def test_a_device_function_that_differs_from_its_twin_is_caught_and_an_export_runs(cli, run_cases, write):
    problem, kernel = f"{LAYER} {MISH}", ("--kernel", "mma", "--tune", "off")
    slipped = write("mine.py", FUNCTIONS.read_text().replace("log1p(exp(x))", "exp(x)"))
    assert run_cases(problem, "--functions", slipped, *kernel).statuses == {"mma": "wrong"}
    assert cli("tune", problem, *GIVEN, *kernel, "-o", "t.jsonl").exit_code == 0
    assert cli("export", "t.jsonl", *GIVEN, "-o", "out").exit_code == 0
    assert run_cases(problem, *GIVEN, "--kernel", "out").statuses == {"out": "ok"}
