"""What to call each problem of a run, so that no two look the same."""

from collections import Counter
from collections.abc import Iterable, Mapping

from convprof.problems.inline import short_fields
from convprof.problems.names import generated_name
from convprof.problems.problem import Problem
from convprof.results.case import Case


def problem_labels(cases: Iterable[Case]) -> dict[str, str]:
    return labels_by_id((case.id, case.problem) for case in cases)


def labels_by_id(identified: Iterable[tuple[str, Problem]]) -> dict[str, str]:
    """By id: the problem's name, and where names are shared, the fields that tell them apart."""
    by_name: dict[str, dict[str, Problem]] = {}
    for problem_id, problem in identified:
        by_name.setdefault(problem.name or generated_name(problem), {})[problem_id] = problem
    labels: dict[str, str] = {}
    for name, problems in by_name.items():
        labels.update(dict.fromkeys(problems, name) if len(problems) == 1 else _told_apart(name, problems))
    # Problems written by a later release may differ only in fields that this one does not know.
    uses = Counter(labels.values())
    return {key: label if uses[label] == 1 else f"{label} {key}" for key, label in labels.items()}


def _told_apart(name: str, problems: Mapping[str, Problem]) -> dict[str, str]:
    fields = {key: short_fields(problem).items() for key, problem in problems.items()}
    shared = set.intersection(*map(set, fields.values()))
    return {
        key: " ".join([name, *("=".join(pair) for pair in pairs if pair not in shared)])
        for key, pairs in fields.items()
    }
