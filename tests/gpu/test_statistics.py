import pytest

from tests.gpu.findings import troubles
from tests.gpu.test_hopper import dense_problems

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

FUSED = "epilogue={bias:true,beta:1,activation:silu} dtype=bf16"
SUMMED_IN_THE_EPILOGUE = {
    "random": [*dense_problems(seed=4, count=4), "--set", "statistics=batch"],
    "images": [f"n=3 c=16 size=128x192 k=72 filter=3 pad=1 {FUSED} statistics=image"],
    "phases": ["n=5 c=72 size=37x41 k=136 filter=4 stride=2 pad=1 transposed=true epilogue.bias=true statistics=batch"],
    "groups": ["n=37 c=128 groups=2 size=19x17 k=160 filter=3 pad=1 statistics=batch"],
}


@pytest.mark.parametrize("sources", SUMMED_IN_THE_EPILOGUE.values(), ids=SUMMED_IN_THE_EPILOGUE)
def test_every_hopper_config_takes_the_statistics_and_most_need_no_second_pass(run_cases, sources):
    result = run_cases(*sources, "--kernel", "hopper", "--tune", "full", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)
    reread = [any(launch["name"] == "sum_outputs" for launch in case["launches"]) for case in result.cases]
    assert reread.count(False) > len(reread) / 3


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        ("hopper", "n=9 c=8 size=5x3 k=24 filter=2 stride=2 transposed=true"),
        ("hopper", "n=9 c=203 size=15x13 k=149 filter=3 pad=1 dtype=fp32"),
        ("mma", "n=3 c=40 size=[999] k=1100 filter=3"),
        ("stem", "n=7 c=3 size=37x41 k=24 filter=5 stride=2 pad=2"),
        ("grouped", "n=3 c=48 groups=12 size=15x13 k=48 filter=3 pad=1"),
        ("depthwise", f"n=70 c=30 groups=depthwise size=19x21 filter=5 pad=2 {FUSED}"),
        ("simt", "n=3 c=20 size=4x5x6 k=22 filter=3 dtype=fp32"),
    ],
)
def test_each_kernel_takes_the_statistics_in_each_layout(run_cases, kernel, problem):
    problem += " layout=channels_last,channels_first statistics=batch,image"
    result = run_cases(problem, "--kernel", kernel, "--tune", "off", "--check-only")
    assert (troubles(result), len(result.cases)) == ([], 4)
