"""The advice of `explain`, for people and as rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TextIO

from convprof.analysis.advice import Explanation, Option, is_clearly_faster
from convprof.analysis.best import rankings
from convprof.analysis.causes import causes
from convprof.analysis.rates import roofline_share, tflops
from convprof.problems.inline import to_inline
from convprof.report.problems import problem_labels
from convprof.report.remarks import remarks
from convprof.report.rows import config_text
from convprof.report.tables import figure, filled_columns, write_markdown, write_paragraph, write_table
from convprof.store.header import Machine

COLUMNS = (
    *("name", "id", "device", "change", "advised", "problem", "kernel", "config"),
    *("time_us", "base_us", "saved_us", "saved_share", "roofline_share", "costs", "causes"),
)
_PHRASES = {"layout copy": "a layout copy", "last wave": "its last wave", "no tensor cores": "using no tensor cores"}


def explanation_rows(explanation: Explanation, machine: Machine) -> Iterator[dict[str, Any]]:
    """The problem as given, then the advice in its order, then what does not pay."""
    if not (given := explanation.given):
        return
    for option in (given, *explanation.advised, *explanation.others):
        case, saved_us = option.case, given.time_us - option.time_us
        yield {
            "name": given.case.problem.name,
            "id": given.case.id,
            "device": case.device,
            "change": _change(option) or None,
            "advised": option in explanation.advised,
            "problem": to_inline(case.problem),
            "kernel": case.kernel,
            "config": dict(case.config),
            "time_us": option.time_us,
            "base_us": given.time_us,
            "saved_us": saved_us,
            "saved_share": saved_us / given.time_us,
            "roofline_share": roofline_share(case.floor_us, option.time_us),
            "costs": [change.cost for change in option.changes],
            "causes": [{"kind": cause.kind, "text": cause.text} for cause in causes(case, machine)],
        }


def write_explanation(
    explanation: Explanation, threshold_percent: float, machine: Machine, markdown: bool, stream: TextIO
) -> None:
    say = partial(write_paragraph, markdown, stream)
    problem, device = explanation.cases[0].problem, explanation.cases[0].device
    say(f"{problem.name} on {device}: {problem.op} {problem.dtype} {problem.layout}", heading=True)
    if given := explanation.given:
        say(_as_given(given))
        for line in _why_slow(given, machine):
            say(line)
        if rows := [_brief(row) for row in explanation_rows(explanation, machine) if row["advised"]]:
            stream.write("" if markdown else "\n")
            (write_markdown if markdown else write_table)(filled_columns(rows), rows, stream, right=["saves"])
            stream.write("\n")
        else:
            least_us = given.time_us * (1 - threshold_percent / 100)
            is_noisy = any(
                each.time_us <= least_us and not is_clearly_faster(each, given, 0) for each in explanation.others
            )
            verdict = "Too noisy to tell" if is_noisy else "Nothing to gain"
            say(f"{verdict}: no alternative is clearly {threshold_percent:g}% faster.")
        if explanation.others:
            tried = (_not_advised(each, given) for each in explanation.others)
            say(f"Not worth the change: {'; '.join(tried)}")
        if explanation.untimed:
            say(f"No kernel ran: {'; '.join(' '.join(change.settings) for change in explanation.untimed)}")
    else:
        say("No time to start from: the base kernel did not pass on this problem.")
    for line in explanation_remarks(explanation, machine):
        say(line)


def explanation_remarks(explanation: Explanation, machine: Machine) -> Sequence[str]:
    """The remarks that `run` would print for the problem as given, and the failures of its alternatives."""
    cases = explanation.cases
    failed = {case.id for case in cases if case.status.failed}
    shown = [case for case in cases if case.id == cases[0].id or case.id in failed]
    return remarks(rankings(shown), problem_labels(shown), machine, verbose=False)


def _as_given(given: Option) -> str:
    case, rate = given.case, tflops(given.case.problem.flops, given.time_us)
    text = f"As given: {figure(given.time_us)} µs on {_kernel(given)}, {figure(rate or 0)} TFLOP/s"
    if share := roofline_share(case.floor_us, given.time_us):
        text += f", {share:.0%} of its {case.limit} roofline"
    return text


def _why_slow(given: Option, machine: Machine) -> list[str]:
    found = [f"Slowed by {_PHRASES.get(each.kind, each.kind)}: {each.text}." for each in causes(given.case, machine)]
    if not found and given.case.launches:
        return ["Its launches show no costly layout copy, unfilled wave or padding."]
    return found


def _not_advised(option: Option, given: Option) -> str:
    noise = ", within the noise" if option.time_us < given.time_us and not is_clearly_faster(option, given, 0) else ""
    return f"{_change(option)} ({figure(option.time_us)} µs{noise})"


def _kernel(option: Option) -> str:
    return f"{option.case.kernel} {config_text(option.case.config)}".strip()


def _change(option: Option) -> str:
    settings = " ".join(setting for change in option.changes for setting in change.settings)
    return " ".join(filter(None, [settings, f"on {_kernel(option)}" if option.other_kernel else ""]))


def _brief(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "change": row["change"],
        "µs": row["time_us"],
        "saves µs": row["saved_us"],
        "saves": f"{row['saved_share']:.0%}",
        "but": "; ".join(row["costs"]) or None,
    }
