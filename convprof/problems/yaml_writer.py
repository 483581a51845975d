"""Writes problems as a YAML file that reads back to the same problems, names and counts."""

import re
from collections.abc import Iterator, Sequence

from convprof.problems.inline import short_fields
from convprof.problems.problem import Problem
from convprof.problems.values import mapping_text
from convprof.text import printable

_PLAIN_NAME = re.compile(r"[A-Za-z_][\w./=-]*", re.ASCII)
_YAML_WORDS = ("true", "false", "yes", "no", "on", "off", "null")


def yaml_lines(problems: Sequence[Problem]) -> Iterator[str]:
    """One problem a line, with what they all share under `defaults`."""
    shared = _shared_fields(problems)
    if shared:
        yield f"defaults: {_mapping(shared)}\n"
    yield "problems:\n"
    for problem in problems:
        fields = {"name": _name(problem.name)}
        fields.update((field, text) for field, text in _fields(problem).items() if field not in shared)
        if problem.count != 1:
            fields["count"] = str(problem.count)
        yield f"  - {_mapping(fields)}\n"


def _shared_fields(problems: Sequence[Problem]) -> dict[str, str]:
    shared = _fields(problems[0]) if len(problems) > 1 else {}
    for problem in problems:
        if not shared:
            break
        fields = _fields(problem)
        shared = {field: text for field, text in shared.items() if fields.get(field) == text}
    return shared


def _fields(problem: Problem) -> dict[str, str]:
    fields = short_fields(problem)
    # Unquoted, other YAML readers would take 0x3 and 1:0 for numbers.
    for field in ("pad", "output_pad"):
        if ":" in (text := fields.get(field, "")) or text.startswith("0x"):
            fields[field] = f'"{text}"'
    for field, part in (("epilogue", problem.epilogue), ("view", problem.view)):
        if part:
            fields[field] = mapping_text(part.stated(), space=" ")
    return fields


def _mapping(fields: dict[str, str]) -> str:
    return "{" + ", ".join(f"{field}: {text}" for field, text in fields.items()) + "}"


def _name(name: str) -> str:
    if _PLAIN_NAME.fullmatch(name) and name.lower() not in _YAML_WORDS:
        return name
    escaped = name.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{printable(escaped)}"'  # Python's escapes are also YAML's
