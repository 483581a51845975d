"""Which kernel a call uses, with and without a tuning table."""

import json
import logging
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from convprof import ConvPlan, InputError, TableWarning
from convprof.api import dispatch
from convprof.backends.target import typical_target
from convprof.kernel.catalog import built_in_names, select
from convprof.kernel.loading import load
from tests.sample_kernels import POINTWISE, full_form, short_form

pytestmark = pytest.mark.filterwarnings("error")
SOURCE = f"{POINTWISE} layout=nchw"
TILED = full_form(
    configs='[{"tile": 1}, {"tile": 2}, {"tile": 3}]',
    top="""
    DETERMINISTIC = True

    def build(problem, config, target):
        return Built(config, workspace_bytes=100 * (config["tile"] == 1))
    """,
)


def chosen(n=1, size=(3, 3), **arguments):
    plan = ConvPlan(np.ones((n, 4, *size), "float32"), np.ones((2, 4, 1, 1), "float32"), **arguments)
    return plan.kernel, plan.config, plan.tuned


def rewrite(path, *changes):
    """The table's one winner, once with each of the changes."""
    header, winner = map(json.loads, Path(path).read_text().splitlines())
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in [header, *(winner | c for c in changes)]))


def test_the_winner_is_used_and_an_unseen_problem_gets_a_first_choice(tuned, write, caplog):
    kernel = write("mine.py", TILED)
    table = tuned(SOURCE, "--kernel", kernel, "--config", "tile=3")
    with caplog.at_level(logging.INFO, "convprof"):
        assert chosen(table=table, kernels=kernel) == ("mine", {"tile": 3}, True)
    assert "mine tile=3, the winner" in caplog.text
    assert chosen(3, table=table, kernels=kernel) == ("mine", {"tile": 1}, False)
    assert chosen(3, table=table) == ("numpy", {}, False)
    tuned(SOURCE, "--kernel", kernel, "--config", "tile=2", "--force")
    assert chosen(table=table, kernels=kernel) == ("mine", {"tile": 2}, True)


def test_the_nearest_winner_serves_up_to_twice_or_half_its_batch_and_size(tuned, write, caplog):
    kernel = write("mine.py", TILED)
    tuned(f"{SOURCE} n=8", "--kernel", kernel, "--config", "tile=2")
    table = tuned(f"{SOURCE} n=20", "--kernel", kernel, "--config", "tile=3", "--resume")
    with caplog.at_level(logging.INFO, "convprof"):
        tiles = {n: chosen(n, table=table, kernels=kernel)[1]["tile"] for n in (3, 4, 12, 13, 40, 41)}
    assert tiles == {3: 1, 4: 2, 12: 2, 13: 3, 40: 3, 41: 1}
    assert "mine tile=2, a nearby winner" in caplog.text
    assert chosen(8, (2, 6), table=table, kernels=kernel) == ("mine", {"tile": 2}, False)
    assert chosen(8, (3, 7), table=table, kernels=kernel) == ("mine", {"tile": 1}, False)


def test_a_nearby_winner_yields_to_what_the_caller_asks_for_and_never_warns(tuned, write):
    kernel = write("mine.py", TILED)
    table = tuned(SOURCE, "--kernel", kernel, "--config", "tile=3")
    assert chosen(2, table=table, kernels=kernel, config={"tile": 2}) == ("mine", {"tile": 2}, False)
    assert chosen(2, table=table) == ("numpy", {}, False)
    rewrite(table, {"source_hash": "0"})
    assert chosen(2, table=table, kernels=kernel) == ("mine", {"tile": 1}, False)
    table = tuned(SOURCE, "--kernel", "numpy", "--force")
    assert chosen(2, table=table, kernels=kernel) == ("mine", {"tile": 1}, False)


def test_a_first_choice_keeps_to_the_tables_limits(tuned, write):
    kernels = [write("loose.py", short_form()), write("mine.py", TILED)]
    table = tuned(SOURCE, "--kernel", "numpy", "--deterministic", "--max-workspace", "0")
    assert chosen(2, table=table, kernels=kernels) == ("mine", {"tile": 2}, False)


@pytest.mark.parametrize(
    "declining",
    [
        short_form(top="def supports(problem): return 'no'"),
        full_form(top="def build(*_): raise Unsupported"),
        full_form(top="def bind(*_): raise Unsupported"),
    ],
    ids=["configs", "build", "bind"],
)
def test_a_kernel_that_declines_is_passed_over(write, declining):
    assert chosen(kernels=write("mine.py", declining)) == ("numpy", {}, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": "H100"}, "tuned on H100, and this is"),
        ({"libraries": {"numpy": "1.0"}}, "numpy was 1.0, and is now 2"),
        ({"libraries": {}}, "numpy was absent"),
        ({"source_hash": "0"}, "source of kernel numpy has changed"),
        ({"config": {"tile": 9}}, "does not offer its config"),
        ({"kernel": "mine"}, "give its path in kernels="),
    ],
)
def test_a_stale_or_foreign_winner_is_named_and_not_used(tuned, change, message):
    rewrite(table := tuned(SOURCE, "--kernel", "numpy"), change)
    with pytest.warns(TableWarning, match=message) as caught:
        assert chosen(table=table) == ("numpy", {}, False)
    assert [warning.filename for warning in caught] == [__file__]


def test_the_current_winner_is_found_among_others(tuned):
    later = {"created": "2999-01-01T00:00:00Z"}
    rewrite(table := tuned(SOURCE, "--kernel", "numpy"), later | {"device": "H100"}, {}, later | {"libraries": {}})
    assert chosen(table=table) == ("numpy", {}, True)


def test_a_gpu_kernel_is_refused():
    with pytest.raises(InputError, match="direct runs on cuda, and the tensors are on cpu"):
        chosen(kernels="direct")


def test_a_table_cannot_name_code_to_run(tuned, write):
    kernel = write("mine.py", short_form(top="open('loaded', 'w')"))
    rewrite(table := tuned(SOURCE, "--kernel", "numpy"), {"kernel": str(kernel)})
    with pytest.warns(TableWarning):
        chosen(table=table)
    assert not Path("loaded").exists()


def test_a_table_that_cannot_be_read_is_an_error(write):
    for table, message in [("/no/table.jsonl", "no such file"), (write("x.jsonl", "{}"), "not a convprof tuning")]:
        with pytest.raises(InputError, match=message):
            chosen(table=table)


def test_a_broken_kernel_is_refused_even_where_a_winner_would_do(tuned, write):
    table = tuned(SOURCE, "--kernel", "numpy")
    with pytest.raises(InputError, match="cannot load kernel broken"):
        chosen(table=table, kernels=write("broken.py", "raise ValueError"))


def test_a_gpu_call_loads_each_kernel_once_and_no_peer_library(write, monkeypatch):
    loads = []
    monkeypatch.setattr(dispatch, "load", lambda ref, kind: loads.append((ref.name, kind)) or load(ref, kind))
    monkeypatch.setattr(dispatch, "_load_once", cache(dispatch._load_once.__wrapped__))
    chooser = dispatch.chooser_for(None, write("mine.py", short_form(top="DEVICE = 'cuda'")))
    gpu = SimpleNamespace(name="cuda:0", target=typical_target("sm_90a"))
    first, *others = chooser._in_order(gpu)
    assert sorted(loads) == sorted([("mine", "cuda"), *((name, "cpu") for name in built_in_names())])
    assert first.traits.name == "mine" and "direct" in [kernel.traits.name for kernel in others]
    for kernel in others:
        assert kernel.traits == load(select([kernel.traits.name])[0], "cuda").traits
