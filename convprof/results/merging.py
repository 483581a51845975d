"""Several runs as one, such as the shards of a sweep."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from convprof.errors import InputError
from convprof.results.agreement import joined, machine_changes, setting_changes
from convprof.results.case import Case
from convprof.results.header import Header, Machine
from convprof.results.run_file import streamed_run
from convprof.text import notice

_Key = tuple[str, str, str]  # device model, problem id, kernel


def merged_header(headers: Mapping[Path, Header]) -> Header:
    """Refuses runs whose numbers mean different things, and tells what one header cannot say of the others."""
    machines: dict[str, tuple[Path, Machine]] = {}
    earlier: dict[Path, Header] = {}
    for path, header in headers.items():
        for other, known in earlier.items():
            if changes := setting_changes(known, header):
                raise InputError(
                    f"cannot merge {other} and {path}: {'; '.join(changes)}. convprof show and report take several runs"
                )
        earlier[path] = header
        for machine in header.machines:
            first, known_machine = machines.setdefault(machine.device, (path, machine))
            if changes := machine_changes(known_machine, machine):
                notice(f"warning: from {first} to {path}, {'; '.join(changes)}; the header keeps those of {first}")
    shards = {header.shard for header in headers.values() if header.shard}
    for count in sorted({int(text) for each in shards if (text := each.partition("/")[2]).isdecimal()}):
        if lacking := [
            shard for index in range(1, min(count, 10**6) + 1) if (shard := f"{index}/{count}") not in shards
        ]:
            notice(f"warning: the runs lack shard {', '.join(lacking[:10])}{', ...' if len(lacking) > 10 else ''}")
    return replace(joined(list(headers.values())), shard=None)


def choose_sources(paths: list[Path]) -> dict[_Key, Path]:
    """A kernel's cases on a problem come from one run: the one with the most, then the one named first."""
    best: dict[_Key, tuple[int, Path]] = {}
    doubled: set[_Key] = set()
    for path in paths:
        with streamed_run(path) as (_, cases):
            counts = Counter(map(_key, cases))
        doubled.update(key for key in counts if key in best)
        best.update((key, (count, path)) for key, count in counts.items() if key not in best or count > best[key][0])
    if doubled:
        notice(f"kernel results that are in more than one run: {len(doubled):,}; each is taken from the most complete")
    origins = Counter(problem for problem, _ in {(key[:2], path) for key, (_, path) in best.items()})
    if mixed := sum(count > 1 for count in origins.values()):
        notice(f"warning: problems whose kernels come from several runs, and were not timed together: {mixed:,}")
    return {key: path for key, (_, path) in best.items()}


def chosen_cases(path: Path, sources: Mapping[_Key, Path]) -> Iterator[Case]:
    with streamed_run(path) as (_, cases):
        yield from (case for case in cases if sources.get(_key(case)) == path)


def _key(case: Case) -> _Key:
    return case.device, case.id, case.kernel
