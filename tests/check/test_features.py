"""Epilogues, views, filter scales and statistics, on the CPU and, where there is one, on the GPU."""

import numpy as np
import pytest

from convprof.kernel import evaluate
from convprof.problems.epilogue import FUNCTIONS, parse
from tests.faulty.expected import IN_FEATURES, kernel_arguments, outcomes

on_each_device = pytest.mark.parametrize("kernel", ["numpy", pytest.param("direct", marks=pytest.mark.gpu)])
SMALL = "n=2 c=16 size=13x11 k=8 filter=3 pad=1"


@on_each_device
def test_the_fused_set_passes(run_cases, kernel):
    result = run_cases("fused", "--kernel", kernel, "--check-only")
    assert [(case["name"], case["reason"]) for case in result.cases if case["status"] != "ok"] == []
    assert result.exit_code == 0


@on_each_device
@pytest.mark.parametrize("faulty", IN_FEATURES)
def test_a_fault_in_a_feature_is_caught(run_cases, kernel, faulty):
    fields, reason = IN_FEATURES[faulty]
    result = run_cases(f"{SMALL} {fields}", *kernel_arguments([faulty]), "--kernel", kernel)
    expected = {faulty: ("wrong", reason), kernel: ("ok", "")}
    assert outcomes(result.cases, expected) == expected


@on_each_device
def test_statistics_pass_in_each_layout_and_type(run_cases, kernel):
    problems = [
        f"{SMALL} statistics=batch,image layout=nhwc,nchw dtype=bf16,fp32",
        f"{SMALL} statistics=image transposed=true stride=2 epilogue={{bias:true,beta:1,activation:relu}}",
        f"{SMALL} statistics=batch epilogue.alpha=3e4",  # some outputs overflow
        f"{SMALL} statistics=batch dtype=int8 out_dtype=fp16 view.x.channels=32",
    ]
    result = run_cases(*problems, "--kernel", kernel, "--check-only")
    assert [(case["status"], case["reason"]) for case in result.cases] == [("ok", None)] * 11


@pytest.mark.parametrize(
    ("last_pixel", "status"), [("None", "ok"), ("-1", "wrong")], ids=["every-pixel", "one-pixel-short"]
)
def test_the_short_form_gets_the_statistics_to_fill(run_cases, write, last_pixel, status):
    kernel = write(
        "summing.py",
        f"""
        import numpy as np

        DEVICE, FEATURES = "cpu", ("statistics",)

        def run(problem, x, w, y, statistics):
            y[...] = np.einsum("ncw,kc->nkw", x.astype(float), w[..., 0].astype(float))
            summed = y[..., :{last_pixel}].astype(float)
            statistics[0] = summed.sum((0, 2)), (summed**2).sum((0, 2))
        """,
    )
    result = run_cases("c=3 size=[100000] k=4 filter=1 statistics=batch", "--kernel", kernel, "--check-only")
    assert result.statuses == {"summing": status}


@on_each_device
def test_prepare_is_timed_apart(run_cases, kernel):
    (case,) = run_cases(f"{SMALL} filter_scale=true", "--kernel", kernel).cases
    assert case["prepare_us"] > 0
    assert case["pays_after_calls"] >= 1


POLES = ["log(acc)", "sqrt(acc)", "1/acc", "exp(acc*30)", "floor(acc)/acc", "where(acc>0,log(acc),1/acc)"]
STEPS = ["round(acc*1000)", "acc/3*3==acc", "where(acc*0.1>=0.3,100,-100)", "where(acc+bias,1,50)", "(1<2)*acc"]


@pytest.mark.parametrize("expr", POLES + STEPS)
def test_a_correct_kernel_passes_at_poles_and_steps(run_cases, expr):
    result = run_cases(f"{SMALL} dtype=fp16,fp32 epilogue.expr={expr}", "--kernel", "numpy", "--check-only")
    assert [(case["status"], case["reason"]) for case in result.cases] == [("ok", None)] * 2


@pytest.mark.parametrize(
    ("expr", "computed", "status"),
    [
        ("where(acc>0,acc,-3)", "np.where(acc > 0, acc, -3)", "ok"),
        ("where(acc>0,acc,-3)", "np.where(acc >= 0, acc, -3)", "wrong"),
        ("where(acc>0,acc,-3)", "np.where(acc > 0, -3, acc)", "wrong"),
        ("where(acc>0,log(acc),7)", "np.where(acc > 0, np.log(abs(acc) + (acc == 0)), 7)", "ok"),
        ("where(acc>0,log(acc),7)", "np.where(acc > 0, np.log(abs(acc) + (acc == 0)), 6)", "wrong"),
        ("1+acc<2*acc", "acc > 1", "ok"),
        ("1+acc<2*acc", "acc > 2", "wrong"),
        ("(acc<=0)+2*(acc==0)+4*(acc>=0)", "np.select([acc < 0, acc > 0], [1, 4], 7)", "ok"),
        ("acc!=0", "np.ones_like(acc)", "wrong"),
    ],
)
def test_a_condition_is_judged(run_cases, write, expr, computed, status):
    source = f"""
        import numpy as np
        DEVICE = "cpu"
        FEATURES = ("epilogue",)

        def run(problem, x, w, y):
            acc = np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0])
            y[...] = {computed}
        """
    layer = f"n=2 c=16 size=9 k=8 filter=1 dtype=fp32 epilogue.expr={expr}"
    assert run_cases(layer, "--kernel", write("mine.py", source), "--check-only").statuses == {"mine": status}


@on_each_device
def test_uint8_outputs_and_scalars_pass(run_cases, kernel):
    scaled = "epilogue.expr=scalar.gain*acc/16+scalar.mix*residual+bias"
    problems = [
        f"{SMALL} out_dtype=uint8 dtype=int8,fp16 op=all",
        f"{SMALL} out_dtype=uint8,fp32 dtype=int8,bf16 {scaled}",
    ]
    result = run_cases(*problems, f"{SMALL} dtype=fp64 {scaled}", "--kernel", kernel, "--check-only")
    assert [(case["status"], case["reason"]) for case in result.cases] == [("ok", None)] * 11


@pytest.mark.parametrize(
    ("computed", "status"),
    [
        ("(scalars['b'] * acc + scalars['a']).round().clip(0, 255)", "ok"),
        ("(scalars['a'] * acc + scalars['b']).round().clip(0, 255)", "wrong"),
        ("(scalars['b'] * acc + scalars['a']).round().astype(int) % 256", "wrong"),
    ],
)
def test_swapped_scalars_and_a_uint8_that_wraps_are_wrong(run_cases, write, computed, status):
    source = f"""
        import numpy as np
        DEVICE, FEATURES = "cpu", ("epilogue", "scalars")

        def run(problem, x, w, y, scalars):
            acc = np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0])
            y[...] = {computed}
        """
    layer = "n=2 c=16 size=9 k=8 filter=1 dtype=fp32 out_dtype=uint8 epilogue.expr=scalar.b*acc+scalar.a"
    assert run_cases(layer, "--kernel", write("mine.py", source), "--check-only").statuses == {"mine": status}


def test_a_kernel_must_opt_in_to_a_feature(run_cases):
    result = run_cases(f"{SMALL} epilogue.bias=true", *kernel_arguments(["right"]))
    assert [case["reason"] for case in result.cases] == ["does not take epilogue; numpy takes this problem"]
    assert result.exit_code == 3


def test_the_short_form_gets_further_operands_by_name(run_cases, write):
    kernel = write(
        "fused.py",
        """
        import numpy as np
        DEVICE = "cpu"
        FEATURES = ("epilogue",)

        def run(problem, x, w, y, bias, residual):
            y[...] = np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0]) + bias[:, None, None] + residual
        """,
    )
    result = run_cases("c=4 size=5 k=3 filter=1 dtype=fp32 epilogue={bias:true,beta:1}", "--kernel", kernel)
    assert result.statuses == {"fused": "ok"}


def test_a_sum_may_start_at_the_bias_but_not_at_a_rounded_one(run_cases, write):
    source = """
        DEVICE = "cpu"
        FEATURES = ("epilogue",)

        def run(problem, x, w, y, bias):
            y[...] = bias{}[:, None, None]
            for c in range(problem.c):
                y += x[:, c : c + 1] * w[None, :, c]
        """
    exact, rounded = write("exact.py", source.format("")), write("rounded.py", source.format(".astype('float16')"))
    layer = "c=3,300 size=9 k=32 filter=1 dtype=fp32,fp64 epilogue.bias=true"
    result = run_cases(layer, "--kernel", exact, "--kernel", rounded, "--check-only")
    assert {(case["kernel"], case["status"]) for case in result.cases} == {("exact", "ok"), ("rounded", "wrong")}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_means_what_it_does_in_pytorch(name):
    torch = pytest.importorskip("torch")
    x = np.arange(-32, 33) / 4 if name not in ("log", "sqrt") else np.arange(1, 33) / 4
    more = {"min": (1.5,), "max": (1.5,), "clamp": (-1.0, 2.0), "where": (3.0, 5.0)}.get(name, ())
    where = lambda x, a, b: torch.where(x != 0, a, b)  # noqa: E731
    theirs = {"min": torch.clamp_max, "max": torch.clamp_min, "where": where}.get(name)
    theirs = theirs or getattr(torch, name, None) or getattr(torch.nn.functional, name)
    ours = evaluate(np, parse(f"{name}({', '.join(['acc', *map(str, more)])})"), {"acc": x})
    np.testing.assert_allclose(ours, theirs(torch.from_numpy(x), *more).numpy(), rtol=1e-12, atol=1e-14)
