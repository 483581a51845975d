"""A command's outputs: their options, and keeping their files from replacing what the user would miss."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import click

from convprof.errors import InputError

_Command = TypeVar("_Command", bound=Callable[..., object])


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


def protect(output: Path | None, junit: Path | None, inputs: Iterable[str | Path]) -> None:
    """`inputs` may hold names that are no files, such as shipped sets and inline problems."""
    if not output:
        return
    if junit and junit.resolve() == output.resolve():
        raise InputError(f"--junit would overwrite the run {output}; give it a file of its own")
    for each in inputs:
        with suppress(OSError, ValueError):
            if output.samefile(each):
                raise InputError(f"-o would overwrite {output}, which this command reads; choose another file")
