"""What went wrong in a run on the GPU, by its cases or by compute-sanitizer."""

import subprocess
import sys

from tests.gpu.quick import FUNCTIONS
from tests.sample_kernels import ROOT


def troubles(result):
    return [
        (case["name"], case["kernel"], case["config"], case["status"], case["reason"])
        for case in result.cases
        if case["status"] != "ok"
    ]


def failures(result):
    return [trouble for trouble in troubles(result) if trouble[3] != "unsupported"]


def assert_sanitizer_is_clean(tool, arguments, folder):
    # By whole names: cuBLAS has "xmma_" and "reduce" in its own, and checking its products takes minutes.
    ours = [f"--kernel-name=kne={name}" for name in sorted(FUNCTIONS)]
    options = [f"--tool={tool}", "--target-processes=all", "--report-api-errors=no", "--error-exitcode=9", *ours]
    run = [sys.executable, "-m", "convprof", "run", *arguments, "-o", folder / "run.jsonl"]
    done = subprocess.run(["compute-sanitizer", *options, *run], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[:3000] + done.stdout[-1000:] + done.stderr[-3000:]
    summary = "ERROR SUMMARY: 0 errors" if tool == "memcheck" else "RACECHECK SUMMARY: 0 hazards"
    assert summary in done.stdout, done.stdout[-3000:]
