import pytest

from tests.sample_kernels import EXAMPLES

pytestmark = pytest.mark.gpu


def test_the_cuda_example_is_right_in_every_config(run_cases):
    problem = "n=3 c=7 size=13x11 k=5 filter=3x2 stride=2x1 pad=1:0x2:1"
    result = run_cases(problem, "--kernel", EXAMPLES / "one_thread_per_output")
    assert [(case["status"], case["timer"]) for case in result.cases] == [("ok", "graph")] * 3, result.stdout
