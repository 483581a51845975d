"""A user's own functions for epilogues. A problem only names them; their code comes from an option or an argument."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from convprof.errors import InputError
from convprof.problems.epilogue import USER, Epilogue, Node
from convprof.problems.mistakes import MAX_YAML_BYTES, shortened
from convprof.problems.problem import Problem
from convprof.text import printable

Twin = Callable[..., Any]
FunctionsArgument = str | PathLike[str] | Mapping[str, tuple[str, Twin]] | None

_TRIAL_VALUES = ((0.25, 0.5, 0.75), (1.0, 1.25, 1.5))


@dataclass(frozen=True)
class UserFunctions:
    cuda: str  # defines the device functions
    twins: tuple[tuple[str, Twin], ...] = field(hash=False)
    path: str | None = None
    python: bytes = field(default=b"", repr=False)  # the text of that file

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get the file's text, since a function that no module holds cannot be pickled."""
        return (_of_file, (self.path, self.python)) if self.path else (UserFunctions, (self.cuda, self.twins))

    def call(self, name: str, *arguments: Any) -> Any:
        """The twin gets arrays of one shape, which it may overwrite."""
        import numpy as np  # reading problems does without it otherwise

        arrays = [np.array(each) for each in np.broadcast_arrays(*arguments)]
        with np.errstate(all="ignore"):
            result = np.asarray(dict(self.twins)[name](*arrays), np.result_type(*arrays))
        if result.shape != arrays[0].shape:
            raise ValueError(f"it gave the shape {result.shape} for arrays of the shape {arrays[0].shape}")
        return result


@dataclass(frozen=True, slots=True)
class UserCall(Node):
    functions: UserFunctions = UserFunctions("", ())

    @property
    def name(self) -> str:
        return self.op.removeprefix(USER)


@dataclass(frozen=True, kw_only=True)
class _DefinedEpilogue(Epilogue):
    functions: UserFunctions

    @cached_property
    def tree(self) -> Node:
        def defined(node: Node) -> Node:
            args = tuple(map(defined, node.args))
            return UserCall(node.op, args, functions=self.functions) if node.is_users else replace(node, args=args)

        return defined(Epilogue(expr=self.expr).tree)


def read_functions(given: FunctionsArgument) -> UserFunctions | None:
    """From a Python file, which this runs, or from a pair of CUDA source and twin for each name."""
    if given is None:
        return None
    if isinstance(given, str | PathLike):
        try:
            with Path(given).open("rb") as file:
                python = file.read(MAX_YAML_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InputError(printable(f"{given}: cannot be read: {getattr(error, 'strerror', error)}")) from None
        if len(python) > MAX_YAML_BYTES:
            raise InputError(printable(f"{given}: is over {MAX_YAML_BYTES // 2**20} MB, the limit"))
        return _of_file(fspath(given), python)
    if not isinstance(given, Mapping) or not all(map(_is_definition, given.values())):
        raise InputError('functions takes the path of a .py file, or a dict such as {"mish": (cuda_source, twin)}')
    sources = dict.fromkeys(source for source, _ in given.values())
    return UserFunctions("\n".join(sources), tuple((name, twin) for name, (_, twin) in given.items()))


def _is_definition(pair: object) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) and callable(pair[1])


@lru_cache(maxsize=32)
def _of_file(path: str, python: bytes) -> UserFunctions:
    names: dict[str, Any] = {"__name__": "functions", "__file__": path}
    try:
        exec(compile(python, path, "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        raise InputError(printable(f"{path}: cannot be run: {type(error).__name__}: {error}")) from None
    if not isinstance(cuda := names.get("CUDA"), str):
        raise InputError(printable(f"{path}: needs a string named CUDA, with the source of the device functions"))
    return UserFunctions(cuda, tuple((name, each) for name, each in names.items() if callable(each)), path, python)


def with_functions(problem: Problem, functions: UserFunctions | None) -> Problem:
    """The problem, ready to be built and checked. Its id stays the same."""
    if not problem.calls_user:
        return problem
    assert problem.epilogue
    return replace(problem, epilogue=_defined(problem.epilogue.expr, functions))


def paths_of(functions: UserFunctions | None) -> list[str]:
    return [functions.path] if functions and functions.path else []


def hash_of(functions: UserFunctions | None) -> str | None:
    """Of the file that they came from, whichever line ends it was saved with."""
    return hashlib.sha256(b"\n".join(functions.python.splitlines())).hexdigest()[:16] if functions else None


def functions_of(problem: Problem) -> UserFunctions | None:
    return problem.epilogue.functions if isinstance(problem.epilogue, _DefinedEpilogue) else None


@lru_cache(maxsize=256)
def _defined(expr: str, functions: UserFunctions | None) -> Epilogue:
    if not functions:
        raise InputError(
            f"the epilogue {shortened(expr, 100)} calls a function of your own; "
            "give its code with --functions FILE, or in Python with functions="
        )
    epilogue = _DefinedEpilogue(expr=expr, functions=functions)
    where = functions.path or "functions"
    for call in (node for node in epilogue.tree.walk() if isinstance(node, UserCall)):
        if call.name not in dict(functions.twins):
            raise InputError(printable(f"{where}: has no Python function {call.name}, the twin of {call.op}"))
        try:
            functions.call(call.name, *[_TRIAL_VALUES] * len(call.args))
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            raise InputError(printable(f"{where}: the twin of {call} fails on NumPy arrays: {failure}")) from None
    return epilogue
