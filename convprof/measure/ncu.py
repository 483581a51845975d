"""Nsight Compute's command line, and the counters in its report."""

import csv
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import StringIO
from math import isfinite
from pathlib import Path

from convprof.analysis.bottlenecks import Counters

_OF_PEAK = "pct_of_peak_sustained_elapsed"
_PERCENTAGES = {
    "tensor_pipe": f"sm__pipe_tensor_cycles_active.avg.{_OF_PEAK}",
    "dram": f"gpu__dram_throughput.avg.{_OF_PEAK}",
    "l2": f"lts__throughput.avg.{_OF_PEAK}",
    "l1": f"l1tex__throughput.avg.{_OF_PEAK}",
    "shared": f"l1tex__data_pipe_lsu_wavefronts_mem_shared.sum.{_OF_PEAK}",
    "issue": f"sm__issue_active.avg.{_OF_PEAK}",
    "fp64_pipe": f"sm__pipe_fp64_cycles_active.avg.{_OF_PEAK}",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "possible_occupancy": "sm__maximum_warps_per_active_cycle_pct",
}
_AMOUNTS = {
    "dram_bytes": "dram__bytes.sum",
    "l2_bytes": "lts__t_bytes.sum",
    "waves": "launch__waves_per_multiprocessor",
}
_ACTIVE = ("sm__cycles_active.avg", "sm__cycles_active.max")
_CONFLICTS = ("l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum", "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum")
_STALL = re.compile(r"smsp__average_warps_issue_stalled_(?!selected)(\w+)_per_issue_active\.ratio")
_TOP_STALLS = 3
_SECTIONS = ("SpeedOfLight", "LaunchStats", "Occupancy", "WarpStateStats")
_RANGE = re.compile(r"convprof_[0-9a-f]{12}")


def command(program: str, report: Path, log: Path, is_cold: bool, is_full: bool) -> list[str]:
    """A full report has every section, for reading in Nsight Compute itself."""
    metrics = (*_PERCENTAGES.values(), *_AMOUNTS.values(), *_ACTIVE, *_CONFLICTS)
    return [
        program,
        "--clock-control=none",
        f"--cache-control={'all' if is_cold else 'none'}",
        "--profile-from-start=off",
        "--nvtx",
        *(["--set=full"] if is_full else [f"--section={name}" for name in _SECTIONS]),
        f"--metrics={','.join(metrics)}",
        f"--export={report}",
        "--force-overwrite",
        f"--log-file={log}",
    ]


def first_error(log: str) -> str | None:
    if "ERR_NVGPUCTRPERM" in log:
        return "this user may not read the GPU's counters; see https://developer.nvidia.com/ERR_NVGPUCTRPERM"
    found = re.search(r"^==ERROR== (.+)", log, re.MULTILINE)
    return found and f"ncu failed: {found[1][:200]}"


def table_of(program: str, report: Path) -> str:
    arguments = [program, f"--import={report}", "--csv", "--page=raw", "--print-units=base"]
    return subprocess.run(arguments, capture_output=True, text=True, errors="replace").stdout


def launches_in(table: str) -> Iterator[tuple[str | None, str, Counters]]:
    """Each launch's NVTX range, name and counters, from the raw page of a report as CSV."""
    for row in csv.DictReader(StringIO(table[table.find('"ID"') :])):
        if row.get("ID"):  # the row without one holds the units
            label = _RANGE.search(" ".join(map(str, row.values())))
            yield label and label[0], row["Kernel Name"].removeprefix("void "), _counters(_numbers(row))


def _numbers(row: Mapping[str, str]) -> dict[str, float]:
    """A metric that the GPU lacks is `n/a`, and is left out."""
    numbers = {}
    for name, text in row.items():
        with suppress(ValueError, AttributeError):
            if isfinite(number := float(text.replace(",", ""))):
                numbers[name] = number
    return numbers


def _counters(numbers: Mapping[str, float]) -> Counters:
    def share(part: str, whole: str) -> float | None:
        return min(1.0, numbers[part] / (numbers[whole] or 1)) if {part, whole} <= numbers.keys() else None

    stalls = {found[1]: number for name, number in numbers.items() if (found := _STALL.fullmatch(name))}
    active, total = share(*_ACTIVE), sum(stalls.values()) + 1  # one warp issues for each of these ratios
    return Counters(
        **{key: numbers[name] / 100 for key, name in _PERCENTAGES.items() if name in numbers},
        **{key: numbers[name] for key, name in _AMOUNTS.items() if name in numbers},
        idle_sms=active and 1 - active,
        bank_conflicts=share(*_CONFLICTS),
        stalls={name: stalls[name] / total for name in sorted(stalls, key=lambda name: -stalls[name])[:_TOP_STALLS]},
    )
