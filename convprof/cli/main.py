"""The command group, and the one place where errors and closed streams become exit statuses."""

import io
import os
import signal
import sys
import traceback
from importlib import import_module
from typing import Any, NoReturn

import click

from convprof import __version__
from convprof.errors import Exit, InputError
from convprof.text import notice


class _LossyFile(io.FileIO):
    """A file that silently drops whatever it cannot write."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def _open_standard_streams() -> None:
    """A closed stdout or stderr becomes the null device, and no write to stderr fails."""
    # The next file to be opened, such as the run, would take a closed stream's number and get what is printed.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115 (it lasts as long as the process)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    lossy = io.BufferedWriter(_LossyFile(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(lossy, sys.stdout.encoding, "backslashreplace", line_buffering=True)


def _drop_unwritable_output() -> None:
    """Python flushes stdout again at exit, and would turn a second failure into a status of its own."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


COMMANDS = (
    "run",
    "problems",
    "show",
    "compare",
    "gate",
    "report",
    "explain",
    "profile",
    "tune",
    "export",
    "fuzz",
    "merge",
    "build",
    "doctor",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"convprof.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="convprof")
def cli() -> None:
    """Check, time and compare convolution kernels."""


def invoke(arguments: list[str]) -> int:
    """Run one command line and give its exit status. A command returns an `Exit`, or None for success."""
    try:
        with cli.make_context("convprof", list(arguments), obj=arguments) as context:
            status = cli.invoke(context)
        sys.stdout.flush()
        return int(status or Exit.OK)
    except click.exceptions.Exit as request:
        return request.exit_code
    except click.ClickException as error:
        error.show()
        return Exit.BAD_INPUT
    except InputError as error:
        notice(f"error: {error}")
        return Exit.BAD_INPUT
    except (KeyboardInterrupt, click.Abort):
        notice("interrupted")
        return Exit.INTERRUPTED
    except OSError as error:
        if isinstance(error, BrokenPipeError):
            return Exit.CLOSED_PIPE
        notice(f"error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")
        return Exit.BAD_INPUT
    except Exception:
        notice(f"{traceback.format_exc()}This is a bug in convprof {__version__}; please report it.")
        return Exit.BUG


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # under nohup it stays ignored
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    _open_standard_streams()
    status = invoke(sys.argv[1:])
    _drop_unwritable_output()
    sys.exit(status)
