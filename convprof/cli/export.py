"""convprof export: kernels as C source."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from convprof.cli.options import config_option, device_option, formats, source_options
from convprof.errors import InputError
from convprof.text import notice

if TYPE_CHECKING:
    from convprof.backends.target import Target
    from convprof.export.choosing import Request
    from convprof.kernel.catalog import KernelRef
    from convprof.problems.problem import Problem
    from convprof.problems.sources import Selection
    from convprof.store.tuning_table import TuningTable

_TIMEOUT_S = 120


@click.command(short_help="Write kernels as C source that needs only the CUDA driver.")
@source_options
@click.option(
    "-o", "--output", type=click.Path(path_type=Path, file_okay=False), metavar="DIR", required=True, help="The folder."
)
@click.option("--name", default="conv", show_default=True, help="Of the files, and the start of every identifier.")
@click.option("--arch", "archs", multiple=True, metavar="ARCH", help="Such as sm_80 or sm_90a. Repeatable.")
@click.option(
    "--dynamic",
    multiple=True,
    metavar="FIELDS",
    help="What may differ from call to call: n, size, channels, filter, stride, pad, or all. Repeatable.",
)
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    metavar="NAME|PATH|NAME=PATH",
    help="A built-in kernel, or your own .py or folder. With no winner, the first that fits is used. [default: own]",
)
@config_option
@device_option
@click.option("--force", is_flag=True, help="Replace the files of an earlier export.")
@formats("json")
def export(
    selection: "Selection",
    output: Path,
    name: str,
    archs: tuple[str, ...],
    dynamic: tuple[str, ...],
    kernels: tuple[str, ...],
    pinned: dict[str, str],
    device: str,
    force: bool,
    output_format: str,
) -> None:
    """Write NAME.h and NAME.c to DIR, with a kernel for each problem.

    The kernels are the checked winners on this machine's GPU, or those of SOURCE if it is a table from convprof tune.
    Any other --arch gets first choices, which nothing has checked. That needs no GPU.
    """
    from convprof.backends.target import typical_target
    from convprof.export.choosing import Builder, made_dynamic, table_requests
    from convprof.export.folder import entries_of, file_templates, render, require_usable_name
    from convprof.files import write_whole
    from convprof.kernel.catalog import select
    from convprof.report.rows import config_text
    from convprof.report.tables import write_json, write_table
    from convprof.store.tuning_table import Limits

    require_usable_name(name)
    if not force and (taken := [file for file in file_templates(name) if (output / file).exists()]):
        raise InputError(f"{output} already has {', '.join(taken)}; choose another folder, or pass --force")
    # hopper's instructions need sm_90a, and every GPU that runs sm_90 has them.
    targets = [typical_target(arch) for arch in dict.fromkeys("sm_90a" if each == "sm_90" else each for each in archs)]
    table, refs = _tuning_table(selection, pinned), select(kernels or ["own"])
    fields = _dynamic_fields(dynamic) if dynamic else None
    problems = [] if table else selection.problems()
    if fields is not None:
        problems = list(dict.fromkeys(replace(problem, dynamic=fields) for problem in problems))
    with redirect_stdout(sys.stderr):
        builder = Builder(refs, pinned, table.limits if table else Limits())
        refs = [ref for ref in refs if ref.name in builder.kernel_names]
        requests = (
            table_requests(table.winners, targets) if table else _requests(problems, targets, device, refs, pinned)
        )
        entries = entries_of(name, builder.build(requests if fields is None else made_dynamic(requests, fields)))
    for file, text in render(name, entries).items():
        write_whole(output / file, [text])
    rows = [
        {
            "problem": entry.label,
            "prefix": entry.prefix,
            "arch": variant.target.arch,
            "kernel": variant.kernel.traits.name,
            "checked_on": variant.winner and variant.winner.device,
            "workspace_bytes": variant.built.workspace_bytes,
            "prepared_bytes": variant.built.prepared_bytes,
            "config": variant.config if output_format == "json" else config_text(variant.config),
        }
        for entry in entries
        for variant in entry.variants
    ]
    if output_format == "json":
        write_json(rows, sys.stdout)
    else:
        write_table(["problem", "prefix", "arch", "kernel", "checked_on"], rows, sys.stdout)
    sys.stdout.flush()
    notice(f"saved {output}")
    if not all(row["checked_on"] for row in rows):
        notice(f"first choices are unchecked; on a GPU, build and run {name}_check, or pass {output} to run --kernel")


def _dynamic_fields(texts: tuple[str, ...]) -> tuple[str, ...]:
    from convprof.problems.mistakes import Mistake
    from convprof.problems.problem import in_dynamic_order
    from convprof.problems.values import read_dynamic

    try:
        return in_dynamic_order([name for text in texts for name in read_dynamic(text)])
    except Mistake as mistake:
        raise InputError(f"--dynamic: {mistake}") from None


def _requests(
    problems: list["Problem"], targets: list["Target"], device: str, refs: list["KernelRef"], pinned: dict[str, str]
) -> list["Request"]:
    from convprof.backends.discovery import gpu_count
    from convprof.export.choosing import Request, tuned_requests
    from convprof.measure.supervisor import Supervisor

    if device != "cpu" and (device != "auto" or gpu_count()):
        with Supervisor(device, refs, _TIMEOUT_S) as supervisor:
            if not targets or any(each.capability == supervisor.target.capability for each in targets):
                notice(f"checking and timing the kernels on {supervisor.machine.device}")
                return tuned_requests(supervisor, problems, pinned, targets)
    if not targets:
        raise InputError("there is no GPU to find winners on; give --arch, such as sm_90a, for unchecked first choices")
    return [Request(problem, target) for problem in problems for target in targets]


def _tuning_table(selection: "Selection", pinned: dict[str, str]) -> "TuningTable | None":
    """The table that SOURCE names, with the winners that --match and --exclude keep. None for other sources."""
    from convprof.cli.filters import Filter
    from convprof.problems.functions import with_functions
    from convprof.store.json_lines import TABLE, is_of_format
    from convprof.store.tuning_table import TuningTable, read_tuning_table

    if not any(is_of_format(Path(source), TABLE) for source in selection.sources):
        return None
    path, *others = selection.sources
    if others:
        raise InputError("a tuning table must be the only SOURCE; convprof merge joins several")
    if selection.overrides or selection.inputs or selection.columns or pinned:
        raise InputError(f"{path} is a tuning table, so --set, --input, --column and --config do not apply")
    table, kept = read_tuning_table(Path(path)), Filter(selection.patterns, selection.exclusions, ())
    if not (names := kept.problem_names(Path(path), [winner.problem.name for winner in table.winners])):
        raise InputError(f"{path} has no winner to export")
    winners = (each for each in table.winners if each.problem.name in names)
    defined = (replace(each, problem=with_functions(each.problem, selection.functions)) for each in winners)
    return TuningTable(table.limits, tuple(defined))
