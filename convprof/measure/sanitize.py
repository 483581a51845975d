"""`run --sanitize`: launches the cases of a problem under compute-sanitizer, and fails each one that has a fault."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import dropwhile, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from convprof.backends.cuda.compilers import find_tool
from convprof.backends.target import Target
from convprof.errors import InputError
from convprof.kernel.contract import Choice
from convprof.measure.messages import Job, Recorder, choices_of
from convprof.measure.supervisor import Supervisor
from convprof.store.case import Case, Status
from convprof.text import notice

_LAUNCHED = (Status.OK, Status.WRONG, Status.IMPRECISE, Status.CRASHED)
# Libraries probe the driver with calls that they expect to fail. The padding catches an access just past a buffer.
_OPTIONS = ("--report-api-errors=no", "--show-backtrace=no", "--print-limit=1", "--padding=4096")
_PREFIX = "========="
_NO_FINDING = re.compile(r"COMPUTE-SANITIZER|\w+ SUMMARY|Target application|Error: process didn't|The application may")
_CANNOT_RUN = re.compile(
    r"(Internal Sanitizer Error|Error: (Device not supported|Failed to initialize|Target .* before)).*"
)


def require_sanitizer(target: Target) -> str:
    if target.kind != "cuda":
        raise InputError("--sanitize needs a GPU, and the device is the CPU")
    if not (program := find_tool("compute-sanitizer")):
        raise InputError("--sanitize needs compute-sanitizer; install the CUDA toolkit, and put it on PATH")
    return program


def first_finding(log: str) -> str | None:
    """The first report in a log of compute-sanitizer, on one line."""
    lines = (line.removeprefix(_PREFIX).strip() for line in log.splitlines())
    report = dropwhile(lambda line: not line or _NO_FINDING.match(line), lines)
    return " ".join(takewhile(lambda line: line and not _NO_FINDING.match(line), report)) or None


def sanitized(supervisor: Supervisor, job: Job, cases: list[Case], tools: Iterable[str]) -> list[Case]:
    """The job's cases, with those that have a finding replaced."""
    suspects = [case for case in cases if case.status in _LAUNCHED]
    failed: dict[tuple[str, str], Case] = {}
    for tool in tools:
        for case in _failures(supervisor, job, suspects, tool):
            failed[case.kernel, case.config_key] = case
        suspects = [case for case in suspects if (case.kernel, case.config_key) not in failed]
    return [failed.get((case.kernel, case.config_key), case) for case in cases]


def _failures(supervisor: Supervisor, job: Job, cases: Sequence[Case], tool: str) -> list[Case]:
    """A process takes seconds to start, so all cases share one. A finding names no case, and is found by halving."""
    if not cases:
        return []
    finding, errors = _launch(supervisor, job, cases, tool)
    if not (finding or errors):
        return []
    if len(cases) > 1:
        halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        failures = [case for half in halves for case in _failures(supervisor, job, half, tool)]
        if finding and not failures:
            notice(f"warning: {job.problem.name}: {tool} found this once, but not again in any one case: {finding}")
        return failures
    (case,) = cases
    if case.status.failed and not finding:
        return []
    status = case.status if case.status is Status.CRASHED else Status.WRONG if finding else errors[0].status
    reason = f"{tool}: {finding or f'not checked: {errors[0].reason}'}"
    found = Recorder(job, supervisor.machine).case(
        supervisor.kernels[case.kernel], Choice(case.config, case.default), status, reason
    )
    detail = "\n".join(filter(None, [case.reason, f"{found.detail} --sanitize-tool {tool}"]))
    return [replace(found, detail=detail, binaries=case.binaries, launches=case.launches)]


def _launch(supervisor: Supervisor, job: Job, cases: Sequence[Case], tool: str) -> tuple[str | None, list[Case]]:
    """The first finding, and the cases that could not be launched to their end."""
    program, frozen = require_sanitizer(supervisor.target), choices_of(cases)
    with TemporaryDirectory() as folder:

        def command(name: str) -> list[str]:
            return [program, f"--tool={tool}", f"--log-file={folder}/{name}.log", *_OPTIONS]

        try:
            with supervisor.under_tool(frozen, command) as watched:
                answers = watched.probe(Job(job.problem, tuple(frozen), job.settings, frozen=frozen, probe="sanitizer"))
        finally:
            log = "\n".join(path.read_text(errors="replace") for path in sorted(Path(folder).iterdir()))
            if refusal := _CANNOT_RUN.search(log):
                raise InputError(f"compute-sanitizer cannot run here: {refusal[0]}") from None
    return first_finding(log), [answer for answer in answers if isinstance(answer, Case)]
