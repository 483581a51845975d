"""convprof compare: verdicts from two stored runs."""

from pathlib import Path

import click

from convprof.cli.judging import deliver, protect_runs, verdict_options
from convprof.errors import Exit, InputError


@click.command(short_help="Give verdicts from two stored runs.")
@click.argument("base", type=click.Path(path_type=Path, readable=False))
@click.argument("new", type=click.Path(path_type=Path, readable=False))
@verdict_options(default_threshold="5 for runs made with --repeat, else 15")
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    metavar="OLD=NEW|NAME",
    help="Compare only kernel OLD of BASE with kernel NEW of NEW. Repeatable.",
)
@click.option("--best", is_flag=True, help="Compare each problem's fastest kernel, whatever its name.")
def compare(
    base: Path,
    new: Path,
    threshold: float | None,
    output_format: str,
    junit: Path | None,
    strict: bool,
    kernels: tuple[str, ...],
    best: bool,
) -> Exit:
    """Compare each kernel's best config on each problem in the runs BASE and NEW, worst first.

    Across device models or timing modes this is a comparison and not a check: only broken cases fail.

    Exit status: 0 fine; 1 a case regressed, broke or went missing; 2 bad input; 3 nothing was decided.
    """
    from convprof.report.sides import read_sides
    from convprof.results.comparing import compare_sides
    from convprof.results.run_file import collector_paused

    pairs = [_pair(text) for text in kernels]
    protect_runs(junit, (base, new))
    with collector_paused():
        comparison = compare_sides(*read_sides(base, new), threshold, pairs, best)
        return deliver(comparison, "compare", output_format, junit, strict)


def _pair(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not old or (equals and not new):
        raise InputError(f"--kernel {text}: expected a name or OLD=NEW, such as cudnn=hopper")
    return old, new or old
