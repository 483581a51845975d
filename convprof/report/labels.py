"""What to call each problem of a run, so that no two look the same."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from convprof.problems.problem import Problem
from convprof.report.problem_rows import problem_row
from convprof.results.case import Case


def problem_labels(cases: Iterable[Case]) -> dict[str, str]:
    """By id: the problem's name, and where names are missing or shared, the fields that tell them apart."""
    by_name: dict[str, dict[str, Problem]] = {}
    for case in cases:
        by_name.setdefault(case.problem.name, {})[case.id] = case.problem
    labels = {}
    for name, problems in by_name.items():
        if name and len(problems) == 1:
            labels.update(dict.fromkeys(problems, name))
        else:
            labels.update(_told_apart(name, problems))
    uses = Counter(labels.values())
    return {key: label if uses[label] == 1 else f"{label} {key}" for key, label in labels.items()}


def _told_apart(name: str, problems: Mapping[str, Problem]) -> dict[str, str]:
    stated = [problem.stated() for problem in problems.values()]
    fields = dict.fromkeys(field for one in stated for field in one)
    varying = [field for field in fields if any(one.get(field) != stated[0].get(field) for one in stated)]
    labels = {}
    for (key, problem), one in zip(problems.items(), stated, strict=True):
        # A default is left out of the stated form, yet op=fprop must show beside op=dgrad.
        values = one if not name or all(field in one for field in varying) else problem_row(problem)
        pairs = (f"{field}={_inline(values[field])}" for field in (varying if name else one) if field in values)
        labels[key] = " ".join((name, *pairs)).strip()
    return labels


def _inline(value: Any, separator: str = "x") -> str:
    if isinstance(value, list):
        return separator.join(_inline(item, ":") for item in value)
    return str(value).lower()
