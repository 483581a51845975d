"""Runs as pandas DataFrames, whose column types do not depend on what the runs hold."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from convprof.analysis.best import KernelResult, Measurement, kernel_results
from convprof.analysis.rates import gbps, tflops
from convprof.report.rows import case_columns, case_rows
from convprof.store.case import Conditions, config_key
from convprof.store.run_file import Run

_COLUMNS = {
    "str": "run created device name id op dtype out_dtype layout kernel config status reason timer cache limit",
    "bool": "sustained transposed peer default best",
    "Int64": "run_index n c k groups count flops bytes workspace_bytes sm_clock_mhz",
    "object": "size filter stride dilation pad output_pad",
    "float64": "time_us search_us prepare_us floor_us tflops gbps",
}
_MORE_COLUMNS = {
    "str": "pays_against imported_verdict detail dynamic statistics",
    "bool": "filter_scale imported",
    "Int64": "pays_after_calls failed_configs other_processes",
    "float64": (
        "roofline_share measured_floor_us measured_share default_time_us error_share relative_error error_bias power_w"
    ),
    "object": "config",
}
_RUN_TYPES = {name: kind for kind, names in _COLUMNS.items() for name in names.split()}
_CASE_TYPES = _RUN_TYPES | {name: kind for kind, names in _MORE_COLUMNS.items() for name in names.split()}
_OF_PROBLEM = (
    *("name", "op", "dtype", "out_dtype", "layout", "transposed", "n", "c", "k", "groups", "count", "flops", "bytes"),
    *_COLUMNS["object"].split(),
)
_OF_CASE = (
    *("device", "id", "kernel", "reason", "timer", "cache", "limit", "peer", "default"),
    *("workspace_bytes", "search_us", "prepare_us", "floor_us"),
)


def case_frame(runs: Sequence[Run], every_config: bool) -> pd.DataFrame:
    """The rows of `convprof show --format json`, whose values are JSON's lists and dicts."""
    rows = [row for run in runs for row in case_rows(run, every_config)]
    return _frame(rows, {name: _CASE_TYPES.get(name, "object") for name in case_columns()})


def run_frame(runs: Iterable[Run]) -> pd.DataFrame:
    """A row for each config of each kernel on each problem of each run, with repeats merged.

    Its values are hashable, so rows can be grouped by any column.
    `time_us` is NaN unless the case is ok and timed. `best` marks a kernel's fastest ok config.
    """
    rows = []
    for index, run in enumerate(runs):
        header = run.header
        about = {"run": str(run.path), "run_index": index, "created": header.created}
        about["sustained"] = header.settings.sustained
        for result in kernel_results(run.cases):
            shared = about | {name: getattr(result.best.case.problem, name) for name in _OF_PROBLEM}
            rows += [_row(shared, result, measurement) for measurement in result.configs]
    return _frame(rows, _RUN_TYPES)


def _row(shared: dict[str, Any], result: KernelResult, measurement: Measurement) -> dict[str, Any]:
    case, time_us = measurement.case, measurement.time_us
    return {
        **shared,
        **{name: getattr(case, name) for name in _OF_CASE},
        "config": config_key(case.config),
        "status": case.status.value,
        "best": measurement is result.best and measurement.ok,
        "sm_clock_mhz": (case.conditions or Conditions()).sm_clock_mhz,
        "time_us": time_us,
        "tflops": tflops(shared["flops"], time_us),
        "gbps": gbps(shared["bytes"], time_us),
    }


def _frame(rows: Sequence[dict[str, Any]], types: dict[str, str]) -> pd.DataFrame:
    """Left to infer the types, pandas would turn integers with gaps into floats."""
    columns = {}
    for name, kind in types.items():
        values = [row[name] for row in rows]
        too_big = kind == "Int64" and any(value and abs(value) >= 2**63 for value in values)
        columns[name] = pd.Series(values, dtype="object" if too_big else kind)
    return pd.DataFrame(columns)
