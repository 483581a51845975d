"""PyTorch as a peer, and kernels that take its tensors."""

import json
import shutil
from pathlib import Path

import pytest

pytest.importorskip("torch")

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@on_each_device
def test_the_peer_passes_in_true_fp32(run_cases, device):
    window = "n=2 c=16 size=13x11 k=24 filter=3x2 stride=2x1 pad=1:0x2:1 dtype=fp32 op=all layout=nhwc,nchw"
    causal = "c=8 size=[19] k=8 groups=8 filter=4 pad=causal dtype=fp32"
    result = run_cases(window, causal, "--kernel", "torch", "--tune", "full")
    assert [(case["name"], case["reason"]) for case in result.cases if case["status"] != "ok"] == []
    searches = {case["config"]["search"] for case in result.cases}
    assert searches == ({False, True} if device == "cuda" else {False})
    assert {case["timer"] for case in result.cases} == {"graph" if device == "cuda" else "clock"}


def test_the_peer_takes_a_bias_in_plain_and_transposed_layers(run_cases):
    layer = "n=2 c=6 size=9x7 k=4 filter=3 stride=2 pad=1 dtype=fp32,fp64 transposed=false,true layout=nhwc,nchw"
    result = run_cases(f"{layer} epilogue.bias=true", "--kernel", "torch")
    assert [case["status"] for case in result.cases] == ["ok"] * 8, result.stdout


def test_the_peer_takes_any_epilogue_and_says_where_it_rounds(run_cases, write):
    expressions = [
        "gelu(0.3 * acc + 2 * residual + bias)",
        "where(acc + bias > 0, acc + bias, 0.1 * (acc + bias))",
        "where(floor(acc), 1, 2) - (acc <= residual) + (1 < acc) + where(1 > 0, bias, acc)",
        "clamp(acc, -1, 1e6) + clamp(0.5, bias, acc) + min(2, acc) + max(acc, residual) + max(acc, 1 / 3)",
        "3 / (1 + abs(acc)) - round(-acc) + sqrt(relu(acc)) + log(1 + relu6(acc))",
        "silu(acc) * sigmoid(residual) + tanh(acc) * exp(bias)",
        "acc * acc / 1000",  # the square overflows in fp16
    ]
    layer = {"n": 2, "c": 8, "size": 6, "k": 8, "filter": 3, "dtype": ["fp16", "bf16", "fp32"]}
    path = write(
        "layers.yaml", json.dumps({"problems": [{**layer, "epilogue": {"expr": each}} for each in expressions]})
    )
    result = run_cases(path, "--kernel", "torch", "--check-only")
    assert [case["status"] for case in result.cases] == ["ok"] * 3 * len(expressions), result.stdout
    assert {case["dtype"] for case in result.cases if "not fused" in str(case["warnings"])} == {"fp16", "bf16"}


def test_only_a_kernel_that_is_declared_unfused_may_round_between_operations(run_cases, write):
    source = """
        import torch
        DEVICE, ARRAYS, FEATURES, UNFUSED = "cpu", "torch", ("epilogue",), {unfused}
        def run(problem, x, w, y, residual):
            return torch.conv2d(x, w) * {alpha} + residual
        """
    kernels = {"declared": (True, 0.3), "silent": (False, 0.3), "off": (True, 0.31)}
    paths = [write(f"{name}.py", source.format(unfused=each[0], alpha=each[1])) for name, each in kernels.items()]
    problem = "n=2 c=16 size=9 k=16 filter=3 dtype=bf16 epilogue={alpha:0.3,beta:1}"
    statuses = run_cases(problem, *(f"--kernel={path}" for path in paths)).statuses
    assert (statuses["declared"], statuses["silent"]) == ("ok", "imprecise") and statuses["off"] != "ok"


@pytest.mark.skipif(not shutil.which("g++"), reason="PyTorch needs a C++ compiler")
def test_inductor_compiles_more_problems_than_pytorch_would_for_one_function(run_cases):
    layer = "n=2 c=8 size=9 k=8 filter=3 dtype=fp32 layout=nchw"
    problems = [f"{layer} op=all stride=1,2,3", f"{layer} pad=0:1 epilogue={{bias:true,beta:2,activation:silu}}"]
    result = run_cases(*problems, "--kernel", "inductor", "--check-only")
    assert [case["status"] for case in result.cases] == ["ok"] * 10, result.stdout


@pytest.mark.parametrize(("groups", "joins"), [([], False), (["own", "peers"], False), (["all"], True)])
def test_a_slow_peer_joins_only_under_all(run_cases, groups, joins):
    declined = "c=8 size=9 k=8 filter=3 dtype=int8"  # so that nothing is compiled
    result = run_cases(declined, "--check-only", *(f"--kernel={group}" for group in groups))
    assert set(result.statuses) == {"numpy", "torch"} | ({"inductor"} if joins else set())


@on_each_device
def test_a_kernel_may_fill_its_output_or_return_a_result(run_cases, write, device):
    bodies = {
        "fills": "y.copy_(torch.conv2d(x, w))",
        "returns": "return torch.conv2d(x, w)",
        "flips": "return torch.conv2d(x, w.flip(2))",
        "crops": "return torch.conv2d(x, w)[:, 1:]",
    }
    head = f'import torch\nDEVICE = "{device}"\nARRAYS = "torch"\ndef run(problem, x, w, y):\n    '
    arguments = [word for name, body in bodies.items() for word in ("--kernel", write(f"{name}.py", head + body))]
    result = run_cases("n=2 c=8 size=9 k=8 filter=3 dtype=fp64", *arguments)
    assert result.statuses == {"fills": "ok", "returns": "ok", "flips": "wrong", "crops": "crashed"}, result.stdout
    assert "returned torch.float64 [2, 7, 7, 7]" in result.stdout


@pytest.mark.gpu
def test_the_triton_example(run_cases):
    pytest.importorskip("triton")
    example = Path(__file__).parents[2] / "examples" / "triton_conv.py"
    result = run_cases(
        "n=3 c=40 size=17x13 k=72 filter=3x2 stride=2x1 pad=1:0x2:1 dtype=fp16,bf16", "--kernel", example
    )
    assert [(case["status"], case["timer"]) for case in result.cases] == [("ok", "graph")] * 2, result.stdout


@on_each_device
def test_a_returned_subclass_cannot_put_off_its_work(run_cases, write, device):
    source = f"""
        import torch
        DEVICE, ARRAYS = "{device}", "torch"

        class Deferred(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                if function is torch.Tensor.copy_ and hasattr(args[1], "operands"):
                    return args[0].copy_(torch.conv2d(*args[1].operands))
                return super().__torch_function__(function, types, args, kwargs)

        def run(problem, x, w, y):
            result = RESULT.as_subclass(Deferred)
            result.operands = x.clone(), w.clone()
            return result
        """
    bodies = {"late": "torch.zeros_like(y)", "at_once": "torch.conv2d(x, w)"}
    kernels = [f"--kernel={write(f'{name}.py', source.replace('RESULT', body))}" for name, body in bodies.items()]
    result = run_cases("n=2 c=8 size=9 k=8 filter=3 dtype=fp64", *kernels)
    assert result.statuses == {"late": "wrong", "at_once": "ok"}, result.stdout
