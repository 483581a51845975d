"""Few runs with many kernels each, since every worker takes seconds to start."""

from pathlib import Path

import numpy as np
import pytest

from tests.faulty.expected import FATAL, FAULTY, IN_FP16, IN_FP32, ON_CUDA, PROBLEM, kernel_arguments, outcomes

pytestmark = [pytest.mark.gpu, pytest.mark.quick]


def test_every_fault_gets_its_status_and_later_cases_still_run(run_cases):
    faulty, after = FATAL | ON_CUDA | IN_FP16, {"direct": ("ok", "")}
    result = run_cases(PROBLEM, *kernel_arguments(faulty), "--kernel", "direct", "--tune", "off", "--timeout", 4)
    assert outcomes(result.cases, faulty | after) == faulty | after, result.stderr
    assert result.exit_code == 1


def test_fp32_faults_and_the_timers_of_correct_kernels(run_cases):
    timers = {"right": "graph", "right_but_synchronizes": "events", "right_with_temporaries": "graph"}
    expected = IN_FP32 | dict.fromkeys(timers, ("ok", ""))
    # Nothing hangs here, and CuPy may have to compile inside a kernel's first call.
    result = run_cases(f"{PROBLEM} dtype=fp32", *kernel_arguments(expected), "--timeout", 30)
    assert outcomes(result.cases, expected) == expected, result.stderr
    assert {case["kernel"]: case["timer"] for case in result.cases if case["status"] == "ok"} == timers


def test_a_dump_holds_the_inputs_the_wrong_output_and_the_reference(run_cases):
    problem = "n=2 c=33 size=5 k=4 filter=1 dtype=fp32"
    result = run_cases(problem, "--kernel", FAULTY / "rare_bugs.py", "--tune", "off", "--dump", "saved")
    with np.load(next(Path("saved").iterdir())) as arrays:
        assert np.array_equal(arrays["reference"], np.einsum("nchw,kc->nkhw", arrays["x"], arrays["w"][:, :, 0, 0]))
        assert not np.allclose(arrays["y"], arrays["reference"])
    assert result.exit_code == 1


def test_a_cache_of_whole_inputs_gets_no_time(run_cases, write):
    kernel = """
        import time

        DEVICE, answers = "cuda", {}

        def run(problem, x, w, y):
            key = x.get().tobytes(), w.get().tobytes()
            if key not in answers:
                time.sleep(0.3)
                answers[key] = (x[:, None] * w[None]).sum(2)
            y[...] = answers[key]
    """
    (case,) = run_cases("c=4 size=3 k=2 filter=1 dtype=fp32", "--kernel", write("mine.py", kernel)).cases
    assert (case["status"], "on new ones" in str(case["reason"])) == ("wrong", True), case["reason"]
