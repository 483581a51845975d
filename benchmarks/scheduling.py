"""What scheduling costs, on the CPU: python benchmarks/scheduling.py overhead | memory [CASES_PER_PROBLEM]"""

import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
PLACEMENTS = ("--device cpu", "--device cpu,cpu", "--device cpu --cluster local")

# Sleeps for a second in each problem and then declines it, so nothing is checked and all other time is overhead.
SLEEPS = """
import os, time
DEVICE = "cpu"
def supports(problem):
    with open(os.environ["STARTS"], "a") as file:
        print(os.getpid(), time.monotonic(), file=file)
    time.sleep(1)
    return "declined"
def run(problem, x, w, y):
    pass
"""
DECLINES = """
import gc
gc.collect = lambda: None  # the worker's collection after each problem would be most of the wait
DEVICE = "cpu"
def supports(problem):
    return "declined, so that many cases take little time"
def run(problem, x, w, y):
    pass
"""
# The peak of the parent alone: the system's figure for a child includes that child's children.
MEASURED = """
import re, sys
from convprof.cli.main import invoke
status = invoke(sys.argv[1:])
print(status, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def convprof_run(folder: Path, kernel: str, copies: int, problems: str, options: str) -> tuple[int, float]:
    """The exit status, and the parent's peak memory in MB."""
    (folder / "kernel.py").write_text(kernel)
    (folder / "problems.yaml").write_text(f"problems: [{{size: 3, k: 2, filter: 1, dtype: fp32, {problems}}}]")
    kernels = [f"--kernel=k{index}=kernel.py" for index in range(copies)]
    arguments = ["run", "problems.yaml", *kernels, "--check-only", "-o", "run.jsonl", *options.split()]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "STARTS": str(folder / "starts")}
    command = [sys.executable, "-c", MEASURED, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)
    status, peak_kb = done.stdout.split()[-2:]
    return int(status), int(peak_kb) / 1024


def overhead(folder: Path, problems: int = 20) -> None:
    for placement in PLACEMENTS:
        (folder / "starts").write_text("")
        began = time.monotonic()
        status, _ = convprof_run(
            folder, SLEEPS, 1, f"c: 4, sweep: {{n: {{from: 1, to: {problems}, step: 1}}}}", f"{placement} --force"
        )
        wall_s = time.monotonic() - began
        assert status == 3  # nothing ran
        starts: dict[str, list[float]] = {}
        for pid, moment in map(str.split, (folder / "starts").read_text().splitlines()):
            starts.setdefault(pid, []).append(float(moment))
        period_s = mean(later - earlier for moments in starts.values() for earlier, later in pairwise(moments))
        fixed_s = wall_s - period_s * max(map(len, starts.values()))
        print(f"{placement}: {period_s - 1:.1%} on each problem, and {fixed_s:.1f} s to start and stop", flush=True)


def memory(folder: Path, cases_per_problem: int) -> None:
    for placement in PLACEMENTS:
        peaks = []
        for cases in (10_000, 100_000):
            batches = cases // cases_per_problem // 100
            sweep = f"sweep: {{c: {{from: 1, to: 100, step: 1}}, n: {{from: 1, to: {batches}, step: 1}}}}"
            _, peak_mb = convprof_run(folder, DECLINES, cases_per_problem, sweep, f"{placement} --force")
            assert (folder / "run.jsonl").read_bytes().count(b"\n") == 1 + cases
            peaks.append(f"{peak_mb:.0f} MB at {cases:,} cases")
        print(f"{placement}: {', '.join(peaks)}", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        if sys.argv[1:2] == ["memory"]:
            memory(Path(scratch), int(sys.argv[2]) if sys.argv[2:] else 10)
        else:
            overhead(Path(scratch))
