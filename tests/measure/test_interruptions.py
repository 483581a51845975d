"""However a run ends, it leaves a file that can be read and resumed, and no worker."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.sample_kernels import POINTWISE, ROOT, short_form

RUN = [f"{POINTWISE} n=1,2,3", "--kernel", "k.py", "--check-only"]
KERNEL = short_form(
    "if problem.n == 2 and os.path.exists('hang'): print('hanging'); time.sleep(600)",
    top="open('worker.pid', 'w').write(str(os.getpid()))",
)


@pytest.fixture
def start(write, tmp_path):
    """Start the run as a process of its own."""
    write("k.py", KERNEL)
    started = []

    def start_run(file_bytes=None):
        def limit():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # ignored when the tests are a background job
            if file_bytes:
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))

        command = [sys.executable, "-B", "-m", "convprof", "run", *RUN, "--device", "cpu", "-o", "run.jsonl"]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, preexec_fn=limit, **pipes))
        return started[-1]

    yield start_run
    for process in started:
        with process:
            process.kill()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def worker_has_ended():
    try:
        return "zombie" in Path("/proc", Path("worker.pid").read_text(), "status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def stored_batches(cli):
    return [case["n"] for case in cli("show", "run.jsonl", "--all", "--format", "json").rows]


def assert_resumes(run_cases):
    Path("hang").unlink(missing_ok=True)
    result = run_cases(*RUN, "--resume", output="run.jsonl")
    assert [(case["n"], case["status"]) for case in result.cases] == [(1, "ok"), (2, "ok"), (3, "ok")]
    assert len(Path("run.jsonl").read_text().splitlines()) == 1 + 3
    assert result.exit_code == 0


@pytest.mark.parametrize(("stop", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_signal_to_the_parent(cli, run_cases, write, start, stop, exit_code):
    write("hang", "")
    process = start()
    assert "hanging\n" in process.stderr
    assert not worker_has_ended()
    process.send_signal(stop)
    assert process.wait(30) == exit_code
    assert eventually(worker_has_ended)
    assert stored_batches(cli) == [1]
    assert_resumes(run_cases)


def test_a_full_disk(cli, run_cases, write, start):
    run_cases(*RUN, output="whole.jsonl")
    lines = Path("whole.jsonl").read_bytes().splitlines(keepends=True)
    process = start(file_bytes=len(lines[0]) + len(lines[1]) * 3 // 2)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 2
    assert "cannot write run.jsonl" in errors
    assert worker_has_ended()
    assert stored_batches(cli) == [1]
    assert_resumes(run_cases)


def test_a_spent_budget(run_cases, write):
    write("k.py", KERNEL)
    write("hang", "")
    result = run_cases(*RUN, "--budget", 1.5, output="run.jsonl")
    assert result.exit_code == 3
    assert "--resume" in result.stderr
    assert {case["n"] for case in result.cases} <= {1}
    assert worker_has_ended()
    assert_resumes(run_cases)


def test_a_torn_last_line(run_cases, write):
    write("k.py", KERNEL)
    run_cases(*RUN, output="run.jsonl")
    os.truncate("run.jsonl", Path("run.jsonl").stat().st_size - 40)
    assert_resumes(run_cases)


def test_a_fault_while_cases_are_timed_together_is_traced_to_its_kernel(run_cases, write):
    # Only interleaving makes a call follow one of the kernel that is checked after it.
    write("culprit.py", short_form("if os.environ.get('BYSTANDER_RAN'): os._exit(9)"))
    write("bystander.py", short_form("os.environ['BYSTANDER_RAN'] = '1'"))
    result = run_cases(POINTWISE, "--kernel", "culprit.py", "--kernel", "bystander.py")
    assert result.statuses == {"culprit": "crashed", "bystander": "ok"}
