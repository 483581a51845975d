"""The profiles of `convprof profile`, side by side for people and as rows for programs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields
from functools import partial
from typing import Any, TextIO

from convprof.analysis.bottlenecks import Counters, Profile, Span, bottleneck
from convprof.analysis.causes import short_name
from convprof.analysis.rates import roofline_share, tflops
from convprof.report.layer import problem_heading
from convprof.report.rows import config_text
from convprof.report.tables import figure, write_markdown, write_paragraph, write_table
from convprof.store.case import as_typed

_OF_CASE = ("name", "id", "device", "kernel", "config", "time_us", "launches_us", "least_bytes")
_OF_LAUNCH = ("launch", "function", "launch_us", "overlap_us", *(each.name for each in fields(Counters)))
COLUMNS = (*_OF_CASE, "limited_by", "verdict", "missing", *_OF_LAUNCH)
_LONGEST_NAME = 36


def profile_rows(profile: Profile) -> Iterator[dict[str, Any]]:
    """One for each launch, or a single one if the launches are not known."""
    case, limit = profile.case, bottleneck(profile)
    about: list[Any] = [case.problem.name, case.id, case.device, case.kernel, dict(case.config), case.time_us]
    about += [profile.launches_us, case.problem.bytes, limit and limit.kind, limit and limit.text, profile.missing]
    for index, span in enumerate(profile.spans, 1):
        values = [index, span.name, span.time_us, span.overlap_us, *asdict(span.counters or Counters()).values()]
        yield dict(zip(COLUMNS, about + values, strict=True))
    if not profile.spans:
        yield dict(zip(COLUMNS, about + [None] * len(_OF_LAUNCH), strict=True))


def write_profiles(profiles: Sequence[Profile], markdown: bool, stream: TextIO) -> None:
    """Those of one problem."""
    say = partial(write_paragraph, markdown, stream)
    labelled = dict(zip(_labels(profiles), profiles, strict=True))
    say(problem_heading(profiles[0].case.problem), heading=True)
    say(profiles[0].case.device)
    for label, profile in labelled.items():
        if limit := bottleneck(profile):
            say(f"{label} is limited by {limit.text}.")
    cells = {label: dict(_cells(profile)) for label, profile in labelled.items()}
    most = max(len(profile.spans) for profile in profiles)
    headings = [*_ABOVE, *(f"launch {index}" for index in range(1, most + 1)), *_BELOW]
    rows = [{"": heading} | {label: each.get(heading) for label, each in cells.items()} for heading in headings]
    stream.write("" if markdown else "\n")
    (write_markdown if markdown else write_table)(
        ["", *cells], [row for row in rows if any([*row.values()][1:])], stream
    )
    stream.write("\n")
    for label, profile in labelled.items():
        if (config := config_text(profile.case.config)) not in label:
            say(f"{label}: {config}")
        for warning in profile.case.warnings:
            say(f"warning: {label}: {warning}")
    for text in dict.fromkeys(text for profile in profiles for text in profile.missing):
        lacking = [label for label, profile in labelled.items() if text in profile.missing]
        say(text if len(lacking) == len(labelled) else f"{', '.join(lacking)}: {text}")


def _labels(profiles: Sequence[Profile]) -> Iterator[str]:
    """A kernel's name, with the keys that tell its configs apart."""
    for profile in profiles:
        case = profile.case
        others = [each.case.config for each in profiles if each.case.kernel == case.kernel]
        keys = [key for key, value in case.config.items() if any(other.get(key) != value for other in others)]
        yield " ".join([case.kernel, *(f"{key}={as_typed(case.config[key])}" for key in keys)])


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _occupancy(counters: Counters) -> str | None:
    if counters.occupancy is None or counters.possible_occupancy is None:
        return None
    return f"{counters.occupancy:.0%} of a possible {counters.possible_occupancy:.0%}"


def _stall(place: int) -> Callable[[Counters], str | None]:
    return lambda counters: next((f"{name} {share:.0%}" for name, share in [*counters.stalls.items()][place:]), None)


_OF_LONGEST: dict[str, Callable[[Counters], str | None]] = {
    "  tensor pipe busy": lambda counters: _percent(counters.tensor_pipe),
    "  DRAM busy": lambda counters: _percent(counters.dram),
    "  L2 busy": lambda counters: _percent(counters.l2),
    "  L1 and shared busy": lambda counters: _percent(counters.l1),
    "  issue slots used": lambda counters: _percent(counters.issue),
    "  occupancy": _occupancy,
    "  waves": lambda counters: None if counters.waves is None else f"{counters.waves:,.2f}",
    "  SMs idle": lambda counters: _percent(counters.idle_sms),
    "  bank conflicts": lambda counters: _percent(counters.bank_conflicts),
    **{f"  stall {place + 1}": _stall(place) for place in range(3)},
}
_ABOVE = ("call", "rate")
_BELOW = ("all launches", "DRAM traffic", "L2 traffic", "longest launch", *_OF_LONGEST)


def _cells(profile: Profile) -> Iterator[tuple[str, str | None]]:
    case, time_us = profile.case, profile.case.time_us or 0.0
    roof = roofline_share(case.floor_us, time_us)
    yield "call", f"{figure(time_us)} µs"
    yield (
        "rate",
        f"{figure(tflops(case.problem.flops, time_us) or 0)} TFLOP/s" + (f", {roof:.0%} of roof" if roof else ""),
    )
    for index, span in enumerate(profile.spans, 1):
        yield f"launch {index}", _launch_text(span)
    if len(profile.spans) > 1 and profile.launches_us:
        yield "all launches", f"{figure(profile.launches_us)} µs"
    for heading, name in (("DRAM traffic", "dram_bytes"), ("L2 traffic", "l2_bytes")):
        if (moved := profile.traffic_bytes(name)) is not None:
            yield heading, f"{figure(moved / 1e6)} MB, {moved / case.problem.bytes:,.2f}× the least"
    if (main := profile.main) and main.counters:
        yield "longest launch", f"launch {profile.spans.index(main) + 1}"
        yield from ((heading, cell(main.counters)) for heading, cell in _OF_LONGEST.items())


def _launch_text(span: Span) -> str:
    name = short_name(span.name)
    name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
    return name if span.time_us is None else f"{figure(span.own_us)} µs {name}"
