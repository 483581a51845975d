"""Turns a call's options, and which further tensors it has, into the fields of a problem."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from numbers import Real

import numpy as np

from convprof.api.arrays import dtype_named
from convprof.errors import MismatchError
from convprof.kernel.contract import scalar_word
from convprof.problems.elements import ELEMENTS
from convprof.problems.epilogue import parse
from convprof.problems.importers.findings import Fields, fields_of
from convprof.problems.mistakes import Mistake, shortened
from convprof.problems.problem import Problem
from convprof.problems.values import DTYPE_ALIASES, read_dynamic

EpilogueArgument = str | Mapping[str, object] | None
DynamicArgument = str | Iterable[str] | None
ScalarsArgument = Mapping[str, float] | None


def fusion_fields(given: Collection[str], dtype: str, epilogue: EpilogueArgument, out_dtype: object) -> Fields:
    """`given` has the names of the call's tensors. Unless an expression says otherwise, bias and residual are added."""
    parts = _epilogue_parts(epilogue)
    if parts.get("expr") is None:
        parts = {"bias": "bias" in given or None, "beta": 1 if "residual" in given else None} | parts
    else:
        parts["expr"] = _canonical(str(parts["expr"]))
    fields = {f"epilogue.{name}": value for name, value in parts.items()}
    fields |= {"filter_scale": "filter_scale" in given or None, "out_dtype": _out_dtype(out_dtype, dtype)}
    return fields_of(fields)


def dynamic_fields(dynamic: DynamicArgument) -> Fields:
    try:
        names = read_dynamic(dynamic if isinstance(dynamic, str) else "+".join(dynamic or ()) or "none")
    except TypeError:
        raise MismatchError(f'dynamic is {shortened(repr(dynamic))}; pass names, as in ("n", "size")') from None
    except Mistake as mistake:
        raise MismatchError(f"dynamic: {mistake}") from None
    return fields_of({"dynamic": "+".join(names) or None})


def scalar_words(names: Sequence[str], scalars: ScalarsArgument) -> list[int]:
    """The bits of a call's scalars, in the order of the problem's `names`."""
    if scalars is None and not names:
        return []
    is_whole = isinstance(scalars, Mapping) and len(scalars) == len(names)
    given = {str(name).lower(): value for name, value in (scalars or {}).items()} if is_whole else None
    if given is None or given.keys() != set(names):
        wanted = ", ".join(f'"{name}": 1.0' for name in names)
        advice = f"pass scalars={{{wanted}}}" if names else 'leave it out, or use them, as in "acc * scalar.gain"'
        raise MismatchError(
            f"scalars is {shortened(repr(scalars))}, and the epilogue has {', '.join(names) or 'none'}; {advice}"
        )
    for name, value in given.items():
        if not isinstance(value, float | Real):
            raise MismatchError(f"the scalar {name} is a {type(value).__name__}; pass a number on the host")
    try:
        return [scalar_word(float(given[name])) for name in names]
    except OverflowError:
        raise MismatchError("a scalar is too large for a float") from None


def require_all_used(problem: Problem, given: Collection[str]) -> None:
    for name in ("bias", "residual"):
        if problem.uses(name) and name not in given:
            raise MismatchError(f"the epilogue uses {name}, and none was given; pass {name}=")
        if name in given and not problem.uses(name):
            raise MismatchError(f"{name} was given, and the epilogue does not use it; add it there, or leave it out")


def _epilogue_parts(epilogue: EpilogueArgument) -> dict[str, object]:
    if isinstance(epilogue, str):
        word = epilogue.strip().lower()
        return {"activation" if word.isidentifier() and word != "acc" else "expr": epilogue}
    if epilogue is None or isinstance(epilogue, Mapping):
        return dict(epilogue or {})
    raise MismatchError(
        f'epilogue is a {type(epilogue).__name__}; pass a name such as "relu", an expression such as '
        '"relu(acc / 2 + bias)", or a dict such as {"alpha": 0.5}'
    )


@lru_cache(maxsize=4096)
def _canonical(expr: str) -> str:
    try:
        return str(parse(expr))
    except Mistake as mistake:
        raise MismatchError(f"epilogue: {mistake}") from None


def _out_dtype(stated: object, dtype: str) -> str | None:
    """None for the default, so that float32 on tf32 inputs is the same problem as no `out_dtype`."""
    if stated is None:
        return None
    if isinstance(stated, str) and (word := stated.strip().lower()) in (*ELEMENTS, *DTYPE_ALIASES):
        stated = DTYPE_ALIASES.get(word, word)
    else:
        with suppress(TypeError, ValueError):  # PyTorch's types are not NumPy's
            stated = np.dtype(stated)  # type: ignore[call-overload]
    name = dtype_named(str(stated))
    if name not in ELEMENTS:
        raise MismatchError(f"out_dtype is {name}; pass one of {', '.join(ELEMENTS)}, or its NumPy or PyTorch type")
    return None if ELEMENTS[name].numpy_name == ELEMENTS[ELEMENTS[dtype].default_out].numpy_name else name
