"""The header and the cases of a run as JSON objects, and the problem that cases and tuning tables both hold."""

from collections.abc import Collection
from dataclasses import MISSING, Field, asdict, fields
from functools import cache
from itertools import chain
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from convprof.problems.elements import ELEMENTS
from convprof.problems.epilogue import ACTIVATIONS, Epilogue, parse
from convprof.problems.mistakes import MAX_FILTER, Mistake
from convprof.problems.problem import OPS, STATISTICS, Problem, Views
from convprof.store.case import Case
from convprof.store.header import Header
from convprof.store.json_lines import RUN, Malformed, changed_fields, expected, from_json

# This is beyond any real count or time, yet small enough that sums and products of stored numbers stay finite.
LARGEST = 2**63

_Record = TypeVar("_Record")
_FEATURE_TYPES: dict[str, type[Epilogue | Views]] = {"epilogue": Epilogue, "view": Views}
_ONLY_IF_SET = ("other_machines", "shard", "imported_from", "functions_hash")


def encode_header(header: Header) -> dict[str, Any]:
    """Defaults are spelled out, so that a later release may change them."""
    record = {"format": RUN.name, "version": RUN.version, **asdict(header)}
    for machine in (record["machine"], *record["other_machines"]):
        for key in ("measured_bandwidth_gbps", "measured_tflops"):
            if not machine[key]:
                del machine[key]
    return {key: value for key, value in record.items() if value or key not in _ONLY_IF_SET}


def decode_header(record: Any) -> Header:
    return from_json(record, Header)


def encode_case(case: Case) -> dict[str, Any]:
    problem = case.problem
    record = {"id": case.id, "name": problem.name, "count": problem.count, **changed_fields(case)}
    return record | {"problem": problem.stated(), "time_us": case.time_us}


class RecordDecoder(Generic[_Record]):
    """Decodes a dataclass that has a `problem`, which is stored under the keys `id`, `name`, `count` and `problem`.

    msgspec reads a line as a `schema`, and `build` turns that into the dataclass. The fields named in `skipped` are
    not read. Records of one problem share one `Problem`, of which at most `most_problems` are remembered.
    """

    def __init__(self, cls: type[_Record], skipped: Collection[str] = (), most_problems: int | None = None) -> None:
        self.schema = _schema(cls, frozenset(skipped))  # type: ignore[arg-type]  # a class is hashable
        self._cls, self._most_problems = cls, most_problems
        self._problems: dict[tuple[str, str, int], Problem] = {}

    def build(self, record: Any) -> _Record:
        key = record.id, record.name, record.count
        if (problem := self._problems.get(key)) is None:
            if len(self._problems) == self._most_problems:
                self._problems.clear()
            problem = self._problems[key] = _decode_problem(record.problem, *key)
        record.problem = problem
        return msgspec.convert(record, self._cls, from_attributes=True)


@cache
def _schema(cls: type, skipped: frozenset[str]) -> type:
    own_fields = [
        (field.name, field.type, _schema_field(field, field.name in skipped))
        for field in fields(cls)
        if field.name not in ("id", "problem")
    ]
    count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST - 1)]
    problem_fields: list[Any] = [("id", str), ("name", str, ""), ("count", count, 1), ("problem", dict[str, Any])]
    return msgspec.defstruct(cls.__name__, [*problem_fields, *own_fields], kw_only=True)


def _schema_field(field: Field[Any], is_skipped: bool) -> Any:
    """A skipped field is looked for under a key that no record has, and so keeps its default."""
    key = f"skipped {field.name}" if is_skipped else field.name
    if field.default_factory is not MISSING:
        return msgspec.field(name=key, default_factory=field.default_factory)
    return msgspec.field(name=key) if field.default is MISSING else msgspec.field(name=key, default=field.default)


def _decode_problem(stated: dict[str, Any], problem_id: str, name: str, count: int) -> Problem:
    try:
        problem = Problem.from_stated(_with_known_features(stated), name, count)
        valid = _is_valid(problem)
    except (LookupError, TypeError):
        valid = False
    if not valid:
        raise Malformed("problem", "a field is missing, or has a value that no convolution has")
    # The stored id is kept, because a later release may have hashed fields that this one does not know.
    vars(problem)["id"] = problem_id
    return problem


def _with_known_features(stated: dict[str, Any]) -> dict[str, Any]:
    """Checks the epilogue and the view, and drops the keys that a later release added to them."""
    known = {key: value for key, value in stated.items() if key not in _FEATURE_TYPES}
    for key, cls in _FEATURE_TYPES.items():
        if stated.get(key) is not None and (parts := from_json(stated[key], cls, f"problem.{key}").stated()):
            known[key] = parts
    epilogue = known.get("epilogue", {})
    if epilogue.get("activation") not in (None, *ACTIVATIONS):
        raise expected("problem.epilogue.activation", f"one of {', '.join(ACTIVATIONS)}", epilogue["activation"])
    if "expr" in epilogue:
        try:
            epilogue["expr"] = str(parse(epilogue["expr"]))
        except Mistake as mistake:
            raise Malformed("problem.epilogue.expr", str(mistake)) from None
    return known


def _is_valid(p: Problem) -> bool:
    """Whether sizes, FLOPs and bytes can be worked out."""
    positive = (p.n, p.c, p.k, p.groups, *p.size, *p.filter, *p.stride, *p.dilation)
    numbers = (*positive, *p.output_pad, *chain(*p.pad))
    return (
        len(p.size) == len(p.filter) == len(p.stride) == len(p.dilation) == len(p.pad) == len(p.output_pad)
        and set(map(len, p.pad)) == {2}
        and set(map(type, numbers)) == {int}
        and min(positive) > 0
        and min(numbers) > -LARGEST
        and max(numbers) < LARGEST
        and max(p.filter) <= MAX_FILTER
        and min(p.c, p.k) >= p.groups
        and min(p.out_size) > 0
        and p.op in OPS
        and p.out_dtype in ELEMENTS
        and type(p.layout) is str
        and type(p.transposed) is bool
        and type(p.filter_scale) is bool
        and p.statistics in (None, *STATISTICS)
    )
