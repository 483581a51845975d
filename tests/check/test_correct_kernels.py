import pytest

from convprof.problems.elements import ELEMENTS, INPUT_DTYPES
from convprof.problems.sources import load_problems
from tests.random_problems import random_problems

LONG_SUMS = [
    "c=40000 size=1 k=8 filter=3 pad=1 dtype=fp32,fp16,bf16,int8",
    "n=16 c=2 size=128 k=2 filter=1 op=wgrad dtype=fp64,fp32,tf32,fp16,bf16,fp8_e4m3,fp8_e5m2,int8",
    "c=20000 size=2 k=4 filter=1 dtype=fp16,int8 out_dtype=fp8_e4m3,int8",
]


@pytest.mark.parametrize("sources", [random_problems(3, 300), ["edge"], LONG_SUMS], ids=["random", "edge", "long sums"])
def test_no_correct_kernel_fails(run_cases, sources):
    result = run_cases(*sources, "--kernel", "numpy", "--check-only")
    assert [(case["name"], case["reason"]) for case in result.cases if case["status"] != "ok"] == []
    assert len(result.cases) == len(load_problems(sources))
    assert result.exit_code == 0


def test_random_problems_are_of_every_kind():
    problems = load_problems(random_problems(3, 300))
    assert len({(each.layout, each.op, each.transposed) for each in problems}) == 6 * 3 * 2
    assert {each.dtype for each in problems} == set(INPUT_DTYPES)
    assert {each.out_dtype for each in problems} == set(ELEMENTS)
    assert any(each.groups > 1 and any(each.output_pad) and max(each.dilation) > 1 for each in problems)
