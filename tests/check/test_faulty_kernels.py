import pytest

from tests.faulty.expected import FATAL, FAULTY, IN_FP16, IN_FP32, ON_CUDA, PROBLEM, kernel_arguments, outcomes


@pytest.mark.parametrize(("dtype", "expected"), [("fp16", FATAL | IN_FP16), ("fp32", IN_FP32)])
def test_every_fault_gets_its_status_and_later_cases_still_run(run_cases, dtype, expected):
    result = run_cases(f"{PROBLEM} dtype={dtype}", *kernel_arguments(expected), "--timeout", 4)
    assert outcomes(result.cases, expected) == expected
    assert [case["kernel"] for case in result.cases if case["time_us"]] == ["right"]
    assert result.exit_code == 1


def test_a_dirty_workspace_is_found_where_a_sample_holds_many_calls(run_cases):
    result = run_cases("c=1 size=2 k=1 filter=1 dtype=fp32", *kernel_arguments(["needs_zeroed_workspace"]))
    assert result.statuses == {"needs_zeroed_workspace": "wrong"}


def test_every_fault_is_in_the_cuda_source_and_compiles(cli):
    names = [path.stem for path in sorted(FAULTY.glob("*.py")) if "= steps(" in path.read_text()]
    source = (FAULTY / "naive.cu").read_text()
    assert [name for name in names if f"FAULT_{name.upper()}\n" not in source] == ["right"]
    result = cli("build", PROBLEM, *kernel_arguments(names), "--format", "json")
    assert set(names) - {row["kernel"] for row in result.rows} == {"does_not_compile"}
    assert ON_CUDA["does_not_compile"][1] in result.stderr
