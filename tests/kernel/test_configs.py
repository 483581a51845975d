import pytest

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
    ],
)
def test_tune_and_config_choose_the_configs(run_cases, write, options, expected):
    result = run_cases(POINTWISE, "--kernel", write("k.py", full_form(TEN_CONFIGS)), "--check-only", *options.split())
    defaults = {(case["config"]["tile"], case["config"]["swap"]): case["default"] for case in result.cases}
    assert defaults == {config: config == EVERY[0] for config in expected}


@pytest.mark.parametrize(
    ("pin", "exit_code", "message"), [("tile=9", 3, "offers 0, 1"), ("tyle=1", 2, "pinned nothing")]
)
def test_a_pin_that_matches_nothing_does_not_pass(run_cases, write, pin, exit_code, message):
    result = run_cases(POINTWISE, "--kernel", write("k.py", full_form(TEN_CONFIGS)), "--check-only", "--config", pin)
    assert result.exit_code == exit_code
    assert message in result.stdout + result.stderr


@pytest.mark.parametrize(("peer", "errors", "exit_code"), [(True, [1, 0], 0), (True, [1], 1), (False, [1, 0], 1)])
def test_only_a_peer_with_a_good_config_may_have_bad_ones(run_cases, write, peer, errors, exit_code):
    source = full_form([{"error": error} for error in errors], "y[...] += config['error']", f"PEER = {peer}")
    result = run_cases(POINTWISE, "--kernel", write("k.py", source), "--check-only")
    statuses = {case["config"]["error"]: case["status"] for case in result.cases}
    assert statuses == {error: "wrong" if error else "ok" for error in errors}
    assert result.exit_code == exit_code
