"""Runs from Python, as pandas DataFrames."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from math import isfinite
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import pandas as pd

from convprof.api.dispatch import AnyPath, Kernels, text, texts
from convprof.errors import InputError
from convprof.kernel.catalog import select
from convprof.measure.runner import Plan, Runner, RunProgress, make_header
from convprof.measure.supervisor import Supervisor, check_pins, introduce
from convprof.problems.functions import read_functions
from convprof.problems.sources import Selection
from convprof.report.frames import case_frame
from convprof.store.case import as_typed
from convprof.store.header import Settings
from convprof.store.run_file import CaseIndex, RunWriter, read_run
from convprof.text import notice


def load_run(*paths: AnyPath, every_config: bool = False) -> pd.DataFrame:
    """The rows of `convprof show --format json`: each kernel's best config on each problem, or every config."""
    return case_frame([read_run(Path(path)) for path in texts(paths)], every_config)


def run(
    *sources: AnyPath,
    set: Mapping[str, object] | None = None,
    match: str | Sequence[str] = (),
    kernels: Kernels = (),
    functions: AnyPath | None = None,
    device: str = "auto",
    tune: Literal["off", "quick", "full"] = "quick",
    config: Mapping[str, object] | None = None,
    cache: Literal["cold", "warm"] = "cold",
    sustained: bool = False,
    check_only: bool = False,
    seed: int = 0,
    repeat: int = 1,
    timeout: float = 120,
    output: AnyPath | None = None,
    every_config: bool = False,
) -> pd.DataFrame:
    """`convprof run`, with the rows of `load_run` as its result. A failed case is a row, not an exception.

    In `set`, a list sweeps and a tuple holds axes. With `output`, a new file, the run is also kept.
    """
    for name, value, fits in (
        ("tune", tune, tune in ("off", "quick", "full")),
        ("cache", cache, cache in ("cold", "warm")),
        ("seed", seed, type(seed) is int and 0 <= seed <= 2**53),
        ("repeat", repeat, type(repeat) is int and repeat >= 1),
        ("timeout", timeout, isinstance(timeout, int | float) and isfinite(timeout) and timeout > 0),
    ):
        if not fits:
            raise InputError(f"{name}={value!r} is not a value that --{name} takes; see convprof run --help")
    for name, pairs in (("set", set), ("config", config)):
        if not isinstance(pairs or {}, Mapping):
            raise InputError(f"{name}={pairs!r}: expected a dict of keys and their values")
    if output is not None and Path(text(output)).exists():
        raise InputError(f"{output} exists; choose another output, or remove it")
    overrides = [f"{key}={_override(value)}" for key, value in (set or {}).items()]
    functions = None if functions is None else text(functions)
    selection = Selection(texts(sources), overrides, texts(match), functions=read_functions(functions))
    problems, refs = selection.problems(), select(texts(kernels))
    pinned = {key: as_typed(value) for key, value in (config or {}).items()}
    settings = Settings(seed, tune, pinned, cache, bool(sustained), bool(check_only))
    options = asdict(settings) | {"device": device, "repeat": repeat, "set": overrides, "match": texts(match)}
    options |= {"kernel": texts(kernels), "config": ["=".join(pin) for pin in pinned.items()], "pinned": []}
    options["functions"] = functions or False
    with TemporaryDirectory(prefix="convprof-") as scratch, closing(CaseIndex()) as index:
        path = Path(scratch, "run.jsonl") if output is None else Path(output)
        with Supervisor(device, refs, timeout) as supervisor:
            introduce(supervisor, device)
            if not supervisor.kernels:
                raise InputError(f"none of those kernels can run on {supervisor.machine.device}")
            try:
                check_pins([supervisor], problems, settings)
            except InputError as error:
                notice(str(error))
            header = make_header(supervisor, settings, selection.functions, ["run", *texts(sources), *_flags(options)])
            with RunWriter.create(path, header) as writer:
                Runner(
                    supervisor, Plan(problems, settings, repeat, RunProgress(writer, index), lambda name: None)
                ).run_all()
        frame = load_run(path, every_config=every_config)
    return frame if output is not None else frame.assign(run=pd.Series(dtype="str"))


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    """The flags of the equivalent command, for the run's header."""
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            if value is not False:
                yield f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")


def _override(value: object, inner: bool = False) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_override(each, True)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple | range):
        items = ",".join(_override(each, True) for each in value)
        return f"[{items}]" if inner or isinstance(value, tuple) else items
    return str(value)
