"""convprof fuzz: look for a problem on which a kernel fails."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from convprof.cli.options import (
    arch_option,
    config_option,
    device_option,
    functions_option,
    has_kernels,
    kernels_option,
    new_report_path,
    positive,
    protect,
    seed_option,
    set_option,
    timeout_option,
    with_arch,
)
from convprof.errors import Exit, InputError
from convprof.text import notice, printable

if TYPE_CHECKING:
    from convprof.measure.fuzz import Counts, Failure
    from convprof.problems.functions import UserFunctions

_USUAL_JOBS, _MOST_JOBS = 8, 24


@click.command(short_help="Look for problems on which a kernel fails, and shrink them.")
@kernels_option("A built-in kernel", required=True)
@click.option(
    "--budget",
    type=float,
    default=60,
    show_default=True,
    callback=positive,
    metavar="SECONDS",
    help="How long to look.",
)
@click.option("--problems", "most_problems", type=click.IntRange(1), metavar="N", help="Stop after N for each kernel.")
@click.option("--max-failures", type=click.IntRange(1), default=10, metavar="N", help="Stop after N. [default: 10]")
@click.option(
    "--jobs",
    type=click.IntRange(1, _MOST_JOBS),
    metavar="N",
    help=f"Check N problems at once, each in a process of its own. [default: half the cores, up to {_USUAL_JOBS}]",
)
@seed_option
@set_option
@functions_option
@config_option
@device_option
@arch_option
@timeout_option(30)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="The problem file for the failures. [default: a new file in reports/]",
)
@click.option("--force", is_flag=True, help="Replace FILE, if there is a failure to write.")
def fuzz(
    kernels: tuple[str, ...],
    budget: float,
    most_problems: int | None,
    max_failures: int,
    jobs: int | None,
    seed: int,
    overrides: tuple[str, ...],
    functions: "UserFunctions | None",
    pinned: dict[str, str],
    device: str,
    arch: str | None,
    timeout: float,
    output: Path | None,
    force: bool,
) -> Exit:
    """Check kernels on random problems, with a bias toward tile edges, odd channels, groups, strides, dilation and
    uneven padding. Each failure is shrunk to a minimal problem, and printed with the command that repeats it.

    Exit status: 0 nothing failed; 1 a case failed; 2 bad input; 3 a kernel declined every problem.
    """
    from convprof.files import make_folder, write_whole
    from convprof.kernel.catalog import select
    from convprof.measure.crew import Crew
    from convprof.measure.fuzz import Fuzzer
    from convprof.measure.supervisor import Supervisor, check_pins, introduce
    from convprof.problems.functions import paths_of
    from convprof.store.header import Settings

    refs, settings = select(kernels), Settings(seed=seed, pinned=pinned, check_only=True)
    if output and output.exists() and not force:
        raise InputError(f"{output} exists; replace it with --force")
    protect(output, None, [*paths_of(functions), *(ref.path for ref in refs)])
    if output:
        make_folder(output.parent)
    path = output or new_report_path("fuzz", ".yaml")

    def found(failure: "Failure") -> None:
        _print_failure(failure)
        write_whole(path, _problem_file(fuzzer.failures))

    with Supervisor(with_arch(device, arch), refs, timeout, traces_faults=False) as supervisor:
        introduce(supervisor, device)
        if not has_kernels(supervisor):
            return Exit.NOTHING_RAN
        fuzzer, began = Fuzzer(supervisor, settings, overrides, functions, found), time.monotonic()
        check_pins([supervisor], fuzzer.examples(), settings)
        try:
            with Crew(supervisor, jobs or min(_USUAL_JOBS, ((os.cpu_count() or 1) + 1) // 2)) as crew:
                fuzzer.run(crew, budget, most_problems, max_failures)
        finally:
            for name, counts in fuzzer.counts.items():
                print(printable(f"{name}: {_counts_text(counts)}"), flush=True)
            saved = f"; saved {path}" if fuzzer.failures else ""
            notice(f"took {time.monotonic() - began:.0f} s, with --seed {seed}{saved}")
    if any(counts.failed for counts in fuzzer.counts.values()):
        return Exit.FAILED
    idle = [name for name, counts in fuzzer.counts.items() if not counts.cases]
    if len(idle) == len(fuzzer.counts) or any(ref.name in idle for ref in refs if not ref.groups):
        notice(f"{', '.join(idle)} took no problem; narrow the search with --set, as in --set dtype=fp16")
        return Exit.NOTHING_RAN
    return Exit.OK


def _print_failure(failure: "Failure") -> None:
    from convprof.problems.inline import to_inline

    case = failure.case
    unfinished = "" if failure.is_minimal else " (time ran out before it was minimal)"
    lines = [f"{case.kernel}  {case.status}  {to_inline(case.problem)}{unfinished}"]
    lines += [f"  {line}" for line in [case.reason, *(case.detail or "").splitlines()]]
    sys.stdout.write("".join(f"{printable(line)}\n" for line in lines) + "\n")
    sys.stdout.flush()


def _counts_text(counts: "Counts") -> str:
    from convprof.report.tables import counted

    text = f"tried {counted(counts.tried, 'problem')}, of which it declined {counts.declined:,}"
    text += f"; {counted(counts.cases, 'case')} ran, and {counted(counts.failed, 'problem')} failed"
    return text + (f" ({counts.unshrunk:,} like those above were not shrunk)" if counts.unshrunk else "")


def _problem_file(failures: Sequence["Failure"]) -> Iterator[str]:
    from convprof.problems.yaml_file import yaml_lines

    cases = {f"failure{number}": each.case for number, each in enumerate(failures, 1)}
    yield "# Problems on which convprof fuzz saw a kernel fail.\n"
    for name, case in cases.items():
        yield f"# {printable(f'{name}: {case.kernel} {case.status}: {case.reason}')}\n"
    yield from yaml_lines([replace(case.problem, name=name) for name, case in cases.items()])
