"""The options shared by the commands that build or measure."""

from collections.abc import Callable, Sequence
from math import isfinite
from typing import TYPE_CHECKING, Any, TypeVar

import click

from convprof.errors import Exit, InputError
from convprof.text import notice

if TYPE_CHECKING:
    from convprof.kernel.catalog import KernelRef
    from convprof.measure.supervisor import Supervisor
    from convprof.results.header import Settings
    from convprof.results.tally import Tally

_Command = TypeVar("_Command", bound=Callable[..., object])


def _together(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _pins(_context: click.Context, _parameter: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    pinned: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise InputError(f"--config {text}: expected KEY=VALUE, such as tile_m=128")
        if pinned.setdefault(key, value) != value:
            raise InputError(f"--config {key} is given twice, as {pinned[key]} and as {value}")
    return pinned


def positive(_context: click.Context, _parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (isfinite(value) and value > 0):
        raise click.BadParameter(f"{value:g} is not a positive number")
    return value


kernel_option = click.option(
    "--kernel",
    "kernels",
    multiple=True,
    metavar="NAME|PATH|NAME=PATH",
    help="A built-in kernel, a group (own, peers, all), or your own .py or folder. Repeatable. [default: all]",
)

config_options = _together(
    click.option(
        "--tune",
        type=click.Choice(["off", "quick", "full"]),
        default="quick",
        show_default=True,
        help="Each kernel's first config, a short list, or all.",
    ),
    click.option(
        "--config",
        "pinned",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_pins,
        help="Pin a config's value. Repeatable.",
    ),
)

timing_options = _together(
    click.option("--device", default="auto", show_default=True, metavar="auto|cpu|cuda[:N]", help="Where to run."),
    click.option("--sustained", is_flag=True, help="Time each case alone, once the clock has settled under load."),
    click.option(
        "--cache",
        type=click.Choice(["cold", "warm"]),
        default="cold",
        show_default=True,
        help="cold rotates through copies of the operands, so that none stays in the GPU's L2.",
    ),
    click.option("--seed", type=click.IntRange(0, 2**53), default=0, metavar="N", help="Of the inputs. [default: 0]"),
    click.option(
        "--timeout", type=float, default=120, show_default=True, callback=positive, metavar="SECONDS", help="Per case."
    ),
    click.option("--budget", type=float, callback=positive, metavar="SECONDS", help="Stop cleanly after this long."),
)


def has_kernels(supervisor: "Supervisor") -> bool:
    if not supervisor.kernels:
        notice(f"none of those kernels can run on {supervisor.machine.device}; convprof doctor says what can")
    return bool(supervisor.kernels)


def exit_status(counts: "Tally", refs: "Sequence[KernelRef]", settings: "Settings", finished: bool) -> Exit:
    if counts.failures:
        return Exit.FAILED
    ran = counts.kernels_ok
    idle = [ref.name for ref in refs if not ref.groups and ref.name not in ran]
    if finished and (idle or not ran):
        notice(f"{', '.join(idle)} ran no problem" if idle else "nothing ran")
    if idle or not ran or not finished:
        return Exit.NOTHING_RAN
    for key in settings.pinned:
        if key not in counts.config_keys:
            raise InputError(
                f"--config {key} pinned nothing: no kernel here has that key (convprof show --all lists them)"
            )
    return Exit.OK
