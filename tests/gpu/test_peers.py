"""The peers on a GPU: cuDNN's forms and knobs, cuBLAS, and PyTorch's epilogues, eager and compiled."""

import pytest

import convprof

pytestmark = pytest.mark.gpu

LAYER = "n=2 c=32 size=12x10 k=32 filter=3 pad=1"
ODD = "n=3 c=5 size=9x7 k=11 filter=3 pad=1"
LINEAR = "epilogue={alpha:0.002,beta:0.5,bias:true,activation:relu}"


def passed(result):
    return [case for case in result.cases if case["status"] == "ok"]


def assert_each_problem_passes(result):
    assert {case["id"] for case in passed(result)} == {case["id"] for case in result.cases} != set(), result.stdout


def test_cudnn_pads_channels_within_the_timed_call(run_cases):
    problems = [f"{ODD} op=all layout=nchw", f"{ODD} {LINEAR}", f"{ODD} dtype=int8 out_dtype=int8"]
    result = run_cases(*problems, "--kernel", "cudnn", "--config", "padded=true", "--tune", "off")
    assert_each_problem_passes(result)
    for case in result.cases:
        names = [launch["name"] for launch in case["launches"]]
        assert (names[0], names[-1], case["timer"]) == ("widen_channels", "crop_channels", "graph")


def test_cudnn_fuses_an_activation_with_channels_first(run_cases):
    problem = "c=3 size=32 k=16 filter=3 stride=2 pad=1 layout=nchw epilogue={bias:true,activation:silu}"
    assert_each_problem_passes(run_cases(problem, "--kernel", "cudnn", "--tune", "off"))


def test_cudnn_gives_scaled_epilogues_to_its_precompiled_engines(run_cases):
    epilogues = ["epilogue={expr:acc/2048}", "epilogue={alpha:0.002,bias:true}", LINEAR]
    problems = [*(f"{LAYER} dtype=int8 out_dtype=int8 {each}" for each in epilogues), f"{LAYER} {LINEAR}"]
    assert_each_problem_passes(
        run_cases(*problems, "--kernel", "cudnn", "--config", "precompiled=true", "--tune", "off")
    )


def test_cudnn_takes_fp64_and_fp8_outputs(run_cases):
    problems = [f"{LAYER} dtype=fp64", f"{LAYER} dtype=fp8_e4m3 out_dtype=fp8_e4m3 epilogue.alpha=0.25"]
    assert_each_problem_passes(run_cases(*problems, "--kernel", "cudnn", "--tune", "off"))


def test_a_full_search_reaches_knobs_that_cudnns_heuristics_leave_out(run_cases):
    problem = f"{LAYER} dtype=fp32 layout=nchw"
    quick, full = (run_cases(problem, "--kernel", "cudnn", "--tune", tune) for tune in ("quick", "full"))
    listed = [case["config"] for case in quick.cases]
    assert all(config in [case["config"] for case in full.cases] for config in listed)
    further = [case["config"] for case in passed(full) if case["config"] not in listed]
    assert further, full.stdout

    cupy = pytest.importorskip("cupy")
    x, w = cupy.ones((2, 32, 12, 10), "float32"), cupy.ones((32, 32, 3, 3), "float32")
    plan = convprof.ConvPlan(x, w, padding=1, kernels="cudnn", config=further[0])
    assert (plan.config, round(float(plan(x)[0, 0, 1, 1]))) == (further[0], 32 * 9)


@pytest.mark.parametrize(
    "problems",
    [
        ["n=18 c=24 size=6x4 k=40 filter=1 op=all layout=nhwc,nchw"],
        [
            "n=20 c=3 size=2x4x4 k=24 filter=2x4x4 stride=2x4x4 op=all layout=ncdhw dtype=fp32",
            "n=3 c=7 size=[5] k=9 filter=1 dtype=fp64,tf32",
            "n=2 c=32 size=8 k=48 filter=1 dtype=int8,fp8_e4m3",
        ],
        [
            f"n=2 c=32 size=8 k=48 filter=1 layout=nhwc,nchw {LINEAR}",
            "n=2 c=32 size=8 k=48 filter=1 epilogue.bias=true epilogue.activation=gelu,silu",
            "n=2 c=32 size=8 k=48 filter=1 dtype=int8 out_dtype=int8 epilogue={expr:acc/2048}",
            "n=8 c=16 size=1x1 k=8 filter=4 transposed=true epilogue.bias=true",
        ],
    ],
    ids=["layouts", "types", "epilogues"],
)
def test_matmul_takes_the_matrix_products(run_cases, problems):
    result = run_cases(*problems, "--kernel", "matmul", "--tune", "off")
    assert_each_problem_passes(result)
    assert {case["timer"] for case in result.cases} == {"graph"}


def test_torch_takes_any_epilogue(run_cases):
    pytest.importorskip("torch")
    branching = 'epilogue={expr:"where(acc+bias>0,acc+bias,-1)/3+min(residual,0.5)"}'
    problems = [f"{LAYER} {LINEAR} dtype=bf16,fp32", f"{LAYER} {branching}"]
    result = run_cases(*problems, "--kernel", "torch", "--tune", "off")
    assert_each_problem_passes(result)
    assert [(case["timer"], "not fused" in str(case["warnings"])) for case in result.cases] == [
        ("graph", True),
        ("graph", False),
        ("graph", True),
    ]


def test_inductor_fuses_the_epilogue(run_cases):
    pytest.importorskip("triton")
    result = run_cases(f"n=2 c=16 size=8 k=16 filter=3 pad=1 {LINEAR}", "--kernel", "inductor")
    (case,) = result.cases
    assert (case["status"], case["timer"]) == ("ok", "graph"), result.stdout
    assert case["launches"][-1]["name"].startswith("triton")
