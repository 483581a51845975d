from dataclasses import replace
from io import StringIO

import pytest

from convprof.analysis.advice import Explanation, Option
from convprof.analysis.causes import causes
from convprof.report.advice import explanation_rows, write_explanation
from convprof.store.case import LaunchInfo
from convprof.store.run_file import read_run
from tests.sample_kernels import ROOT
from tests.sample_runs import case, problem

NHWC, NCHW = (read_run(ROOT / f"reports/h100/{name}.jsonl") for name in ("resnet50", "resnet50-nchw"))
H100 = NHWC.header.machine
DENSE = problem(n=128, c=512, k=512, size=[7, 7], filter=[3, 3], pad=[[1, 1], [1, 1]])  # its floor is 27.6 µs


def stored(run):
    return {(each.problem.name, each.kernel): each for each in run.cases if each.launches}


def found(each, machine=H100):
    return {cause.kind: cause.text for cause in causes(each, machine)}


def launch(blocks, name="mine", threads=384, registers=168, shared_bytes=0):
    return LaunchInfo(name, (blocks, 1, 1), (threads, 1, 1), registers, shared_bytes, 0)


def test_a_layout_copy_is_named_where_the_layout_costs_time_and_its_cost_is_a_lower_bound():
    channels_last, named = stored(NHWC), 0
    for key, each in stored(NCHW).items():
        if key[0] != "conv1":  # which is copied in both layouts
            costs_us = [cause.cost_us for cause in causes(each, H100) if cause.kind == "layout copy"]
            assert sum(costs_us) <= max(0, each.time_us - channels_last[key].time_us)
            assert bool(costs_us) == any("pack_rows" in one.name or "ToN" in one.name for one in each.launches)
            named += len(costs_us)
    assert named == 18


def test_layers_that_run_well_get_no_cause():
    slow = {key: [*kinds] for key, each in stored(NHWC).items() if (kinds := found(each))}
    assert {key: kinds for key, kinds in slow.items() if key[1] != "direct"} == {
        ("conv1", kernel): ["padding waste"] for kernel in ("cudnn", "hopper", "mma")
    } | {("res4.down", "mma"): ["last wave"]}  # 392 blocks in waves of 264
    assert [kinds for key, kinds in slow.items() if key[1] == "direct"] == [["no tensor cores"]]


def test_a_persistent_kernel_is_judged_by_its_tiles_unless_it_shares_the_last_ones():
    stream_k = stored(NHWC)["res5.3x3", "cudnn"]
    plain = [replace(each, name=each.name.replace("segment_k_on", "segment_k_off")) for each in stream_k.launches]
    assert found(stream_k) == {}
    assert found(replace(stream_k, launches=tuple(plain))) == {
        "last wave": "196 tiles run in 2 waves of 132, and the last is only 48% full"
    }
    assert found(stored(NCHW)["res5.reduce", "cudnn"])["idle SMs"] == "a grid of 98 leaves 34 of the 132 SMs idle"


@pytest.mark.parametrize(
    ("launches", "text"),
    [
        ([launch(140)], "140 blocks run in 2 waves of 132, and the last is only 6% full"),
        ([launch(400, threads=128)], "400 blocks run in 2 waves of 396, and the last is only 1% full"),
        ([launch(270, "a", 128, 32, 100_000)], "270 blocks run in 2 waves of 264, and the last is only 2% full"),
        ([launch(140), launch(9000, "sum", 256, 24)], "140 blocks run in 2 waves of 132, and the last is only 6% full"),
        ([launch(140, "conv_transpose")], "140 blocks run in 2 waves of 132, and the last is only 6% full"),
        ([launch(392, threads=128)], None),
        ([launch(132 * 20 + 1)], None),
        ([launch(140)] * 3, None),
    ],
)
def test_waves_follow_from_the_grid_and_the_occupancy(launches, text):
    assert found(case("mine", 100, DENSE, launches=tuple(launches))) == ({"last wave": text} if text else {})


def test_a_copy_of_dy_alone_is_costed_by_dy():
    gradient = replace(DENSE, op="wgrad", layout="nchw", c=2049)
    launches = (launch(900, "pack_planes", 256, 32), launch(132, "planes_wgrad"))
    text = found(case("hopper", 100, gradient, launches=launches))["layout copy"]
    assert text == "each call repacks its input, for about 5 µs or more (pack_planes)"


def test_a_launch_near_its_roofline_has_no_cause():
    assert found(case("mine", 30, DENSE, launches=(launch(140),))) == {}


@pytest.mark.parametrize("config", [{"tile_m": 128, "tile_n": 128}, {"tile": "128x128x64"}])
def test_tile_padding_matters_only_if_it_outlasts_the_memory_traffic(config):
    narrow = replace(DENSE, k=16, size=(56, 56))
    tiled = case("mine", 600, narrow, config=config, launches=(launch(3136),))
    assert found(tiled) == {"padding waste": "401,408 pixels × 16 channels fill only 12% of their 128×128 tiles"}
    assert found(replace(tiled, problem=replace(narrow, filter=(1, 1), pad=((0, 0),) * 2))) == {}


@pytest.mark.parametrize(
    ("fields", "name", "time_us", "applies"),
    [
        ({"dtype": "fp32"}, "mine", 900, True),
        ({"dtype": "fp32"}, "mine", 300, False),  # faster than CUDA cores can be
        ({"dtype": "fp32", "groups": 512}, "mine", 20, False),  # limited by memory
        ({"dtype": "fp64"}, "mine", 900, False),
        ({}, "implicit_convolve_sgemm<__half>", 900, True),
        ({}, "mine", 900, False),
    ],
)
def test_no_tensor_cores_is_said_only_if_it_is_known_and_they_would_help(fields, name, time_us, applies):
    each = case("mine", time_us, replace(DENSE, **fields), launches=(launch(1320, name),))
    assert ("no tensor cores" in found(each)) == applies


def test_an_unknown_gpu_gets_no_guesses():
    unknown = replace(H100, arch="sm_999", peak_tflops={}, measured_tflops={})
    assert found(case("mine", 900, replace(DENSE, dtype="fp32"), launches=(launch(140),)), unknown) == {}


@pytest.mark.parametrize(
    ("run", "line"),
    [
        (
            NCHW,
            "Slowed by a layout copy: each call transposes its input and its output, for about 187 µs or more "
            "(nchwToNhwcKernel, nhwcToNchwKernel).",
        ),
        (NHWC, "Its launches show no costly layout copy, unfilled wave or padding."),
    ],
)
def test_explain_prints_the_causes_of_the_problem_as_given(run, line):
    given = stored(run)["res3.skip", "cudnn"]
    explanation = Explanation((given,), Option((), False, given))
    write_explanation(explanation, 5, H100, False, text := StringIO())
    assert text.getvalue().splitlines()[2] == line
    (row,) = explanation_rows(explanation, H100)
    assert [cause["kind"] for cause in row["causes"]] == ["layout copy"] * (run is NCHW)
