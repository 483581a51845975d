"""Problems that are equal but for some fields."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from convprof.problems.inline import short_fields
from convprof.problems.problem import Problem

Family = Mapping[str, Problem]  # by id


def families(problems: Family, varied: Collection[str]) -> list[Family]:
    groups: dict[str, dict[str, Problem]] = {}
    for key, problem in problems.items():
        rest = [(field, value) for field, value in problem.stated().items() if field not in varied]
        groups.setdefault(repr((problem.rank, rest)), {})[key] = problem
    return [group for group in groups.values() if len(group) > 1]


def family_labels(groups: Sequence[Family]) -> list[str]:
    """What the members' names share, and where that is not enough, the fields that tell the families apart."""
    stems = [_stem([problem.name for problem in group.values()]) for group in groups]
    fields = [_shared([list(short_fields(problem).items()) for problem in group.values()]) for group in groups]
    namesakes = Counter(stems)
    uses = Counter((stem, pair) for stem, pairs in zip(stems, fields, strict=True) for pair in pairs)
    labels = []
    for stem, pairs in zip(stems, fields, strict=True):
        telling = [pair for pair in pairs if uses[stem, pair] < namesakes[stem]]
        labels.append(" ".join([stem, *map("=".join, telling if stem else pairs)]).strip())
    return labels


def _stem(names: Sequence[str]) -> str:
    """A sweep names its points as in "body/n=8"."""
    first, *others = (name.split("/") for name in names)
    if any(other[0] != first[0] for other in others):
        return ""
    return "/".join(part for part in first if all(part in other for other in others))


def _shared(fields: Sequence[Sequence[tuple[str, str]]]) -> list[tuple[str, str]]:
    return [pair for pair in fields[0] if all(pair in other for other in fields)]
