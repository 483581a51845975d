"""A comparison as a table, Markdown, JSON, CSV or JUnit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TextIO

from convprof.report.case_rows import config_text
from convprof.report.export import bold, markdown_text, write_csv, write_json, write_markdown, write_table
from convprof.report.junit import JUnitTest, write_junit
from convprof.results.verdicts import Comparison, Judgement, Verdict
from convprof.text import notice, printable

COLUMNS = (
    *("name", "id", "kernel", "base_kernel", "base_device", "new_device", "base_config", "new_config"),
    *("base_status", "new_status", "base_us", "new_us", "ratio", "ratio_low", "ratio_high", "verdict", "reason"),
    *("threshold_percent", "processes"),
)
_MOST_UNCHANGED = 100  # rows for people
_MOST_MARKDOWN_ROWS = 200  # GitHub refuses a comment of over 65,536 characters
_MOST_REMARKS = 5


def write_comparison(comparison: Comparison, output_format: str, strict: bool, stream: TextIO) -> None:
    """With JSON and CSV, the words for people go to stderr."""
    before, after = _preamble(comparison), _remarks(comparison)
    headline = _headline(comparison, strict)
    if output_format in ("json", "csv"):
        notice("\n".join(map(printable, [*before, *after, headline])))
        rows = map(_row, comparison.judgements)
        if output_format == "json":
            write_json(rows, stream)
        else:
            write_csv(COLUMNS, rows, stream)
        return
    shown = _shown(comparison.judgements)[: _MOST_MARKDOWN_ROWS if output_format == "markdown" else None]
    if left_out := len(comparison.judgements) - len(shown):
        after.insert(0, f"{left_out:,} more, none worse than these, are not shown; --format csv lists all.")
    brief = [_brief_row(judgement) for judgement in shown]
    columns = [column for column in (brief[0] if brief else ()) if any(row[column] for row in brief)]
    if output_format == "markdown":
        stream.writelines(f"{markdown_text(printable(line))}\n\n" for line in before)
        stream.write(f"**{headline}**\n\n")
        if brief:
            write_markdown(columns, brief, stream, right=("change", "interval"))
        stream.writelines(f"\n{markdown_text(printable(line.strip()))}\n" for line in after)
        return
    stream.writelines(f"{printable(line)}\n" for line in [*before, *([""] if before else [])])
    if brief:
        write_table(columns, brief, stream, right=("change", "interval"))
        stream.write("\n")
    stream.writelines(f"{printable(line)}\n" for line in after)
    stream.write(bold(headline, stream) + "\n")


def write_comparison_junit(comparison: Comparison, suite_name: str, strict: bool, path: Path) -> None:
    tests = []
    for judgement in comparison.judgements:
        verdict, entry = judgement.verdict, judgement.subject
        outcome: Literal["passed", "failure", "skipped"] = "skipped"
        if comparison.fails(verdict, strict):
            outcome = "failure"
        elif verdict in (Verdict.UNCHANGED, Verdict.IMPROVED, Verdict.ADDED):
            outcome = "passed"
        facts = "; ".join(filter(None, (_change(judgement), _interval(judgement), _note(judgement))))
        message = f"{verdict}: {facts}" if facts else verdict.value
        text = "\n".join(filter(None, (message, judgement.detail)))
        tests.append(JUnitTest(entry.kernel, entry.label, outcome, message, text, _times_us(judgement)[1]))
    write_junit(suite_name, tests, path)


def _preamble(comparison: Comparison) -> list[str]:
    lines = []
    if comparison.unlike:
        lines.append(f"This is a comparison, not a check, so only broken cases fail ({'; '.join(comparison.unlike)}).")
    if comparison.differences:
        lines.append(f"Between base and new: {'; '.join(comparison.differences)}.")
    return lines


def _remarks(comparison: Comparison) -> list[str]:
    warnings = Counter(
        (side, warning)
        for judgement in comparison.judgements
        for side, entry in (("base", judgement.base), ("new", judgement.new))
        if entry
        for warning in entry.warnings
    )
    lines = [*comparison.notes]
    lines += [f"warning, {number:,} in {side}: {text}" for (side, text), number in warnings.most_common(_MOST_REMARKS)]
    for judgement in [each for each in comparison.judgements if each.detail][:_MOST_REMARKS]:
        lines.append(f"Broken: {judgement.subject.kernel} on {judgement.subject.label}")
        lines += (f"  {line.expandtabs()}" for line in (judgement.detail or "").splitlines())
    return lines


def _headline(comparison: Comparison, strict: bool) -> str:
    tally = Counter(judgement.verdict for judgement in comparison.judgements)
    counts = ", ".join(f"{tally[verdict]:,} {verdict}" for verdict in Verdict if tally[verdict])
    return f"{comparison.outcome(strict)[1].capitalize()}: {counts or 'no cases'}"


def _shown(judgements: Sequence[Judgement]) -> Sequence[Judgement]:
    return judgements[: sum(each.verdict is not Verdict.UNCHANGED for each in judgements) + _MOST_UNCHANGED]


def _times_us(judgement: Judgement) -> tuple[float | None, float | None]:
    if judgement.estimate:
        return judgement.estimate.base_us, judgement.estimate.new_us
    return judgement.base.time_us if judgement.base else None, judgement.new.time_us if judgement.new else None


def _row(judgement: Judgement) -> dict[str, Any]:
    base, new, entry, estimate = judgement.base, judgement.new, judgement.subject, judgement.estimate
    base_us, new_us = _times_us(judgement)
    return {
        "name": entry.name,
        "id": entry.id,
        "kernel": entry.kernel,
        "base_kernel": base and base.kernel,
        "base_device": base and base.device,
        "new_device": new and new.device,
        "base_config": base and base.config,
        "new_config": new and new.config,
        "base_status": base and base.status,
        "new_status": new and new.status,
        "base_us": base_us,
        "new_us": new_us,
        "ratio": estimate and estimate.ratio,
        "ratio_low": estimate and estimate.low,
        "ratio_high": estimate and estimate.high,
        "verdict": judgement.verdict,
        "reason": judgement.reason,
        "threshold_percent": judgement.threshold_percent,
        "processes": judgement.processes,
    }


def _brief_row(judgement: Judgement) -> dict[str, Any]:
    base, entry = judgement.base, judgement.subject
    base_us, new_us = _times_us(judgement)
    renamed = base and entry.kernel not in (base.kernel, base.kernel.removesuffix("@base"))
    return {
        "verdict": judgement.verdict.value,
        "problem": entry.label,
        "kernel": f"{base.kernel} → {entry.kernel}" if base and renamed else entry.kernel,
        "base µs": base_us,
        "new µs": new_us,
        "change": _change(judgement),
        "interval": _interval(judgement),
        "processes": judgement.processes if judgement.processes != 1 else None,
        "note": _note(judgement),
    }


def _change(judgement: Judgement) -> str:
    return _percent(judgement.estimate.ratio) if judgement.estimate else ""


def _interval(judgement: Judgement) -> str:
    estimate = judgement.estimate
    if not estimate or estimate.low is None or estimate.high is None:
        return ""
    return f"{_percent(estimate.low)} to {_percent(estimate.high)}"


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+z.1%}" if ratio < 10 else f"{ratio:.3g}×"


def _note(judgement: Judgement) -> str:
    return "; ".join(filter(None, (judgement.reason, ", ".join(_config_changes(judgement)))))


def _config_changes(judgement: Judgement) -> Iterator[str]:
    base, new = judgement.base, judgement.new
    if not (judgement.estimate and base and new) or base.config == new.config:
        return
    if base.config.keys() != new.config.keys():
        yield f"config {config_text(base.config) or 'none'} → {config_text(new.config) or 'none'}"
        return
    for key, value in base.config.items():
        if value != new.config[key]:
            yield f"{config_text({key: value})}→{config_text({'': new.config[key]})[1:]}"
