"""convprof gate: measure old and new code side by side, then give verdicts."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from convprof.cli.options import config_options, kernels_option, protect, source_options, timing_options
from convprof.cli.verdicts import chosen_policy, deliver, verdict_options
from convprof.errors import Exit, InputError
from convprof.text import notice

if TYPE_CHECKING:
    from convprof.problems.sources import Selection


@click.command(short_help="Measure old and new code side by side, and give verdicts.")
@source_options
@kernels_option("The new code: a built-in kernel", required=True)
@click.option(
    "--base",
    required=True,
    metavar="REV|PATH|REV:PATH",
    help="The old code: a path if one exists, else a git revision of the kernel's repository. "
    "For a kernel that has moved, add its old path to the revision.",
)
@verdict_options(default_threshold="2")
@config_options
@timing_options
@click.option(
    "--repeat",
    type=click.IntRange(2),
    metavar="N",
    help="Judge after N fresh processes, and undecided cases after 2N and 4N. [default: 8]",
)
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Save every case as a run.")
@click.option("--force", is_flag=True, help="Replace FILE.")
@click.pass_obj
def gate(
    arguments: list[str],
    /,
    selection: "Selection",
    kernels: tuple[str, ...],
    base: str,
    threshold: float | None,
    policy_file: Path | None,
    output_format: str,
    junit: Path | None,
    strict: bool,
    device: str,
    timeout: float,
    budget: float | None,
    repeat: int | None,
    output: Path | None,
    force: bool,
    **options: Any,
) -> Exit:
    """Decide whether a change made a kernel slower or wrong on the problems of each SOURCE.

    Both sides are tuned and checked once, then interleaved in fresh processes, and at last run apart as a
    cross-check. The working tree is only read.

    Exit status: 0 fine; 1 a case regressed, broke or went missing; 2 bad input; 3 nothing was decided, a
    check could not be made, or the budget ran out.
    """
    from convprof.analysis.gate_rule import FIRST_LOOK
    from convprof.cli.progress import progress
    from convprof.kernel.catalog import select
    from convprof.measure.baselines import export_folder, find_baselines
    from convprof.measure.gate import Gate
    from convprof.measure.runner import make_header
    from convprof.measure.supervisor import Supervisor, check_pins, introduce
    from convprof.report.problems import labels_by_id
    from convprof.store.header import Settings
    from convprof.store.run_file import RunWriter

    if output and output.is_file() and not force:
        raise InputError(f"{output} exists; replace it with --force")
    policy = chosen_policy(policy_file, threshold)
    problems, refs, settings = selection.problems(), select(kernels), Settings(**options)
    protect(output, junit, [*selection.files, base, *filter(None, [policy_file]), *(ref.path for ref in refs)])
    with ExitStack() as stack:
        baselines = find_baselines(refs, base, stack.enter_context(export_folder()))
        supervisor = stack.enter_context(Supervisor(device, baselines.refs, timeout, budget))
        introduce(supervisor, device)
        check_pins([supervisor], problems, settings)
        header = make_header(supervisor, settings, selection.functions, arguments)
        save = stack.enter_context(RunWriter.create(output, header, force)).write if output else lambda case: None
        comparison = Gate(supervisor, settings, save, progress).run(
            problems,
            labels_by_id((problem.id, problem) for problem in problems),
            policy,
            repeat or FIRST_LOOK,
        )
    comparison = replace(comparison, origins=(*baselines.origins, *comparison.origins))
    ran = {judgement.subject.kernel for judgement in comparison.judgements}
    if comparison.finished and (idle := [ref.name for ref in refs if not ref.groups and ref.name not in ran]):
        note = f"{', '.join(idle)} ran no problem on {supervisor.machine.device}; convprof run says why."
        comparison = replace(comparison, notes=(*comparison.notes, note), finished=False)
    if output:
        notice(f"saved {output}")
    return deliver(comparison, "gate", output_format, junit, strict)
