"""convprof run: build, check and time kernels, on one device or spread over several."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from convprof.cli.options import (
    arch_option,
    config_options,
    exit_status,
    has_kernels,
    junit_option,
    kernel_option,
    new_report_path,
    protect,
    require_writable,
    resumable,
    source_options,
    timing_options,
    verbose_option,
    with_arch,
)
from convprof.errors import Exit, InputError
from convprof.text import notice

if TYPE_CHECKING:
    from convprof.analysis.failures import Tally
    from convprof.kernel.catalog import KernelRef
    from convprof.measure.runner import Plan
    from convprof.measure.supervisor import Supervisor
    from convprof.problems.problem import Problem
    from convprof.problems.sources import Selection
    from convprof.store.run_file import CaseIndex


@dataclass(frozen=True, slots=True)
class _Shard:
    index: int  # from 1
    count: int

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def takes(self, problem: "Problem") -> bool:
        """This depends only on the problem's id, so every machine splits the problems in the same way."""
        return int(problem.id, 16) % self.count == self.index - 1


def _parse_shard(_context: click.Context, _parameter: click.Parameter, text: str | None) -> _Shard | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f"--shard {text}: expected I/N with I from 1 to N, such as 1/4")
    return _Shard(int(found[1]), int(found[2]))


@click.command(short_help="Build, check and time kernels on problems.")
@source_options
@kernel_option
@config_options
@timing_options
@arch_option
@click.option(
    "--cluster",
    metavar="local|auto|ray://HOST:PORT",
    help="Use every GPU of a Ray cluster. This machine's own need none: --device cuda:all, or cuda:0,2.",
)
@click.option("--each-gpu-model", is_flag=True, help="Run every problem on every model of GPU.")
@click.option("--shard", metavar="I/N", callback=_parse_shard, help="Run only part I of N; see convprof merge.")
@click.option("--repeat", type=click.IntRange(1), default=1, metavar="N", help="Measure in N fresh processes.")
@click.option("--check-only", is_flag=True, help="Check, and do not time.")
@click.option("--sanitize", is_flag=True, help="Also launch each case under compute-sanitizer's memcheck.")
@click.option(
    "--sanitize-tool",
    "sanitizers",
    type=click.Choice(["memcheck", "racecheck", "synccheck"]),
    multiple=True,
    help="--sanitize with this tool. Repeatable.",
)
@click.option(
    "--dump",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Save the inputs, output and reference of each wrong answer there, as .npz.",
)
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="[default: a new file in reports/]"
)
@click.option("--resume", is_flag=True, help="Continue the run in FILE.")
@click.option("--force", is_flag=True, help="Replace FILE.")
@junit_option
@verbose_option
@click.pass_obj
def run(
    arguments: list[str],
    /,
    selection: "Selection",
    kernels: tuple[str, ...],
    device: str,
    arch: str | None,
    timeout: float,
    budget: float | None,
    cluster: str | None,
    each_gpu_model: bool,
    shard: _Shard | None,
    repeat: int,
    sanitize: bool,
    sanitizers: Sequence[str],
    dump: Path | None,
    output: Path | None,
    resume: bool,
    force: bool,
    junit: Path | None,
    verbose: bool,
    **options: Any,
) -> Exit:
    """Build, check and time kernels on the problems of each SOURCE.

    A SOURCE is a problem file, a shipped set (smoke, resnet50), - for standard input, or a problem
    such as "n=8 c=64 size=56x56 k=64 filter=3 pad=1".

    Exit status: 0 fine; 1 a case failed; 2 bad input; 3 nothing ran, the budget ran out, or every device was lost.
    """
    from convprof.analysis.failures import tally
    from convprof.cli.progress import progress
    from convprof.files import make_folder
    from convprof.fleet.hosts import HostLost
    from convprof.kernel.catalog import select
    from convprof.measure.runner import Plan, RunProgress, make_header, require_same_conditions
    from convprof.measure.sanitize import require_sanitizer
    from convprof.measure.supervisor import check_pins, introduce
    from convprof.problems.sources import ProblemSpool, mentions
    from convprof.store.header import Settings, joined
    from convprof.store.run_file import CaseIndex, RunWriter, streamed_run

    path = _output_path(output, resume, force)
    sanitizers = tuple(dict.fromkeys(sanitizers or ["memcheck"] * sanitize))
    if (sanitizers or arch) and _is_fleet(device, cluster):
        option = "--arch" if arch else "--sanitize"
        raise InputError(f"{option} runs on one GPU of this machine; pass --device cuda:N, and no --cluster")
    device = with_arch(device, arch)
    problems = ProblemSpool(each for each in mentions(selection) if not shard or shard.takes(each[1]))
    with closing(problems), closing(CaseIndex()) as index:
        refs, settings = select(kernels), Settings(**options)
        protect(path, junit, [*selection.files, *(ref.path for ref in refs)])
        stored = None
        if resume and path.exists():
            with streamed_run(path) as (stored, cases):
                for case in cases:
                    index.add(case)
        resumed = [machine.device for machine in stored.machines] if stored else []
        with _open_devices(device, cluster, each_gpu_model, refs, timeout, budget, resumed) as (supervisors, measure):
            for supervisor in supervisors:
                introduce(supervisor, device)
                if not has_kernels(supervisor):
                    return Exit.NOTHING_RAN
                if sanitizers:
                    require_sanitizer(supervisor.target)
            with suppress(HostLost):  # the run finds it too, and goes on without that host
                check_pins(supervisors, problems, settings)
            header = joined(
                [make_header(supervisor, settings, selection.functions, arguments) for supervisor in supervisors]
            )
            header = replace(header, shard=str(shard) if shard else None)
            if stored:
                require_same_conditions(path, stored, header)
            if dump:
                make_folder(dump)
            writer = RunWriter.append_to(path) if stored else RunWriter.create(path, header, force)
            steps, finished = len(problems) * repeat * len(header.machines), False
            with writer, progress(steps) as starting, resumable(budget, f"-o {path} --resume"):
                saved, waiting = RunProgress(writer, index), cache(partial(_print_so_far, path, index))
                measure(Plan(problems, settings, repeat, saved, starting, dump, waiting, sanitizers))
                finished = True
        counts = tally(index.problems())
    for model in set(resumed) - {machine.device for machine in header.machines}:
        if counts.problems.get(model, 0) < len(problems):
            notice(f"no {model} took part, and its share of the run is unfinished")
            finished = False
    _print_results(path, counts, junit, verbose)
    if shard and not problems:
        notice(f"no problem falls in shard {shard}")
        return Exit.OK
    return exit_status(counts, refs, finished)


def _is_fleet(device: str, cluster: str | None) -> bool:
    return cluster is not None or device == "cuda:all" or "," in device


@contextmanager
def _open_devices(
    device: str,
    cluster: str | None,
    each_model: bool,
    refs: Sequence["KernelRef"],
    timeout_s: float,
    budget_s: float | None,
    resumed: Sequence[str],
) -> Iterator[tuple[Sequence["Supervisor"], Callable[["Plan"], None]]]:
    """Gives a supervisor for each model, and what runs a plan. `resumed` holds the models of the run to continue."""
    from convprof.fleet.hosts import local_reservations
    from convprof.fleet.scheduler import Fleet
    from convprof.measure.runner import Runner
    from convprof.measure.supervisor import Supervisor

    if not _is_fleet(device, cluster):
        if each_model:
            raise InputError("--each-gpu-model needs several devices: pass --device cuda:all or --cluster")
        with Supervisor(device, refs, timeout_s, budget_s) as supervisor:
            yield [supervisor], lambda plan: Runner(supervisor, plan).run_all()
        return
    with ExitStack() as stack:
        if cluster is None:
            reservations = local_reservations(device)
        else:
            from convprof.fleet.ray_cluster import cluster_reservations, ray_session

            stack.enter_context(ray_session(cluster, device))
            reservations = cluster_reservations(device, refs)
        fleet = stack.enter_context(Fleet(reservations, refs, timeout_s, budget_s))
        yield fleet.choose(each_model, resumed), fleet.run


def _print_so_far(path: Path, index: "CaseIndex") -> None:
    """A first table, before a wait for slow builds. It goes to stderr, so that stdout holds only the final one."""
    from convprof.analysis.failures import tally
    from convprof.report.summary import MOST_CASES_IN_FULL, write_summary
    from convprof.store.run_file import read_run

    if 0 < tally(index.problems()).cases <= MOST_CASES_IN_FULL:
        write_summary(read_run(path), text := StringIO())
        notice(text.getvalue())


def _print_results(path: Path, counts: "Tally", junit: Path | None, verbose: bool) -> None:
    from convprof.report.junit import write_run_junit
    from convprof.report.summary import MOST_CASES_IN_FULL, write_summary, write_tally
    from convprof.store.run_file import read_run

    if junit:
        write_run_junit(read_run(path), junit)
    if counts.cases > MOST_CASES_IN_FULL:
        write_tally(counts, path, sys.stdout)
    else:
        write_summary(read_run(path), sys.stdout, verbose)
    sys.stdout.flush()
    notice(f"saved {path}")


def _output_path(output: Path | None, resume: bool, force: bool) -> Path:
    if output is None:
        if resume:
            raise InputError("--resume needs the run to continue: pass -o FILE")
        return new_report_path("run", ".jsonl")
    require_writable(output, resume, force, "run")
    return output
