"""convprof run: build, check and time."""

import sys
import time
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from convprof.cli.measuring import config_options, introduce, kernel_option, timing_options
from convprof.cli.sources import source_options
from convprof.errors import Exit, InputError
from convprof.text import notice

if TYPE_CHECKING:
    from collections.abc import Sequence

    from convprof.kernel.catalog import KernelRef
    from convprof.results.run_file import Run


@click.command(short_help="Build, check and time kernels on problems.")
@source_options
@kernel_option
@config_options
@timing_options
@click.option("--repeat", type=click.IntRange(1), default=1, metavar="N", help="Measure in N fresh processes.")
@click.option("--check-only", is_flag=True, help="Check, and do not time.")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="[default: a new file in reports/]"
)
@click.option("--resume", is_flag=True, help="Continue the run in FILE.")
@click.option("--force", is_flag=True, help="Replace FILE.")
@click.option("--junit", type=click.Path(path_type=Path, dir_okay=False), metavar="FILE", help="Also write JUnit XML.")
@click.pass_obj
def run(
    arguments: list[str],
    /,
    sources: tuple[str, ...],
    overrides: tuple[str, ...],
    patterns: tuple[str, ...],
    kernels: tuple[str, ...],
    device: str,
    timeout: float,
    budget: float | None,
    repeat: int,
    output: Path | None,
    resume: bool,
    force: bool,
    junit: Path | None,
    **options: Any,
) -> Exit:
    """Build, check and time kernels on the problems of each SOURCE.

    A SOURCE is a problem file, a shipped set (smoke, resnet50), - for standard input, or a problem
    such as "n=8 c=64 size=56x56 k=64 filter=3 pad=1".

    Exit status: 0 fine; 1 a case failed; 2 bad input; 3 nothing ran, or the budget ran out.
    """
    from convprof.cli.progress import progress
    from convprof.kernel.catalog import select
    from convprof.measure.provenance import make_header, require_same_conditions
    from convprof.measure.runner import Runner
    from convprof.measure.supervisor import BudgetSpent, Supervisor
    from convprof.problems.sources import load_problems
    from convprof.report.junit import write_run_junit
    from convprof.report.summary import write_summary
    from convprof.results.header import Settings
    from convprof.results.run_file import RunWriter, read_run

    path = _output_path(output, resume, force, junit)
    problems, refs, settings = load_problems(sources, overrides, patterns), select(kernels), Settings(**options)
    stored = read_run(path) if resume and path.exists() else None
    finished = True
    with Supervisor(device, refs, timeout, budget) as supervisor:
        introduce(supervisor, device)
        if not supervisor.kernels:
            notice(f"none of those kernels can run on {supervisor.machine.device}; convprof doctor says what can")
            return Exit.NOTHING_RAN
        header = make_header(supervisor, settings, arguments)
        if stored:
            require_same_conditions(path, stored.header, header)
        runner = Runner(supervisor, settings, repeat, stored.cases if stored else ())
        resuming = f"to continue, run the same command with -o {path} --resume"
        with RunWriter.append_to(path) if stored else RunWriter.create(path, header, force) as writer:
            try:
                with progress(len(problems) * repeat) as starting:
                    for case in runner.cases(problems, lambda problem: starting(problem.name)):
                        writer.write(case)
            except BudgetSpent:
                notice(f"the budget of {budget:g} s ran out; {resuming}")
                finished = False
            except KeyboardInterrupt:
                notice(resuming)
                raise
    result = read_run(path)
    if junit:
        write_run_junit(result, junit)
    write_summary(result, sys.stdout)
    sys.stdout.flush()
    notice(f"saved {path}")
    return _status(result, refs, finished)


def _output_path(output: Path | None, resume: bool, force: bool, junit: Path | None) -> Path:
    if resume and force:
        raise InputError("--resume continues a run and --force replaces it; pass one of them")
    if output is None:
        if resume:
            raise InputError("--resume needs the run to continue: pass -o FILE")
        stem = time.strftime("run-%Y%m%d-%H%M%S")
        names = (Path("reports", f"{stem}{f'-{index}' if index > 1 else ''}.jsonl") for index in count(1))
        return next(name for name in names if not name.exists())
    if junit and junit.resolve() == output.resolve():
        raise InputError(f"--junit would overwrite the run {output}; give it a file of its own")
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is not a regular file; name one, as in -o run.jsonl")
    if output.exists() and not (resume or force):
        raise InputError(f"{output} exists; continue it with --resume or replace it with --force")
    return output


def _status(result: "Run", refs: "Sequence[KernelRef]", finished: bool) -> Exit:
    from convprof.results.case import Status
    from convprof.results.outcome import failures

    if failures(result.cases):
        return Exit.FAILED
    ran = {case.kernel for case in result.cases if case.status is Status.OK}
    idle = [ref.name for ref in refs if not ref.groups and ref.name not in ran]
    if finished and (idle or not ran):
        notice(f"{', '.join(idle)} ran no problem" if idle else "nothing ran")
    if idle or not ran or not finished:
        return Exit.NOTHING_RAN
    for key in result.header.settings.pinned:
        if not any(key in case.config for case in result.cases):
            raise InputError(
                f"--config {key} pinned nothing: no kernel here has that key (convprof show --all lists them)"
            )
    return Exit.OK
