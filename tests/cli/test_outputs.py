"""No output replaces an input."""

import pytest

KERNEL = 'DEVICE = "cpu"\ndef run(problem, x, w, y):\n    y[...] = x * w\n'
PROBLEMS = "problems: [{c: 1, k: 1, size: 2, filter: 1}]\n"


@pytest.mark.parametrize("command", ["run", "gate --base mine.py"])
@pytest.mark.parametrize("target", ["mine.py", "p.yaml"])
@pytest.mark.parametrize("option", ["--junit", "--force -o"])
def test_an_input_is_not_overwritten(cli, write, command, target, option):
    kernel, problems = write("mine.py", KERNEL), write("p.yaml", PROBLEMS)
    result = cli(*command.split(), "p.yaml", "--device=cpu", "--kernel=mine.py", *option.split(), target)
    assert (result.exit_code, kernel.read_text(), problems.read_text()) == (2, KERNEL, PROBLEMS)
    assert f"would overwrite {target}" in result.stderr


def test_junit_replaces_its_own_file_and_a_run_is_no_source(cli, write):
    write("mine.py", KERNEL), write("p.yaml", PROBLEMS)
    command = ["run", "p.yaml", "--device=cpu", "--kernel=mine.py", "--junit=out.xml", "--force", "-o", "run.jsonl"]
    assert [cli(*command).exit_code for _ in range(2)] == [0, 0]
    assert "is a run" in cli("problems", "run.jsonl").stderr


def test_a_gate_is_not_resumed_as_a_run(cli, write):
    write("mine.py", KERNEL), write("p.yaml", PROBLEMS)
    common = ["p.yaml", "--device=cpu", "--kernel=mine.py", "-o", "gate.jsonl"]
    cli("gate", *common, "--base=mine.py", "--threshold=1000", "--repeat=4")
    result = cli("run", *common, "--resume")
    assert result.exit_code == 2
    assert "it holds a gate" in result.stderr
