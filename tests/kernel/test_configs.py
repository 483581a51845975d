from pathlib import Path

import numpy as np
import pytest

import convprof
from tests.sample_kernels import POINTWISE, full_form

TEN_CONFIGS = "[{'tile': tile, 'swap': swap} for tile in range(5) for swap in (False, True)]"
EVERY = [(tile, swap) for tile in range(5) for swap in (False, True)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--tune off", EVERY[:1]),
        ("--tune quick", EVERY[:8]),
        ("--tune full", EVERY),
        ("--config tile=4", EVERY[8:]),
        ("--config tile=3 --config swap=true", [(3, True)]),
        ("--config tile=4,1,4", EVERY[2:4] + EVERY[8:]),
        ("--config tile=4,1 --config swap=true,false --tune off", EVERY[2:4] + EVERY[8:]),
        ("--config tile=4,1 --tune off", [(1, False), (4, False)]),
    ],
)
def test_tune_and_config_choose_the_configs(run_cases, write, options, expected):
    result = run_cases(POINTWISE, "--kernel", write("k.py", full_form(TEN_CONFIGS)), "--check-only", *options.split())
    defaults = {(case["config"]["tile"], case["config"]["swap"]): case["default"] for case in result.cases}
    assert defaults == {config: config == EVERY[0] for config in expected}


@pytest.mark.parametrize(
    ("pin", "exit_code", "message"), [("tile=9", 3, "offers 0, 1"), ("tile=1,9", 0, "no kernel offers 9 ")]
)
def test_a_pinned_value_that_matches_nothing_is_named(run_cases, write, pin, exit_code, message):
    result = run_cases(POINTWISE, "--kernel", write("k.py", full_form(TEN_CONFIGS)), "--check-only", "--config", pin)
    assert result.exit_code == exit_code
    assert message in result.stdout + result.stderr


@pytest.mark.parametrize(("pin", "chosen"), [("[1,2]", [[1, 2]]), ("[3,4],[1,2]", [[3, 4], [1, 2]]), ("a,b", ["a,b"])])
def test_a_comma_within_a_value_does_not_sweep(run_cases, write, pin, chosen):
    kernel = write("k.py", full_form([{"tile": each} for each in ([1, 2], [3, 4], "a", "a,b")]))
    result = run_cases(POINTWISE, "--kernel", kernel, "--check-only", "--config", f"tile={pin}")
    assert sorted(case["config"]["tile"] for case in result.cases) == sorted(chosen)


@pytest.mark.parametrize("command", ["run -o out", "tune -o out", "explain", "gate --base k.py", "build"])
def test_an_unknown_key_is_refused_before_anything_is_built(cli, write, command):
    top = "DEVICE = ('cpu', 'cuda')\ndef build(problem, config, target): open('built', 'w')"
    write("k.py", full_form(TEN_CONFIGS, top=top))
    device = [] if command == "build" else ["--device", "cpu"]
    result = cli(*command.split(), POINTWISE, "--kernel", "new=k.py", *device, "--config", "tyle=1")
    assert (result.exit_code, Path("built").exists(), Path("out").exists()) == (2, False, False)
    assert "--config tyle pinned nothing: no kernel here has that key; did you mean tile?" in result.stderr


def test_a_key_that_only_a_later_problem_has_is_taken(run_cases, write):
    kernel = write("k.py", full_form("[{'tile': 1}, {'tile': 2}] if problem.n == 3 else [{}]"))
    result = run_cases(f"{POINTWISE} n=1,2,3", "--kernel", kernel, "--check-only", "--config", "tile=2")
    assert ([case["config"] for case in result.cases], result.exit_code) == ([{}, {}, {"tile": 2}], 0)


@pytest.mark.parametrize(("peer", "errors", "exit_code"), [(True, [1, 0], 0), (True, [1], 1), (False, [1, 0], 1)])
def test_only_a_peer_with_a_good_config_may_have_bad_ones(run_cases, write, peer, errors, exit_code):
    source = full_form([{"error": error} for error in errors], "y[...] += config['error']", f"PEER = {peer}")
    result = run_cases(POINTWISE, "--kernel", write("k.py", source), "--check-only")
    statuses = {case["config"]["error"]: case["status"] for case in result.cases}
    assert statuses == {error: "wrong" if error else "ok" for error in errors}
    assert result.exit_code == exit_code


MORE = """
def more_configs(problem, target):
    open("listed", "w").close()
    yield from ({"tile": tile, "more": True} for tile in range(6))
    yield {"tile": 1}
"""


@pytest.mark.parametrize(
    ("options", "ok", "pruned"),
    [
        ("--tune quick", 2, 0),
        ("--tune full --check-only", 8, 0),
        ("--tune full", 5, 3),
        ("--tune full --config more=true --config tile=4", 1, 0),
    ],
)
def test_further_configs_are_listed_only_for_a_full_search(run_cases, write, options, ok, pruned):
    kernel = write("k.py", full_form([{"tile": 0}, {"tile": 1}]) + MORE)
    result = run_cases(POINTWISE, "--kernel", kernel, *options.split())
    assert sorted(case["status"] for case in result.cases) == ["ok"] * ok + ["pruned"] * pruned
    assert all("more" in case["config"] for case in result.cases if case["status"] == "pruned")
    assert Path("listed").exists() == ("full" in options)


def test_a_python_call_lists_further_configs_only_if_it_needs_one(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel, x, w = write("k.py", full_form([{"tile": 0}]) + MORE), np.ones((1, 4, 5, 5)), np.ones((4, 4, 1, 1))
    assert (convprof.ConvPlan(x, w, kernels=kernel).config, Path("listed").exists()) == ({"tile": 0}, False)
    assert convprof.ConvPlan(x, w, kernels=kernel, config={"tile": 4}).config == {"tile": 4, "more": True}
