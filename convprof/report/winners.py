"""The winners of a tuning table, as rows."""

from collections.abc import Sequence
from typing import Any, TextIO

from convprof.report.case_rows import config_text
from convprof.report.export import filled_columns, write_csv, write_json, write_markdown, write_table
from convprof.report.labels import labels_by_id
from convprof.report.problem_rows import ANY_PROBLEM, problem_row
from convprof.results.rates import tflops
from convprof.results.tuning_table import Winner

_KEYS = ("device", "libraries", "kernel", "source_hash", "config", "time_us", "workspace_bytes", "created")
_BRIEF = ("problem", "device", "kernel", "µs", "TFLOP/s", "workspace", "config", "libraries")


def write_winners(winners: Sequence[Winner], output_format: str, stream: TextIO) -> None:
    rows = (problem_row(winner.problem) | {key: getattr(winner, key) for key in _KEYS} for winner in winners)
    if output_format == "json":
        write_json(rows, stream)
    elif output_format == "csv":
        write_csv([*problem_row(ANY_PROBLEM), *_KEYS], rows, stream)
    else:
        write = write_markdown if output_format == "markdown" else write_table
        write(*_brief_rows(winners), stream)


def _brief_rows(winners: Sequence[Winner]) -> tuple[list[str], list[dict[str, Any]]]:
    """Libraries are shown only where they tell two rows apart."""
    labels = labels_by_id((winner.problem.id, winner.problem) for winner in winners)
    repeats = len({(winner.device, winner.problem.id) for winner in winners}) < len(winners)
    rows = [
        {
            "problem": labels[winner.problem.id],
            "device": winner.device,
            "kernel": winner.kernel,
            "µs": winner.time_us,
            "TFLOP/s": tflops(winner.problem.flops, winner.time_us),
            "workspace": winner.workspace_bytes or None,
            "config": config_text(winner.config) or None,
            "libraries": config_text(winner.libraries) if repeats else None,
        }
        for winner in winners
    ]
    return filled_columns(rows, _BRIEF), rows
