"""The options that several commands share, and the checks and output that go with them."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import fields
from functools import wraps
from itertools import count
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from convprof.errors import Exit, InputError
from convprof.text import notice, percentage

if TYPE_CHECKING:
    from convprof.analysis.failures import Tally
    from convprof.kernel.catalog import KernelRef
    from convprof.measure.supervisor import Supervisor
    from convprof.problems.functions import UserFunctions

_Command = TypeVar("_Command", bound=Callable[..., object])


def together(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _repeatable(flag: str, parameter: str, metavar: str, help: str) -> Callable[[Any], Any]:
    return click.option(flag, parameter, multiple=True, metavar=metavar, help=f"{help} Repeatable.")


set_option = _repeatable("--set", "overrides", "KEY=VALUE", "Override a field of every problem; commas sweep (n=1,8).")


def _functions(_context: click.Context, _parameter: click.Parameter, path: str | None) -> "UserFunctions | None":
    from convprof.problems.functions import read_functions

    with redirect_stdout(sys.stderr):
        return read_functions(path)


functions_option = click.option(
    "--functions", callback=_functions, metavar="FILE", help="A .py file with what epilogues call as user.NAME."
)

_SOURCE_OPTIONS = together(
    click.argument("sources", nargs=-1, required=True, metavar="SOURCE..."),
    set_option,
    _repeatable("--match", "patterns", "GLOB", "Keep the problems with such a name."),
    _repeatable("--exclude", "exclusions", "GLOB", "Leave out the problems with such a name."),
    _repeatable("--input", "inputs", "NAME=SIZES", "The sizes of an ONNX model's input, such as image=1x3x224x224."),
    _repeatable("--column", "columns", "THEIRS=OURS", "The field that a table's column holds, such as c_out=k."),
    functions_option,
)


def source_options(command: Callable[..., object]) -> Callable[..., object]:
    """Add the parameter `selection`."""

    @wraps(command)
    def gathering(*arguments: Any, **options: Any) -> object:
        from convprof.problems.sources import Selection

        selection = Selection(**{each.name: options.pop(each.name) for each in fields(Selection)})
        return command(*arguments, selection=selection, **options)

    decorated: Callable[..., object] = _SOURCE_OPTIONS(gathering)
    return decorated


def formats(*others: str, help: str | None = None) -> Callable[[_Command], _Command]:
    """Add the parameter `output_format`: "table", or one of `others`."""
    choice = click.Choice(["table", *others])
    return click.option("--format", "output_format", type=choice, default="table", show_default=True, help=help)


def _only_xml_is_replaced(_context: click.Context, _parameter: click.Parameter, path: Path | None) -> Path | None:
    if path and path.is_file():
        with path.open("rb") as file:
            start = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n")
        if start and not start.startswith(b"<"):
            raise InputError(f"--junit would overwrite {path}, which is not XML; give it a file of its own")
    return path


junit_option = click.option(
    "--junit",
    type=click.Path(path_type=Path, dir_okay=False),
    callback=_only_xml_is_replaced,
    metavar="FILE",
    help="Also write JUnit XML.",
)


def require_writable(output: Path, resume: bool, force: bool, noun: str) -> None:
    if resume and force:
        raise InputError(f"--resume continues a {noun} and --force replaces it; pass one of them")
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is not a regular file; name one, as in -o {noun}.jsonl")
    if output.exists() and not (resume or force):
        raise InputError(f"{output} exists; continue it with --resume or replace it with --force")


def new_report_path(kind: str, suffix: str) -> Path:
    stem = time.strftime(f"{kind}-%Y%m%d-%H%M%S")
    names = (Path("reports", f"{stem}{f'-{index}' if index > 1 else ''}{suffix}") for index in count(1))
    return next(name for name in names if not name.exists())


def protect(output: Path | None, junit: Path | None, inputs: Iterable[str | Path]) -> None:
    """Refuses an output that would overwrite an input. `inputs` may also hold set names and inline problems."""
    if not output:
        return
    if junit and junit.resolve() == output.resolve():
        raise InputError(f"--junit would overwrite the run {output}; give it a file of its own")
    for each in inputs:
        with suppress(OSError, ValueError):
            if output.samefile(each):
                raise InputError(f"-o would overwrite {output}, which this command reads; choose another file")


def _pins(_context: click.Context, _parameter: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    pinned: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise InputError(f"--config {text}: expected KEY=VALUE, such as tile_m=128")
        if pinned.setdefault(key, value) != value:
            raise InputError(
                f"--config {key} is given twice, as {pinned[key]} and as {value}; to sweep, write {key}=A,B"
            )
    return pinned


def positive(_context: click.Context, _parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (isfinite(value) and value > 0):
        raise click.BadParameter(f"{value:g} is not a positive number")
    return value


def kernels_option(first_words: str, required: bool) -> Callable[[_Command], _Command]:
    rest = "a group (own, peers, all), or your own .py or folder. Repeatable."
    rest += "" if required else " [default: own, peers]"
    return click.option(
        "--kernel",
        "kernels",
        multiple=True,
        required=required,
        metavar="NAME|PATH|NAME=PATH",
        help=f"{first_words}, {rest}",
    )


kernel_option = kernels_option("A built-in kernel", required=False)

config_option = click.option(
    "--config",
    "pinned",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_pins,
    help="Pin a config's value; commas sweep (tile_m=64,128). Repeatable.",
)
device_option = click.option(
    "--device", default="auto", show_default=True, metavar="auto|cpu|cuda[:N]", help="Where to run."
)
arch_option = click.option(
    "--arch", metavar="ARCH", help="Run the code for this older architecture, such as sm_75, through PTX."
)
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**53), default=0, metavar="N", help="Of the inputs. [default: 0]"
)


def with_arch(device: str, arch: str | None) -> str:
    """The name by which a worker opens the device."""
    from convprof.backends.target import typical_target

    return f"{device}@{typical_target(arch).arch}" if arch is not None else device


def timeout_option(default_s: float) -> Callable[[_Command], _Command]:
    return click.option(
        "--timeout",
        type=float,
        default=default_s,
        show_default=True,
        callback=positive,
        metavar="SECONDS",
        help="Per case.",
    )


config_options = together(
    click.option(
        "--tune",
        type=click.Choice(["off", "quick", "full"]),
        default="quick",
        show_default=True,
        help="Each kernel's first config, a short list, or all.",
    ),
    config_option,
)

timing_options = together(
    device_option,
    click.option("--sustained", is_flag=True, help="Time each case alone, once the clock has settled under load."),
    click.option(
        "--cache",
        type=click.Choice(["cold", "warm"]),
        default="cold",
        show_default=True,
        help="cold rotates through copies of the operands, so that none stays in the GPU's L2.",
    ),
    seed_option,
    timeout_option(120),
    click.option("--budget", type=float, callback=positive, metavar="SECONDS", help="Stop cleanly after this long."),
)


def has_kernels(supervisor: "Supervisor") -> bool:
    if not supervisor.kernels:
        notice(f"none of those kernels can run on {supervisor.machine.device}; convprof doctor says what can")
    return bool(supervisor.kernels)


@contextmanager
def resumable(budget_s: float | None, arguments: str) -> Iterator[None]:
    """Says how to continue work that stops early. A spent budget or lost devices end only the block."""
    from convprof.fleet.scheduler import DevicesLost
    from convprof.measure.supervisor import BudgetSpent

    resuming = f"to continue, run the same command with {arguments}"
    try:
        yield
    except BudgetSpent:
        notice(f"the budget of {budget_s:g} s ran out; {resuming}")
    except DevicesLost as models:
        notice(f"no {models} is left; {resuming}")
    except KeyboardInterrupt:
        notice(resuming)
        raise


def exit_status(counts: "Tally", refs: "Sequence[KernelRef]", finished: bool) -> Exit:
    if counts.failures:
        return Exit.FAILED
    ran = counts.kernels_ok
    idle = [ref.name for ref in refs if not ref.groups and ref.name not in ran]
    if finished and (idle or not ran):
        notice(f"{', '.join(idle)} ran no problem" if idle else "nothing ran")
    if idle or not ran or not finished:
        return Exit.NOTHING_RAN
    return Exit.OK


def percent(_context: click.Context, _parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if (value := percentage(text)) is not None:
        return value
    raise click.BadParameter(f"{text} is not a percentage of 0 or more, such as 5")


verbose_option = click.option(
    "-v", "--verbose", is_flag=True, help="Also print what the summary leaves out, such as why a kernel declined."
)

format_option = formats("json", "csv", "markdown", help="markdown suits a pull request.")
