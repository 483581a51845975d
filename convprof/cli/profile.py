"""convprof profile: the launches of a call, their counters, and what limits it."""

import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from convprof.cli.options import (
    config_options,
    exit_status,
    format_option,
    has_kernels,
    kernel_option,
    source_options,
    timing_options,
)
from convprof.errors import Exit, InputError
from convprof.text import notice

if TYPE_CHECKING:
    from convprof.analysis.bottlenecks import Profile
    from convprof.problems.sources import Selection
    from convprof.store.case import Case
    from convprof.store.header import Machine
    from convprof.store.run_file import Run


def _report_path(_context: click.Context, _parameter: click.Parameter, path: Path | None) -> Path | None:
    return path if not path or path.suffix == ".ncu-rep" else path.with_name(f"{path.name}.ncu-rep")


@click.command(short_help="Time each launch of a call, read its counters, and say what limits it.")
@source_options
@kernel_option
@format_option
@config_options
@timing_options
@click.option(
    "--keep",
    type=click.Path(path_type=Path, dir_okay=False),
    callback=_report_path,
    metavar="FILE.ncu-rep",
    help="Save a full report for Nsight Compute.",
)
@click.option("--force", is_flag=True, help="Replace FILE.")
def profile(
    selection: "Selection",
    kernels: tuple[str, ...],
    output_format: str,
    device: str,
    timeout: float,
    budget: float | None,
    keep: Path | None,
    force: bool,
    **options: Any,
) -> Exit:
    """Check and time kernels on each problem of SOURCE, and then profile the best config of each.

    SOURCE may also be a run, whose best configs are then used. Kernels and the values of --config KEY=A,B stand side
    by side. Of a group of kernels, only its fastest own kernel and its fastest peer are profiled. The counters need
    ncu, from Nsight Compute. The GPU's clocks are left alone.

    Exit status: 0 fine, with or without counters; 1 a case failed; 2 bad input; 3 nothing ran, or the budget ran out.
    """
    from convprof.analysis.failures import tally
    from convprof.cli.progress import progress
    from convprof.files import make_folder
    from convprof.kernel.catalog import select
    from convprof.measure.profile import profiles, timed, worth_profiling
    from convprof.measure.supervisor import BudgetSpent, Supervisor, check_pins, introduce
    from convprof.problems.functions import with_functions
    from convprof.store.header import Settings

    if keep and keep.exists() and not force:
        raise InputError(f"{keep} exists; replace it with --force")
    if keep:
        make_folder(keep.parent)
    refs, stored = select(kernels), {}
    named = {ref.name for ref in refs if not ref.groups}
    if run := _stored_run(selection):
        options |= _unless_given(run, "seed", "cache", "sustained")
        stored = {} if options["pinned"] else _stored_choices(run, named, [ref.name for ref in refs])
    of_run = {case.id: with_functions(case.problem, selection.functions) for case in (run.cases if run else ())}
    problems = list(of_run.values()) or selection.problems()
    if stored:
        wanted = named | {case.kernel for cases in stored.values() for case in cases}
        refs = [ref for ref in refs if ref.name in wanted]
    settings, measured, found = Settings(**options), [], list["Profile"]()
    with Supervisor(device, refs, timeout, budget) as supervisor:
        introduce(supervisor, device)
        if not has_kernels(supervisor):
            return Exit.NOTHING_RAN
        check_pins([supervisor], problems, settings)
        try:
            with progress(len(problems)) as starting:
                for cases in timed(supervisor, problems, settings, stored, starting):
                    measured.append(cases)
            chosen = [case for cases in measured for case in worth_profiling(cases, named, settings.pinned)]
            found = profiles(supervisor, chosen, settings, keep)
        except BudgetSpent:
            notice(f"the budget of {budget:g} s ran out")
    _write(found, [case for cases in measured for case in cases], supervisor.machine, output_format)
    if keep and any(span.counters for each in found for span in each.spans):
        notice(f"saved {keep}")
    return exit_status(tally(measured), refs, finished=len({each.case.id for each in found}) == len(problems))


def _stored_run(selection: "Selection") -> "Run | None":
    from convprof.cli.filters import Filter
    from convprof.store.json_lines import RUN, is_of_format
    from convprof.store.run_file import read_run

    if not any(is_of_format(Path(source), RUN) for source in selection.sources):
        return None
    if len(selection.sources) > 1 or selection.overrides:
        raise InputError("a run is profiled by itself and as it is: give no other SOURCE, and no --set")
    (run,) = Filter(selection.patterns, selection.exclusions, ()).of_runs([read_run(selection.sources[0])])
    if not run.cases:
        raise InputError(f"{run.path}: there is no case to profile")
    return run


def _unless_given(run: "Run", *names: str) -> dict[str, Any]:
    """The run's own settings, for the options that the command line leaves out."""
    source = click.get_current_context().get_parameter_source
    left_out = [name for name in names if source(name) is click.core.ParameterSource.DEFAULT]
    return {name: getattr(run.header.settings, name) for name in left_out}


def _stored_choices(run: "Run", named: set[str], known: Sequence[str]) -> dict[str, list["Case"]]:
    """By problem. A run holds no code, so a kernel that is not built in has to be given again."""
    from convprof.analysis.best import rankings
    from convprof.kernel.catalog import built_in_names
    from convprof.measure.profile import worth_profiling

    if not named:
        for name in sorted({case.kernel for case in run.cases} - set(built_in_names())):
            notice(f"{name} is left out, as it is not built in; to profile it, pass its path to --kernel")
    choices = {}
    for layer in rankings(case for case in run.cases if case.kernel in known):
        cases = [config.case for result in layer.kernels.values() for config in result.configs]
        choices[layer.id] = list(worth_profiling(cases, named, run.header.settings.pinned))
    return {problem_id: cases for problem_id, cases in choices.items() if cases}


def _write(found: Sequence["Profile"], cases: Sequence["Case"], machine: "Machine", output_format: str) -> None:
    from convprof.analysis.best import rankings
    from convprof.report.problems import problem_labels
    from convprof.report.profile import COLUMNS, profile_rows, write_profiles
    from convprof.report.remarks import remarks
    from convprof.report.tables import FOR_PROGRAMS, write_rows

    if output_format in FOR_PROGRAMS:
        write_rows(output_format, COLUMNS, (row for each in found for row in profile_rows(each)), sys.stdout)
    else:
        for index, (_, group) in enumerate(groupby(found, key=lambda each: each.case.id)):
            sys.stdout.write("\n" * (index > 0 and output_format == "table"))
            write_profiles(list(group), output_format == "markdown", sys.stdout)
    sys.stdout.flush()
    profiled = {(each.case.id, each.case.kernel) for each in found}
    unexplained = {
        case.id
        for case in cases
        if case.status.failed or (not case.by_group and (case.id, case.kernel) not in profiled)
    }
    unexplained |= {case.id for case in cases} - {problem_id for problem_id, _ in profiled}
    if shown := [case for case in cases if case.id in unexplained]:
        for line in remarks(rankings(shown), problem_labels(shown), machine, verbose=False):
            notice(line)
