import re
import shlex
from pathlib import Path

import pytest

from convprof.problems.fuzzing import Drawer, simpler
from convprof.problems.inline import to_inline
from convprof.problems.sources import load_problems
from tests.faulty.expected import FAULTY
from tests.faulty.rare_bugs import BUGS
from tests.sample_kernels import ROOT, full_form

RARE = FAULTY / "rare_bugs.py"
TAKES_LITTLE = """
[{"tile": 1}, {"tile": 2}] if (problem.op, problem.rank, problem.taps, problem.groups) == ("fprop", 2, 1, 1)
and problem.stride == (1, 1) and not any(map(any, problem.pad)) and problem.dtype == problem.out_dtype == "fp32"
else "takes only pointwise fp32"
""".replace("\n", " ")


@pytest.fixture
def fuzz(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return lambda *arguments: cli("fuzz", "--device", "cpu", "--budget", 600, *arguments)


def counts(result):
    return tuple(map(int, re.search(r"tried (\d+) problems?, of which it declined (\d+)", result.stdout).groups()))


def test_a_right_kernel_passes_and_leaves_no_file(fuzz):
    result = fuzz("--kernel", "numpy", "--problems", 30)
    assert (result.exit_code, counts(result), list(Path().iterdir())) == (0, (30, 0), [])


def test_a_rare_failure_is_shrunk_saved_and_repeats(fuzz, cli, monkeypatch):
    monkeypatch.setenv("RARE_BUG", "uneven_groups")
    result = fuzz(
        "--kernel", RARE, "--max-failures", 1, "--set", "op=wgrad", "--set", "groups=2", "-o", "failures.yaml"
    )
    assert result.exit_code == 1
    assert list(map(to_inline, load_problems(["failures.yaml"]))) == [
        "n=1 c=2 size=[1] k=2 filter=1 pad=1:0 groups=2 op=wgrad"
    ]
    _, *repeat = shlex.split(re.search("repeat: (.*)", result.stdout)[1])
    assert cli(*repeat).exit_code == 1
    assert fuzz("--kernel", RARE, "-o", "failures.yaml").exit_code == 2


@pytest.mark.parametrize("field", ["dynamic=n+size", "statistics=image"])
def test_a_failure_is_shrunk_with_a_field_that_is_never_drawn(fuzz, write, field):
    kernel = write("idle.py", 'DEVICE, FEATURES = "cpu", ("dynamic", "statistics")\ndef run(*given, **more): pass')
    assert fuzz("--kernel", kernel, "--max-failures", 1, "--set", field, "-o", "failures.yaml").exit_code == 1
    assert list(map(to_inline, load_problems(["failures.yaml"]))) == [f"n=1 c=1 size=[1] k=1 filter=1 {field}"]


def test_the_number_of_workers_changes_nothing_that_is_found(fuzz, monkeypatch):
    monkeypatch.setenv("RARE_BUG", "pixel_tail")
    one, three = (fuzz("--kernel", RARE, "--max-failures", 1, "--jobs", jobs) for jobs in (1, 3))
    assert one.exit_code == three.exit_code == 1 and one.stdout == three.stdout and "tile=32" in one.stdout


def test_it_goes_on_when_a_second_worker_cannot_start(fuzz, write):
    kernel = write("k.py", full_form("time.sleep(0.1) or 'no'", top="open('taken', 'x').close()"))
    result = fuzz("--kernel", kernel, "--problems", 30, "--jobs", 2)
    assert counts(result) == (30, 30) and "one worker fewer" in result.stderr


def test_it_survives_a_crash_in_a_later_config_of_a_kernel_that_declines_most_problems(fuzz, write):
    kernel = write("k.py", full_form(TAKES_LITTLE, "config['tile'] == 2 and x.shape[1] > 1 and os.abort()"))
    fixed = [word for each in ("n=1", "k=1", "size=1x1", "dtype=fp32") for word in ("--set", each)]
    result = fuzz("--kernel", kernel, *fixed, "--max-failures", 1)
    tried, declined = counts(result)
    assert result.exit_code == 1 and 0 < declined < tried
    assert "k  crashed  n=1 c=2 size=1x1 k=1 filter=1 dtype=fp32\n" in result.stdout and "tile=2" in result.stdout
    assert len(load_problems(list(map(str, Path("reports").iterdir())))) == 1


def test_a_kernel_that_takes_nothing_does_not_pass(fuzz, write):
    result = fuzz("--kernel", write("k.py", full_form("'no'")), "--problems", 5)
    assert (result.exit_code, counts(result)) == (3, (5, 5))


@pytest.mark.parametrize(("option", "message"), [("--set=dtype=fp17", "fp17"), ("--config=tyle=1", "pinned nothing")])
def test_bad_options_are_refused(fuzz, option, message):
    result = fuzz("--kernel", RARE, option)
    assert result.exit_code == 2 and message in result.stderr


@pytest.fixture(scope="module")
def drawn():
    """As on the CPU, where a problem's result comes four draws later."""
    drawer = Drawer(0, (), 2e6, 20_000)
    problems = [drawer.draw() for _ in range(4)]
    for index in range(146):
        problems.append(drawer.draw())
        drawer.accept(problems[index])
    return problems


@pytest.mark.parametrize("bug", BUGS)
def test_the_draws_reach_each_planted_bug_and_shrink_to_a_small_problem(drawn, bug):
    def fails(problem):
        return BUGS[bug](problem.lowered(), 32)

    problem = next(filter(fails, drawn))
    while smaller := next((each for _, each in simpler(problem, (), 0) if fails(each)), None):
        problem = smaller
    assert problem.flops <= 2 * 3 * 33 and len(problem.stated()) <= 9
    assert max(problem.stride) == 1 or bug in ("stride_and_dilation", "deep_channels_first", "pixel_tail")


def test_what_is_drawn_reads_back_from_its_text_and_the_seed_decides_it(drawn):
    assert load_problems([to_inline(problem) for problem in drawn]) == drawn
    assert Drawer(0, (), 2e6, 20_000).draw() == drawn[0] != Drawer(1, (), 2e6, 20_000).draw()


def test_a_fixed_op_is_the_one_that_the_kernel_sees():
    drawer = Drawer(0, ["op=dgrad"], 2e6, 20_000)
    assert {drawer.draw().lowered().op for _ in range(100)} == {"dgrad"}
