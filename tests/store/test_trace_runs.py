import gzip
import random
from dataclasses import replace
from pathlib import Path

import pytest

import convprof
from convprof.problems.sources import load_problems
from tests.sample_runs import case, write_run
from tests.sample_traces import (
    AUTOGRAD,
    BIAS,
    DGRAD,
    FPROP,
    GEMM,
    H100,
    MAIN,
    TRANSPOSE,
    WGRAD,
    Tracer,
    W,
    X,
    record,
    training_step,
)

MEMSET = "Memset (Device)"
DEPTHWISE = "void at::native::(anonymous namespace)::conv_depthwise2d_{}_kernel<c10::Half, unsigned int>"


@pytest.fixture
def shown(cli):
    def show(tracer):
        Path("trace.json").write_text(tracer.text())
        result = cli("show", "trace.json", "--format", "json")
        assert result.exit_code == 0, result.stderr
        return result.rows

    return show


def step():
    tracer = Tracer()
    tracer.forward((TRANSPOSE, 2), (FPROP, 10))
    tracer.operators(["aten::relu"], [("relu", 24)])
    tracer.forward((TRANSPOSE, 2), (FPROP, 12))
    tracer.backward((DGRAD, 20), (WGRAD, 30))
    return tracer


def test_each_problem_has_its_calls_mean_time_its_launches_and_its_floor(cli, shown):
    rows = shown(step())
    assert [(row["op"], row["count"], row["time_us"]) for row in rows] == [
        ("fprop", 2, 13),
        ("dgrad", 1, 20),
        ("wgrad", 1, 30),
    ]
    assert {(row["device"], row["kernel"], row["imported"]) for row in rows} == {(H100["name"], "torch", True)}
    assert rows[0]["floor_us"] == pytest.approx(rows[0]["bytes"] / 3352.3e3, rel=1e-4)
    table = cli("show", "trace.json")
    assert "imported from a PyTorch trace" in table.stdout
    assert "took 76 µs, or 76% of" in table.stderr
    launches = cli("show", "trace.json", "--launches", "--format", "csv").stdout
    assert all(text in launches for text in ("nchwToNhwcKernel", FPROP, "168"))


@pytest.mark.parametrize(
    ("work", "mask", "times_us", "warning"),
    [
        # cuDNN, whose kernels' names need not tell: wgrad starts by allocating its result.
        ([W, ("copy", 1), (GEMM, 20), (TRANSPOSE, 2), W, (MEMSET, 4), (GEMM, 32)], (True, True, False), [23, 36], ""),
        ([(TRANSPOSE, 1), (DGRAD, 20), (MEMSET, 4), (WGRAD, 32), ("sum", 2)], (True, True, False), [21, 38], ""),
        ([W, ("copy", 1), W, (DGRAD, 20), (WGRAD, 32)], (True, True, False), [21, 32], ""),
        # PyTorch's depthwise kernels take wgrad first.
        (
            [(DEPTHWISE.format("grad_weight"), 32), (DEPTHWISE.format("backward"), 20), (BIAS, 4)],
            (True, True, True),
            [20, 36],
            "bias",
        ),
        ([(GEMM, 20), (GEMM, 32)], (True, True, False), [26, 26], "half"),
        ([(TRANSPOSE, 1), (GEMM, 32)], (False, True, False), [33], ""),
    ],
)
def test_a_backward_call_is_divided_between_its_gradients(shown, work, mask, times_us, warning):
    tracer = Tracer()
    tracer.backward(*work, mask=mask)
    rows = shown(tracer)
    assert [row["time_us"] for row in rows] == times_us
    assert (warning in str(rows[-1]["warnings"])) if warning else not rows[-1]["warnings"]


@pytest.mark.parametrize("links", ["both", "correlation", "correlation twice", "external id", "other thread ids"])
def test_random_steps_add_up_however_their_events_are_linked_and_ordered(shown, links):
    rng, tracer, other, totals = random.Random(links), Tracer(), Tracer(), {}
    for _ in range(60):
        k, first, second = rng.choice([8, 32]), rng.randint(8, 80) / 8, rng.randint(8, 80) / 8
        if rng.random() < 0.5:
            tracer.forward((FPROP, first), ("add", second), w=[k, *W[1:]])
            spent = {"fprop": first + second}
        else:
            tracer.backward((DGRAD, first), (WGRAD, second), w=[k, *W[1:]])
            spent = {"dgrad": first, "wgrad": second}
        totals |= {(k, op): totals.get((k, op), 0) + time_us for op, time_us in spent.items()}
        tracer.operators(["aten::mm"], [(GEMM, 100)], rng.choice([MAIN, AUTOGRAD]))
    # Another thread launches work all the while.
    other.operators(["aten::copy_"], [("copy", 100)] * 400, thread=999)
    for event in other.host + other.gpu:
        event["args"] = {
            key: 10**6 + event["args"][key] for key in event.get("args", {}).keys() & {"External id", "correlation"}
        }
    tracer.gpu += other.gpu
    tracer.host += other.host
    for event in (event for event in tracer.gpu if event["ph"] == "X"):
        if links == "correlation":
            del event["args"]["External id"]
        elif links == "correlation twice":
            event["args"]["correlation"] -= 5000
            event["args"]["External id"] = event["args"]["correlation"]
        elif event["cat"] == "cuda_runtime" and links != "both":
            event |= {"cat": "overhead"} if links == "external id" else {"tid": event["tid"] + 10**9}
    rng.shuffle(tracer.host)
    rng.shuffle(tracer.gpu)
    assert {(row["k"], row["op"]): row["count"] * row["time_us"] for row in shown(tracer)} == pytest.approx(totals)


def test_calls_that_launch_nothing_do_not_lower_the_mean_and_slow_ones_are_mentioned(cli, shown):
    tracer = Tracer()
    tracer.forward((FPROP, 50))
    tracer.forward((FPROP, 10))
    tracer.forward()
    tracer.forward(x=[1, *X[1:]])
    (row,) = shown(tracer)
    assert (row["count"], row["time_us"]) == (3, 30)
    assert "warm-up" in str(row["warnings"])
    assert "left out 1 of its problems" in cli("show", "trace.json").stderr


def test_gpus_of_one_model_are_merged_and_only_known_whole_models_have_a_floor(shown):
    slice_ = H100 | {"id": 2, "name": H100["name"] + " MIG 1g.10gb", "numSms": 16}
    tracer = Tracer(H100, H100 | {"id": 1}, slice_, {"id": 3, "name": "AMD Instinct MI250X"})
    for device in range(5):
        tracer.forward((FPROP, 10 + device), device=device)
    assert [(row["device"], row["count"], row["time_us"], bool(row["floor_us"])) for row in shown(tracer)] == [
        (H100["name"], 2, 10.5, True),
        (slice_["name"], 1, 12, False),
        ("AMD Instinct MI250X", 1, 13, False),
        ("unnamed GPU", 1, 14, False),
    ]


def test_a_merged_trace_of_several_processes_is_refused(cli, write):
    tracer = step()
    tracer.host += [event | {"pid": 2} for event in tracer.host]
    result = cli("show", write("trace.json", tracer.text()))
    assert (result.exit_code, "several processes" in result.stderr) == (2, True)


def test_compare_and_report_set_the_models_times_beside_a_run_of_its_problems(cli):
    Path("trace.json.gz").write_bytes(gzip.compress(step().text().encode()))
    problems = load_problems(["trace.json.gz"])
    run = write_run([replace(case("hopper", 10), problem=problem, id=problem.id) for problem in problems])
    result = cli("compare", "trace.json.gz", run, "--best", "--format", "json")
    assert sorted((row["base_us"], row["new_us"]) for row in result.rows) == [(13, 10), (20, 10), (30, 10)]
    assert cli("report", "trace.json.gz", run, "-o", "out").exit_code == 0
    assert "imported from a PyTorch trace" in Path("out/index.html").read_text()


def counts(problems):
    as_fp32 = {"dtype": "fp32", "out_dtype": "fp32"}
    return {replace(each, **as_fp32) if each.dtype == "tf32" else each: each.count for each in problems}


def assert_times_add_up(rows, totals):
    # The profiler's total for aten::convolution counts a call twice where autocast makes it again.
    for operator, ops in (("aten::_convolution", ["fprop"]), ("aten::convolution_backward", ["dgrad", "wgrad"])):
        total_us = sum(row["count"] * row["time_us"] for row in rows if row["op"] in ops)
        assert total_us == pytest.approx(totals[operator], rel=0.001)
    assert [row["name"] for row in rows if "half of the time" in str(row["warnings"])] == []


def test_a_step_recorded_on_an_h100_agrees_with_capture_and_with_the_profilers_totals(cli):
    """The trace is of `training_step` under PyTorch 2.11, and the totals are what its `key_averages` gave."""
    pytest.importorskip("torch")
    trace = Path(__file__).parents[1] / "data" / "step-h100.trace.json.gz"
    with convprof.capture() as captured:
        training_step("cpu")()
    assert counts(load_problems([str(trace)])) == counts(captured.problems)
    totals = {"aten::_convolution": 116.067, "aten::convolution_backward": 174.145}
    assert_times_add_up(cli("show", trace, "--format", "json").rows, totals)


@pytest.mark.gpu
def test_a_real_step_on_a_gpu_agrees_with_capture_and_with_the_profilers_totals(cli):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch for CUDA")
    run = training_step("cuda")
    with convprof.capture() as captured:
        run()
    totals = {each.key: each.device_time_total for each in record(run, "trace.json", record_shapes=True).key_averages()}
    assert counts(load_problems(["trace.json"])) == counts(captured.problems)
    rows = cli("show", "trace.json", "--format", "json").rows
    assert {row["device"] for row in rows} == {torch.cuda.get_device_name()}
    assert len(rows) == len(captured.problems)
    assert_times_add_up(rows, totals)
