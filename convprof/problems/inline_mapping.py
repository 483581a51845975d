"""Mappings on one line: `{bias:true,activation:relu}`, with or without spaces and quotes, and commas that sweep."""

import re

from convprof.problems.limits import MAX_NESTING
from convprof.problems.mistakes import Mistake, shortened
from convprof.problems.yaml_tree import Node

_OPENERS = {")": "(", "]": "[", "}": "{"}
_MARKS = re.compile(r"""'[^']*'|"[^"]*"|[][(){},'"]""")
_MEMBER = re.compile(r"([^:=]*)[:=](.*)", re.DOTALL)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


def read_inline_tree(text: str, depth: int = 0) -> Node:
    items = [_item(item, depth) for item in _split(text) or [""]]
    return items[0] if len(items) == 1 else Node(tuple(items), 0)


def is_open(text: str) -> bool:
    """Whether the text ends between braces."""
    return text.count("{") > text.count("}")


def _item(text: str, depth: int) -> Node:
    if depth > MAX_NESTING:
        raise Mistake(f"brackets are nested over {MAX_NESTING} deep")
    if _QUOTED.fullmatch(text):
        inner = text[1:-1].strip()
        return read_inline_tree(inner, depth + 1) if inner.startswith("{") else Node(inner, 0)
    if text[:1] + text[-1:] == "[]":
        return Node(tuple(_item(item, depth + 1) for item in _split(text[1:-1])), 0)
    if text[:1] + text[-1:] != "{}":
        return Node(text, 0)
    members: dict[str, Node] = {}
    for member in _split(text[1:-1]):
        if not (found := _MEMBER.fullmatch(member)):
            raise Mistake(f"expected KEY:VALUE between braces, as in {{bias:true}}; got {shortened(member)!r}")
        if (name := found[1].strip().strip("'\"")) in members:
            raise Mistake(f"{shortened(name)} is given twice; keep one")
        members[name] = _item(found[2].strip(), depth + 1)
    return Node(members, 0)


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes, so that `min(acc, 6)` stays whole."""
    items, start = [], 0
    opened: list[str] = []
    for found in _MARKS.finditer(text):
        mark = found[0]
        if mark in ("'", '"'):
            raise Mistake("a quote is not closed")
        if mark in _OPENERS.values():
            opened.append(mark)
        elif mark in _OPENERS:
            if not opened:
                raise Mistake(f"{mark} closes no bracket")
            if (opener := opened.pop()) != _OPENERS[mark]:
                raise Mistake(f"{opener} is closed by {mark}; a bracket is missing")
        elif mark == "," and not opened:
            items.append(text[start : found.start()].strip())
            start = found.end()
            if not items[-1]:
                raise Mistake("a value is missing before a comma")
    if opened:
        raise Mistake(f"{opened[-1]} is not closed")
    return [*items, last] if (last := text[start:].strip()) else items
