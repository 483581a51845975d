"""The GPU work inside each call: as rows, and as remarks on what may slow it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

from convprof.report.case_rows import chosen, config_text, launch_row
from convprof.report.export import filled_columns
from convprof.report.labels import problem_labels
from convprof.results.case import Case
from convprof.results.measurement import kernel_results
from convprof.results.run_file import Run

LAUNCH_COLUMNS = (
    *("run", "device", "problem", "id", "kernel", "config", "launch"),
    *("name", "grid", "block", "registers", "shared_bytes", "local_bytes"),
)
_BRIEF_HEADINGS = {"registers": "registers", "shared_bytes": "shared bytes", "local_bytes": "local bytes"}


def launch_rows(runs: Sequence[Run], every_config: bool) -> Iterator[dict[str, Any]]:
    """A row for each launch, for programs. `launch` counts from 1 within its case."""
    for run in runs:
        labels = problem_labels(run.cases)
        for _, measurement in chosen(kernel_results(run.cases), every_config):
            case = measurement.case
            about = {"run": str(run.path), "device": case.device, "problem": labels[case.id], "id": case.id}
            for number, launch in enumerate(case.launches, 1):
                yield {**about, "kernel": case.kernel, "config": dict(case.config), "launch": number} | launch_row(
                    launch
                )


def brief_launch_rows(runs: Sequence[Run], every_config: bool) -> tuple[list[str], list[dict[str, Any]]]:
    """Columns and rows for people. The name comes last, as a library's can fill several lines."""
    rows = [
        {
            "run": row["run"] if len(runs) > 1 else None,
            "problem": row["problem"],
            "kernel": row["kernel"],
            "config": (config_text(row["config"]) or None) if every_config else None,
            "launch": row["launch"],
            **{key: "x".join(map(str, row[key])) or None for key in ("grid", "block")},
            **{heading: row[key] for key, heading in _BRIEF_HEADINGS.items()},
            "name": row["name"],
        }
        for row in launch_rows(runs, every_config)
    ]
    return filled_columns(rows, ("problem", "kernel", "launch", "name")), rows


def launch_remarks(bests: Sequence[Case], labels: Mapping[str, str], sm_count: int | None) -> Iterator[str]:
    """At most three lines for a kernel, however many problems it ran."""
    by_kernel: dict[str, list[Case]] = {}
    for case in bests:
        if case.launches:
            by_kernel.setdefault(case.kernel, []).append(case)

    def remark(cases: Sequence[Case], measure: Callable[[Case], int], text: str) -> Iterator[str]:
        if found := [(case, number) for case in cases if (number := measure(case))]:
            first, numbers = found[0][0], [number for _, number in found]
            span = " to ".join(f"{number:,}" for number in sorted({min(numbers), max(numbers)}))
            others = f" and {len(found) - 1:,} more" if len(found) > 1 else ""
            yield f"{first.kernel}  {labels[first.id]}{others}  {text.format(span)}"

    for cases in by_kernel.values():
        yield from remark(cases, _several_launches, "note: {} launches a call; convprof show --launches lists them")
        yield from remark(cases, _local_bytes, "warning: spills {} bytes a thread to local memory; try a smaller tile")
        yield from remark(
            cases,
            lambda case: blocks if (blocks := _most_blocks(case)) < (sm_count or 0) else 0,
            f"warning: a grid of {{}} leaves some of the {sm_count} SMs idle; try a smaller tile or a larger n",
        )


def _several_launches(case: Case) -> int:
    return len(case.launches) if len(case.launches) > 1 else 0


def _local_bytes(case: Case) -> int:
    return max(0, *(launch.local_bytes or 0 for launch in case.launches))


def _most_blocks(case: Case) -> int:
    """A small launch beside a large one, such as a conversion of the filters, is no fault."""
    return max(0, *(prod(launch.grid[:3]) if launch.grid else 0 for launch in case.launches))
