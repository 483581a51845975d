"""convprof tune: each problem's best checked kernel and config, as a table."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from convprof.cli.options import (
    config_options,
    exit_status,
    has_kernels,
    kernel_option,
    protect,
    require_writable,
    resumable,
    source_options,
    timing_options,
)
from convprof.errors import Exit, InputError
from convprof.text import notice

if TYPE_CHECKING:
    from convprof.measure.supervisor import Supervisor
    from convprof.measure.tune import Tuner
    from convprof.problems.sources import Selection
    from convprof.store.header import Machine


def _size(_context: click.Context, _parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?(?:([KMG])(i?B)?|B)?", text.strip(), re.I | re.ASCII)
    if found:
        unit = 1000 if (found[3] or "").upper() == "B" else 1024
        if (size := int(float(found[1]) * unit ** " KMG".index((found[2] or " ").upper()))) < 2**53:
            return size
    raise InputError(f"--max-workspace {text}: expected a size such as 0, 65536, 64MiB or 1.5GB")


@click.command(short_help="Write a table of each problem's best checked kernel and config.")
@source_options
@kernel_option
@config_options
@timing_options
@click.option("--max-workspace", callback=_size, metavar="SIZE", help="Leave out configs that need more, as in 64MiB.")
@click.option("--deterministic", is_flag=True, help="Only kernels whose bits are the same at every call.")
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", required=True, help="The table.")
@click.option("--resume", is_flag=True, help="Keep what is current in FILE, and tune the rest.")
@click.option("--force", is_flag=True, help="Replace FILE.")
def tune(
    selection: "Selection",
    kernels: tuple[str, ...],
    device: str,
    timeout: float,
    budget: float | None,
    max_workspace: int | None,
    deterministic: bool,
    output: Path,
    resume: bool,
    force: bool,
    **options: Any,
) -> Exit:
    """Check and time kernels on the problems of each SOURCE, and write the fastest for each to FILE.

    Python's convprof.conv, ConvPlan and swap call the winners. convprof show prints a table, and convprof merge
    joins those of several devices.

    Exit status: 0 fine; 1 a case failed; 2 bad input; 3 nothing ran, or the budget ran out.
    """
    from convprof.analysis.failures import tally
    from convprof.cli.progress import progress
    from convprof.kernel.catalog import select
    from convprof.measure.supervisor import Supervisor, check_pins, introduce
    from convprof.measure.tune import Tuner
    from convprof.store.header import Settings
    from convprof.store.tuning_table import Limits, TuningTable, read_tuning_table, require_same_limits

    require_writable(output, resume, force, "table")
    problems, refs, settings = selection.problems(), select(kernels), Settings(**options)
    protect(output, None, [*selection.files, *(ref.path for ref in refs)])
    limits = Limits(max_workspace, deterministic)
    stored = read_tuning_table(output) if resume and output.exists() else TuningTable(limits)
    require_same_limits({output: stored.limits, "this command": limits})
    with Supervisor(device, refs, timeout, budget) as supervisor:
        introduce(supervisor, device)
        if deterministic:
            _drop_undeterministic(supervisor)
        if not has_kernels(supervisor):
            return Exit.NOTHING_RAN
        check_pins([supervisor], problems, settings)
        tuner = Tuner(supervisor, settings, selection.functions, limits, output, force)
        current = {winner.problem.id for winner in stored.winners if tuner.is_current(winner)}
        left = [problem for problem in problems if problem.id not in current]
        finished = False
        with resumable(budget, "--resume and without --force"), progress(len(left)) as starting:
            tuner.run(left, starting)
            finished = True
    _print_results(tuner, supervisor.machine, output, kept=len(problems) - len(left))
    counts = tally(tuner.cases)
    if finished and len(left) < len(problems):
        # What ran on the problems that were kept is not known, so no kernel can be called idle.
        return Exit.FAILED if counts.failures else Exit.OK
    return exit_status(counts, refs, finished)


def _drop_undeterministic(supervisor: "Supervisor") -> None:
    for ref in supervisor.refs:
        if not supervisor.kernels[ref.name].deterministic:
            if not ref.groups:
                raise InputError(f"--deterministic: kernel {ref.name} does not declare DETERMINISTIC = True")
            notice(f"{ref.name} is left out: it is not known to be deterministic")
            supervisor.drop_kernel(ref.name)


def _print_results(tuner: "Tuner", machine: "Machine", path: Path, kept: int) -> None:
    from convprof.analysis.best import rankings
    from convprof.report.problems import problem_labels
    from convprof.report.remarks import remarks
    from convprof.report.rows import write_winners
    from convprof.report.tables import counted

    cases = [case for each in tuner.cases for case in each]
    if tuner.winners:
        write_winners(tuner.winners, "table", sys.stdout)
    if lines := remarks(rankings(cases), problem_labels(cases), machine, verbose=False):
        print("\n" * bool(tuner.winners) + "\n".join(lines))
    sys.stdout.flush()
    if lacking := len(tuner.cases) - len(tuner.winners):
        notice(f"no winner for {counted(lacking, 'problem')}")
    if kept:
        notice(f"kept {counted(kept, 'winner')}, still current")
    if tuner.winners:
        notice(f"saved {path}")
