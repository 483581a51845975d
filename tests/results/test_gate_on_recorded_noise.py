"""The gate's rule on samples that benchmarks/gate_trials.py recorded on an H100."""

import json
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.gate_trials import RULES

TRIALS = json.loads((Path(__file__).parents[1] / "data" / "gate-trials-h100.json").read_text())
OURS, U_TEST, TEN_PERCENT = RULES.values()


def shares(rule, slowdown):
    trials = [trial for trial in TRIALS if trial["slowdown"] == slowdown]
    verdicts = Counter(verdict for trial in trials for gate in rule(trial) for verdict in gate)
    return Counter({verdict: count / verdicts.total() for verdict, count in verdicts.items()})


def test_unchanged_code_never_regresses_and_is_decided():
    assert sum(trial["slowdown"] == 0 for trial in TRIALS) >= 8
    assert shares(OURS, 0)["regressed"] == 0
    assert shares(OURS, 0)["inconclusive"] < 0.05


@pytest.mark.parametrize(("slowdown", "least"), [(0.05, 0.95), (0.03, 0.75)])
def test_real_slowdowns_are_caught(slowdown, least):
    assert shares(OURS, slowdown)["regressed"] >= least


def test_the_same_samples_defeat_the_usual_rules():
    assert shares(U_TEST, 0)["regressed"] > 0.2
    assert shares(TEN_PERCENT, 0.05)["regressed"] < 0.05
