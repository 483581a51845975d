from dataclasses import replace
from io import StringIO

import pytest

from convprof.analysis.best import rankings
from convprof.report.summary import write_summary
from convprof.store.header import Settings
from convprof.store.run_file import read_run
from tests.sample_kernels import POINTWISE, ROOT
from tests.sample_runs import HEADER, case, problem, untimed, write_run

ROOF = {"floor_us": 5.0, "limit": "memory"}
EVERY_KERNEL = [
    replace(each, by_group=True)
    for each in (
        *(case(kernel, time_us, **ROOF) for kernel, time_us in (("stem", 10), ("hopper", 20), ("mma", 30))),
        *(case(peer, time_us, default=True) for peer, time_us in (("cudnn", 40), ("torch", 50))),
        case("cutlass", 60, peer=True),
        untimed("direct", 400),
        case("depthwise", "unsupported"),
        case("grouped", "unsupported"),
    )
]


@pytest.fixture
def shown(cli):
    def lines(cases, *options, **settings):
        result = cli("show", write_run(cases, header=replace(HEADER, settings=Settings(**settings))), *options)
        assert result.exit_code == 0, result.stderr
        return [" ".join(line.split()) for line in result.stdout.splitlines()]

    return lines


def test_the_answer_comes_first_and_every_kernel_is_named(shown):
    assert shown(EVERY_KERNEL) == [
        "body: fprop fp16 nhwc, n=1 c=100 size=100x100 k=1000 filter=1",
        "H100: bursts",
        "stem is fastest: 10.0 µs, 4.00× as fast as cudnn, at 50% of the memory roofline.",
        "kernel µs relative TFLOP/s roof default µs",
        "stem 10.0 1.00× 200 50%",
        "hopper 20.0 2.00× 100 25%",
        "mma 30.0 3.00× 66.7 17%",
        "cudnn 40.0 4.00× 50.0 40.0",
        "torch 50.0 5.00× 40.0 50.0",
        "Slower: cutlass 60.0 µs. Not timed: direct (about 40× slower). Unsupported: depthwise, grouped.",
    ]
    in_full = shown(EVERY_KERNEL, "--verbose")
    assert {"cutlass 60.0 6.00× 33.3", "grouped body unsupported: why it is unsupported"} <= set(in_full)


# These have the failures of two peers, neither of which may be dropped.
WITH_TWO_FAILURES = {("resnet50-fp32", f"res{stage}.3x3/wgrad") for stage in (2, 3, 4)}


@pytest.mark.parametrize("path", sorted(ROOT.glob("reports/h100/resnet50*.jsonl")), ids=lambda path: path.stem)
def test_every_stored_layer_leaves_room_for_two_notices(path):
    run = read_run(path)
    for layer in rankings(run.cases):
        write_summary(replace(run, cases=tuple(each for each in run.cases if each.id == layer.id)), text := StringIO())
        lines = text.getvalue().splitlines()
        assert len(lines) <= 10
        if (path.stem, lines[0].partition(":")[0]) in WITH_TWO_FAILURES:
            assert sum(" imprecise: " in line for line in lines) == 2
        assert all(kernel in text.getvalue() for kernel in layer.kernels)


def test_a_run_of_one_layer_prints_at_most_12_lines(cli):
    arguments = "run", POINTWISE, "--set", "op=wgrad", "--device", "cpu", "--kernel", "numpy"
    brief, in_full = cli(*arguments), cli(*arguments, "--verbose")
    assert "wgrad fp32 nhwc, n=1 c=4 size=3x3 k=2 filter=1" in brief.stdout.splitlines()[0]
    assert len((brief.stdout + brief.stderr).splitlines()) <= 12
    assert "problems ok" in in_full.stdout and "problems ok" not in brief.stdout


def test_rows_make_room_for_failures_and_warnings(shown):
    wrong = [case("mine", "wrong", config={"tile": n}, reason=f"{n} off", detail="repeat: it") for n in (1, 2, 3)]
    hot = [replace(each, warnings=("hot",)) if each.kernel in ("stem", "mma") else each for each in EVERY_KERNEL]
    lines = shown([*hot, case("mine", 90), *wrong])
    assert lines[2].endswith("Failed: mine.")
    assert [line.split()[0] for line in lines[4:6]] == ["stem", "cudnn"]
    assert lines[6].startswith("Slower: hopper 20.0 µs, mma 30.0 µs, torch 50.0 µs, cutlass 60.0 µs, mine 90.0 µs.")
    assert lines[7:] == [
        "stem, mma warning: hot",
        "mine wrong: 1 off",
        "config: tile=1",
        "repeat: it",
        "mine 2 more wrong; convprof show --all lists each case",
    ]


def test_no_failing_kernel_is_dropped_to_keep_the_limit(shown):
    lines = shown([*EVERY_KERNEL, *(case(f"bad{n}", "crashed") for n in range(15))])
    assert lines[-15:] == [f"bad{n} crashed: why it is crashed" for n in range(15)]


def test_a_kernel_that_was_asked_for_by_name_keeps_its_row(shown):
    assert "mine 90.0 9.00× 22.2" in shown([*EVERY_KERNEL, case("mine", 90)])


def test_a_reason_is_given_for_a_named_kernel_and_when_nothing_ran(shown):
    assert shown([case("cudnn"), case("mine", "unsupported")])[-1] == "mine unsupported: why it is unsupported"
    assert shown(EVERY_KERNEL, "--kernel", "grouped")[2:] == [
        "Nothing was timed.",
        "grouped unsupported: why it is unsupported",
    ]


def test_a_winning_peer_is_set_against_the_best_own_kernel(shown):
    lines = shown([case("cudnn", 10), case("torch", 11), untimed("direct", 400)])
    assert lines[2] == "cudnn is fastest: 10.0 µs, ~40× as fast as direct."


def test_a_failed_config_of_a_peer_that_was_too_slow_to_time_is_tolerated(shown):
    lines = shown([case(), untimed("cudnn", 400), case("cudnn", "build_failed", config={"engine": 1})])
    assert "Failed" not in lines[2] and lines[-1].endswith("so the run does not fail)")


def test_check_only_says_who_passed(shown):
    cases = [case("hopper", "ok", config={"a": a}) for a in (1, 2)] + [case("cudnn", "ok"), case("mine", "wrong")]
    assert shown(cases, check_only=True)[1:] == [
        "H100: checked, not timed",
        "Passed: hopper (2 configs), cudnn. Failed: mine.",
        "mine wrong: why it is wrong",
    ]


def test_a_sweep_has_a_row_for_each_value(shown):
    cases = [
        case("mine", 100 - tile + warps, config={"tile": tile, "warps": warps})
        for tile in range(12)
        for warps in (2, 1)
    ]
    cases += [case("mine", "wrong", config={"tile": 12}), case("cudnn", 200, config={"engine": 1})]
    lines = shown(cases, pinned={"tile": ",".join(map(str, range(13))), "warps": "1"})
    assert lines[2].startswith("mine tile=11 is fastest: 90.0 µs")
    assert [line.split()[1:3] for line in lines[4:16]] == [
        [f"tile={tile}", f"{101 - tile:#.3g}".rstrip(".")] for tile in reversed(range(12))
    ]
    assert lines[16].startswith("cudnn 200") and lines[17].startswith("mine tile=12 wrong")


def test_the_heading_has_every_field_but_no_generated_name(shown):
    layer = problem("", op="dgrad", dtype="bf16", layout="nchw", stride=[2, 2])
    assert shown([case(of=layer)])[0] == "dgrad bf16 nchw, n=1 c=100 size=100x100 k=1000 filter=1 stride=2"
