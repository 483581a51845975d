import pytest

from tests.sample_kernels import EXAMPLES, POINTWISE, full_form, short_form


def test_files_and_folders_in_both_forms_load_under_their_names(run_cases, write):
    write("short.py", short_form())
    write("full.py", full_form())
    write("package/__init__.py", short_form())
    write("plain/kernel.py", full_form())
    write("lone/anything.py", short_form())
    kernels = ["short.py", "full.py", "package", "plain/", "lone", "mine=short.py", "builtin=numpy"]
    result = run_cases(POINTWISE, *(f"--kernel={each}" for each in kernels))
    assert result.statuses == dict.fromkeys(["short", "full", "package", "plain", "lone", "mine", "builtin"], "ok")
    assert all(case["time_us"] > 0 and case["timer"] == "clock" for case in result.cases)


def test_two_revisions_each_get_their_own_siblings(run_cases, write, tmp_path):
    for revision, factor in (("old", 1), ("new", 2)):
        write(f"{revision}/conv/__init__.py", short_form("y *= scale.FACTOR", top="from . import scale"))
        write(f"{revision}/conv/scale.py", f"FACTOR = {factor}")
    result = run_cases(POINTWISE, "--kernel", "old=old/conv", "--kernel", "new=new/conv")
    assert result.statuses == {"old": "ok", "new": "wrong"}
    assert not list(tmp_path.rglob("__pycache__"))
    clash = run_cases(POINTWISE, "--kernel", "old/conv", "--kernel", "new/conv")
    assert clash.exit_code == 2
    assert "--kernel NAME=" in clash.stderr


def test_a_kernel_may_decline_at_any_step(run_cases, write):
    write("supports.py", short_form(top="def supports(problem): return 'needs even n' if problem.n % 2 else None"))
    write("configs.py", full_form("'needs even n' if problem.n % 2 else [{}]"))
    build = """
    def build(problem, config, target):
        if problem.n % 2:
            raise Unsupported("needs even n")
        return Built()
    """
    write("build.py", full_form(top=build))
    result = run_cases(f"{POINTWISE} n=1,2", "--kernel=supports.py", "--kernel=configs.py", "--kernel=build.py")
    outcomes = sorted((case["n"], case["status"], case["reason"]) for case in result.cases)
    assert outcomes == [(1, "unsupported", "needs even n")] * 3 + [(2, "ok", None)] * 3
    assert result.exit_code == 0


def test_prepare_follows_the_filters_and_is_timed_apart(run_cases, write):
    steps = """
    from dataclasses import replace

    def build(problem, config, target):
        return Built(prepared_bytes=4 * problem.c * problem.k)

    def bind(built, operands):
        x, w, y = map(as_array, (operands.a, operands.b, operands.out))
        doubled = as_array(replace(operands.b, pointer=operands.prepared))
        return Bound(lambda _: np.copyto(y, pointwise(x, doubled) / 2), lambda _: np.copyto(doubled, 2 * w))
    """
    (case,) = run_cases(POINTWISE, "--kernel", write("folds.py", full_form(top=steps))).cases
    assert case["status"] == "ok"
    assert case["prepare_us"] > 0


def test_a_broken_contract_fails_its_case_and_says_how(run_cases, write):
    write("a.py", short_form(top="def supports(problem): return True"))
    write("b.py", full_form("{'tile': 1}"))
    write("c.py", full_form(top="def build(problem, config, target): pass"))
    result = run_cases(POINTWISE, "--kernel=a.py", "--kernel=b.py", "--kernel=c.py")
    assert result.statuses == {"a": "crashed", "b": "crashed", "c": "build_failed"}
    for case, step in zip(result.cases, ("supports", "configs", "build"), strict=True):
        assert f"{step}() must return" in case["reason"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def run(problem, a, b, out): pass", 'needs DEVICE = "cuda"'),
        ("DEVICE = 'cpu'", "needs run(problem, a, b, out)"),
        ("\n1 / 0", "mine.py:2: ZeroDivisionError"),
        ("import sibling", "from . import sibling"),
        ("import os; os.abort()", "SIGABRT while loading kernel mine"),
    ],
)
def test_a_kernel_that_cannot_load_is_bad_input(run_cases, write, source, message):
    write("sibling.py", "")
    result = run_cases(POINTWISE, "--kernel", write("mine.py", source))
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_short_form_example_is_right_on_all_that_it_takes(run_cases):
    result = run_cases("smoke", "edge", "--kernel", EXAMPLES / "tap_by_tap.py", "--check-only")
    assert {case["status"] for case in result.cases} == {"ok", "unsupported"}
    assert result.exit_code == 0
