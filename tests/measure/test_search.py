"""The search and the rotation, on a CPU whose clock only the kernel moves."""

from dataclasses import replace

import pytest

from convprof.backends.cpu import CpuDevice
from convprof.check.operands import copies_for_cold_cache
from convprof.kernel.catalog import select
from convprof.kernel.loading import load
from convprof.measure.messages import Job
from convprof.measure.search import Search
from convprof.problems.sources import load_problems
from convprof.store.case import Case
from convprof.store.header import Settings
from tests.sample_kernels import POINTWISE, full_form

(PROBLEM,) = load_problems([POINTWISE])
SPEND = "print(config['us'], operands.a.pointer, operands.b.pointer, operands.out.pointer)"


class ScriptedCpu(CpuDevice):
    """A call takes as many microseconds as it prints."""

    def __init__(self, capsys, l2_bytes):
        super().__init__()
        self.machine = replace(self.machine, l2_bytes=l2_bytes)
        self._capsys = capsys
        self.samples = []  # the calls of each, as (time, *pointers)

    def time_us(self, replays, lead):
        for replay in replays:
            self._capsys.readouterr()
            replay()
            self.samples.append([tuple(map(int, line.split())) for line in self._capsys.readouterr().out.splitlines()])
        return [sum(call[0] for call in sample) for sample in self.samples[-len(replays) :]]


@pytest.fixture
def search(write, capsys):
    def run(times_us, then="pass", top="", l2_bytes=None, **settings):
        source = full_form([{"us": each} for each in times_us], f"{SPEND}; {then}", top)
        (ref,) = select([str(write("k.py", source))])
        device, sent, probes = ScriptedCpu(capsys, l2_bytes), [], set()

        def send(message):
            sent.append(message)
            if getattr(message, "doing", "").endswith("on new inputs"):  # the next call is no sample of the case
                probes.add(len(device.samples))

        Search(device, {"k": load(ref)}, Job(PROBLEM, ("k",), Settings(**settings)), send).run()
        samples = [sample for index, sample in enumerate(device.samples) if index not in probes]
        return {case.config["us"]: case for case in sent if isinstance(case, Case)}, samples

    return run


def test_a_quick_search_times_the_default_and_the_fastest_three(search):
    cases, _ = search([900, 500, 100, 400, 200, 300])
    assert {us: case.time_us for us, case in cases.items() if case.status == "ok"} == {
        us: us for us in (900, 100, 200, 300)
    }
    assert {us: case.search_us for us, case in cases.items() if case.status == "pruned"} == {400: 400, 500: 500}


def test_a_full_search_prunes_nothing(search):
    cases, _ = search([900, 500, 100, 400, 200, 300], tune="full")
    assert [case.status for case in cases.values()] == ["ok"] * 6


@pytest.mark.parametrize("peer", [False, True])
def test_a_fast_wrong_config_displaces_no_right_one(search, peer):
    cases, _ = search([500, 100, 600, 700], "y[...] += config['us'] == 100", f"PEER = {peer}")
    assert {us: case.status for us, case in cases.items()} == {100: "wrong", 500: "ok", 600: "ok", 700: "ok"}


@pytest.mark.parametrize(("peer", "status"), [(False, "wrong"), (True, "pruned")])
def test_only_a_peers_slow_configs_go_unchecked(search, peer, status):
    cases, _ = search([100, 5000], "y[...] += config['us'] == 5000", f"PEER = {peer}")
    assert cases[5000].status == status


def test_samples_are_interleaved_unless_sustained(search):
    for sustained, seen in ((False, {5000, 6000}), (True, {6000})):
        cases, samples = search([5000, 6000], sustained=sustained)
        assert {sample[0][0] for sample in samples[-2:]} == seen
        assert {us: case.time_us for us, case in cases.items()} == {5000: 5000, 6000: 6000}


@pytest.mark.parametrize(("cache", "copies"), [("cold", 7), ("warm", 1)])
def test_a_cold_sample_rotates_every_operand_through_twice_the_l2(search, cache, copies):
    cases, samples = search([100], l2_bytes=3 * PROBLEM.bytes, cache=cache)
    _, *pointers = zip(*samples[-1], strict=True)
    assert [len(set(each)) for each in pointers] == [copies] * 3
    assert (cases[100].status, cases[100].cache, cases[100].time_us) == ("ok", cache, 100)


def test_every_copy_of_the_output_is_checked(search):
    then = "y[...] += seen.setdefault(operands.out.pointer, len(seen)) == 6"
    cases, _ = search([100], then, "seen = {}", l2_bytes=3 * PROBLEM.bytes)
    assert cases[100].status == "wrong"


@pytest.mark.parametrize(("then", "status"), [("pass", "ok"), ("y[...] += len(seen) == 2", "wrong")])
def test_a_call_that_is_very_slow_for_its_size_rotates_through_two_copies(search, then, status):
    then = f"seen.add(operands.out.pointer); {then}"
    cases, samples = search([50_000], then, "seen = set()", l2_bytes=3 * PROBLEM.bytes)
    assert (cases[50_000].status, cases[50_000].cache) == (status, "warm" if status == "ok" else None)
    assert max(map(len, samples)) <= 2


def test_a_problem_too_small_to_flush_the_l2_is_recorded_as_warm(search):
    cases, _ = search([100], l2_bytes=1 << 30)
    assert (cases[100].cache, cases[100].calls_per_sample) == ("warm", 512)


@pytest.mark.parametrize(("l2_in_problems", "copies"), [(0, 1), (1 / 32, 1), (1 / 4, 2), (1, 3), (10, 21), (1e6, 512)])
def test_copies_for_a_cold_cache(l2_in_problems, copies):
    assert copies_for_cold_cache(PROBLEM, int(l2_in_problems * PROBLEM.bytes)) == copies


def test_each_value_of_a_sweep_is_timed(search):
    cases, _ = search([900, 500, 100, 400, 200, 300], pinned={"us": "100,200,300,400,500"})
    assert {us: case.time_us for us, case in cases.items()} == {us: us for us in (100, 200, 300, 400, 500)}


@pytest.fixture
def race(write, capsys, tmp_path, monkeypatch):
    """Several kernels, which a group brought in unless they are `named`. Gives their cases, and the times that ran."""
    monkeypatch.setenv("CONVPROF_CACHE", str(tmp_path / "cache"))

    def run(times_us, named=(), peers=(), then="pass", takes_shortcuts=True, version="1", steps="", **settings):
        kernels = {}
        for name, times in times_us.items():
            top = f"PEER = {name in peers}\ndef versions(): return {{'library': os.environ['LIBRARY']}}"
            source = full_form([{"us": each} for each in times], f"{SPEND}; {then}", f"{top}\nseen = []{steps}")
            monkeypatch.setenv("LIBRARY", version)
            (ref,) = select([str(write(f"{name}.py", source))])
            kernels[name] = load(ref if name in named else replace(ref, groups=("all",)))
        device, sent = ScriptedCpu(capsys, None), []
        job = Job(PROBLEM, tuple(kernels), Settings(**settings), takes_shortcuts=takes_shortcuts)
        Search(device, kernels, job, sent.append).run()
        cases = {(case.kernel, case.config.get("us")): case for case in sent if isinstance(case, Case)}
        return cases, [sample[0][0] for sample in device.samples]

    return run


def test_a_hopeless_kernel_is_dropped_after_a_few_calls(race):
    cases, ran = race({"fast": [1000], "slow": [400_000, 500_000]})
    assert {key: case.status for key, case in cases.items()} == {("fast", 1000): "ok", ("slow", None): "pruned"}
    assert cases["slow", None].reason.startswith("not timed: about 400x the time of fast")
    assert (cases["slow", None].search_us, ran.count(400_000), ran.count(500_000)) == (400_000, 2, 0)


@pytest.mark.parametrize(
    ("times_us", "options"),
    [
        ({"fast": [1000], "slow": [400_000]}, {"named": ["slow"]}),
        ({"fast": [1000], "slow": [400_000]}, {"tune": "full"}),
        ({"fast": [1000], "slow": [400_000]}, {"takes_shortcuts": False}),
        ({"fast": [1000], "slow": [400_000]}, {"pinned": {"us": "1000,400000"}}),
        ({"fast": [1000], "slow": [400_000]}, {"peers": ["slow"]}),  # the best peer is what a speed-up is taken over
        ({"fast": [1000], "slow": [400_000]}, {"peers": ["fast"]}),
        ({"fast": [1000], "slow": [400_000, 2000]}, {"peers": ["fast", "slow"]}),
        ({"fast": [50_000], "slow": [400_000]}, {}),
        ({"fast": [100], "slow": [10_000]}, {}),
    ],
)
def test_a_slow_kernel_is_timed_where_its_time_matters_or_costs_little(race, times_us, options):
    cases, _ = race(times_us, **options)
    assert cases["slow", times_us["slow"][0]].time_us == times_us["slow"][0]


def test_a_kernel_is_timed_after_all_if_its_leader_fails_later(race):
    then = "seen.append(1); y[...] += config['us'] == 1000 and len(seen) > 70"
    cases, _ = race({"fast": [1000], "slow": [400_000]}, then=then)
    assert cases["fast", 1000].reason.startswith("right at first, but after timing")
    assert cases["slow", 400_000].time_us == 400_000


PLANS = {"peer": [9000, 1000, 1020, 1040, 1060, 5000, 6000]}


@pytest.mark.parametrize(("named", "timed"), [([], {900, 500, 510}), (["k"], {900, 500, 510, 550})])
def test_only_a_named_kernel_times_configs_that_are_clearly_slower(race, named, timed):
    times_us = {"k": [900, 500, 510, 550, 600]}
    (cases, _), (_, ran_again) = race(times_us, named), race(times_us, named)
    assert {us for (_, us), case in cases.items() if case.time_us} == timed
    assert set(ran_again) == (set(times_us["k"]) if named else timed)


def test_a_peers_clear_losers_are_not_run_again_and_the_rest_is(race):
    (first, _), (second, ran) = race(PLANS, peers=["peer"]), race(PLANS, peers=["peer"])
    assert set(ran) == {9000, 1000, 1020, 1040, 1060}
    for key, case in first.items():
        assert (second[key].status, second[key].time_us, second[key].search_us) == (
            case.status,
            case.time_us,
            case.search_us,
        )
    assert second["peer", 5000].reason == "5.00x the time of a faster config in an earlier search"


@pytest.mark.parametrize("change", [{"version": "2"}, {"tune": "full"}, {"cache": "warm"}, {"takes_shortcuts": False}])
def test_a_peers_search_is_not_recalled_under_other_conditions(race, change):
    race(PLANS, peers=["peer"])
    assert set(race(PLANS, peers=["peer"], **change)[1]) == set(PLANS["peer"])


def test_a_remembered_winner_is_checked_and_the_losers_return_if_it_fails(race, monkeypatch):
    then = "y[...] += config['us'] < int(os.environ.get('WRONG_BELOW', 0))"
    race(PLANS, peers=["peer"], then=then)
    monkeypatch.setenv("WRONG_BELOW", "2000")
    cases, _ = race(PLANS, peers=["peer"], then=then)
    assert (cases["peer", 1000].status, cases["peer", 5000].time_us) == ("wrong", 5000)


def test_a_remembered_peer_is_not_asked_for_its_configs_and_builds_no_loser(race, tmp_path):
    log = tmp_path / "steps"
    steps = f"""
def noted(text, result):
    with open({str(log)!r}, "a") as log:
        log.write(f"{{text}} ")
    return result

configs = lambda *given, configs=configs: noted("configs", configs(*given))
build = lambda problem, config, target: noted(config["us"], Built(config))
"""
    race(PLANS, peers=["peer"], steps=steps)
    assert set(log.read_text().split()) == {"configs", *map(str, PLANS["peer"])}
    log.unlink()
    race(PLANS, peers=["peer"], steps=steps)
    assert set(log.read_text().split()) == {"9000", "1000", "1020", "1040", "1060"}


def test_a_damaged_memory_is_ignored(race, tmp_path):
    race(PLANS, peers=["peer"])
    (memory,) = (tmp_path / "cache" / "searches").iterdir()
    memory.write_bytes(memory.read_bytes()[:-5])
    assert set(race(PLANS, peers=["peer"])[1]) == set(PLANS["peer"])
