"""The arguments that choose problems, shared by every command that takes them."""

from collections.abc import Callable
from typing import TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., object])


def source_options(command: _Command) -> _Command:
    """Add the parameters `sources`, `overrides` and `patterns`, as `load_problems` takes them."""
    sources = click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
    overrides = click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override a field of every problem; commas sweep (n=1,8). Repeatable.",
    )
    patterns = click.option(
        "--match", "patterns", multiple=True, metavar="GLOB", help="Keep the problems with such a name. Repeatable."
    )
    return sources(overrides(patterns(command)))
