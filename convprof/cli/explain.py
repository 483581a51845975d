"""convprof explain: why a layer is slow, and what would make it faster."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from convprof.cli.options import (
    config_options,
    exit_status,
    format_option,
    has_kernels,
    kernel_option,
    percent,
    protect,
    source_options,
    timing_options,
)
from convprof.errors import Exit, InputError
from convprof.text import notice

if TYPE_CHECKING:
    from convprof.analysis.advice import Explanation
    from convprof.problems.problem import Problem
    from convprof.problems.sources import Selection
    from convprof.store.case import Case
    from convprof.store.header import Header, Machine


@click.command(short_help="Say why a layer is slow, and what would make it faster.")
@source_options
@kernel_option
@click.option(
    "--base",
    metavar="NAME|PATH",
    help="The kernel that the layer runs on today. [default: torch, else cudnn, else the fastest first choice]",
)
@click.option(
    "--threshold", default="5", callback=percent, metavar="PERCENT", help="The least saving to advise. [default: 5]"
)
@format_option
@config_options
@timing_options
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Save every case as a run.")
@click.option("--force", is_flag=True, help="Replace FILE.")
@click.pass_obj
def explain(
    arguments: list[str],
    /,
    selection: "Selection",
    kernels: tuple[str, ...],
    base: str | None,
    threshold: float,
    output_format: str,
    device: str,
    timeout: float,
    budget: float | None,
    output: Path | None,
    force: bool,
    **options: Any,
) -> Exit:
    """Time each problem of SOURCE as given, then with another layout, type or kernel, or with its channels padded to
    a multiple of 8, and rank what helps by the time that it saves. Say what slows the problem as given, such as a
    layout copy, a half-empty last wave, no tensor cores or padding.

    Exit status: 0 fine, with or without advice; 1 a case failed; 2 bad input; 3 a problem could not be timed as given,
    or the budget ran out.
    """
    from convprof.analysis.failures import tally
    from convprof.cli.progress import progress
    from convprof.kernel.catalog import DEFAULT_GROUPS, GROUPS, select
    from convprof.measure.explain import Explainer, with_near_problems
    from convprof.measure.runner import make_header
    from convprof.measure.supervisor import BudgetSpent, Supervisor, check_pins, introduce
    from convprof.store.header import Settings

    if output and output.exists() and not (force and output.is_file()):
        remedy = "exists; replace it with --force" if output.is_file() else "is not a regular file; name one"
        raise InputError(f"{output} {remedy}")
    problems, refs, settings = selection.problems(), select(kernels), Settings(**options)
    if threshold >= 100:
        raise InputError(f"--threshold {threshold:g}: no change saves that much; give a percentage under 100")
    if base in GROUPS:
        raise InputError(f"--base {base} is a group; name one kernel")
    if base is not None and base not in [ref.name for ref in refs if not ref.groups]:
        refs, base = select([*(kernels or DEFAULT_GROUPS), base]), select([base])[0].name
    protect(output, None, [*selection.files, *(ref.path for ref in refs)])
    explanations: list[Explanation] = []
    with Supervisor(device, refs, timeout, budget) as supervisor:
        introduce(supervisor, device)
        if not has_kernels(supervisor):
            return Exit.NOTHING_RAN
        check_pins([supervisor], with_near_problems(problems, supervisor), settings)
        header = make_header(supervisor, settings, selection.functions, arguments) if output else None
        try:
            with _saving(output, force, header, problems) as save, progress(len(problems)) as starting:
                supervisor.build_ahead(problems, settings)
                supervisor.await_slow_builds()
                for problem in problems:
                    starting(problem.name)
                    explainer = Explainer(supervisor, settings, base, threshold)
                    try:
                        explanations.append(explainer.explain(problem))
                    finally:
                        save(explainer.cases)
        except BudgetSpent:
            notice(f"the budget of {budget:g} s ran out after {len(explanations)} of {len(problems)} problems")
        finally:
            _write(explanations, output_format, threshold, supervisor.machine)
            sys.stdout.flush()
    if output and explanations:
        notice(f"saved {output}")
    finished = sum(each.given is not None for each in explanations) == len(problems)
    return exit_status(tally(each.cases for each in explanations), refs, finished)


@contextmanager
def _saving(
    path: Path | None, force: bool, header: "Header | None", problems: Sequence["Problem"]
) -> Iterator[Callable[[Sequence["Case"]], None]]:
    """Gives a function that saves the cases of one explanation, of which the first is of the problem as given."""
    from convprof.store.run_file import RunWriter

    if not (path and header):
        yield lambda cases: None
        return
    # One problem may be another's alternative. A run holds its times once, and under its own name if it has one.
    taken = {problem.id for problem in problems}

    def save(cases: Sequence["Case"]) -> None:
        for case in cases:
            if case.id == cases[0].id or case.id not in taken or case.status.failed:
                writer.write(case)
        taken.update(case.id for case in cases)

    with RunWriter.create(path, header, force) as writer:
        yield save


def _write(explanations: Sequence["Explanation"], output_format: str, threshold: float, machine: "Machine") -> None:
    from convprof.report.advice import COLUMNS, explanation_remarks, explanation_rows, write_explanation
    from convprof.report.tables import FOR_PROGRAMS, write_rows

    if output_format in FOR_PROGRAMS:
        rows = (row for each in explanations for row in explanation_rows(each, machine))
        write_rows(output_format, COLUMNS, rows, sys.stdout)
    for index, explanation in enumerate(explanations):
        if output_format in FOR_PROGRAMS:
            for line in explanation_remarks(explanation, machine):
                notice(line)
        else:
            sys.stdout.write("\n" * (index > 0 and output_format == "table"))
            write_explanation(explanation, threshold, machine, output_format == "markdown", sys.stdout)
