"""What `run` prints when it has too many cases for a table."""

import shlex
from pathlib import Path
from typing import TextIO

from convprof.report.export import bold
from convprof.report.grid import Column, write_grid
from convprof.report.labels import problem_labels
from convprof.report.remarks import counted, status_text
from convprof.results.case import Status
from convprof.results.tally import Tally
from convprof.text import printable

MOST_CASES_IN_FULL = 5000


def write_tally(tally: Tally, path: Path, stream: TextIO) -> None:
    for device, problems in tally.problems.items():
        stream.write(bold(printable(f"{device}: {counted(problems, 'problem')}"), stream) + "\n\n")
        kernels = {kernel: counts for (model, kernel), counts in tally.statuses.items() if model == device}
        columns = [
            Column(status.value, [f"{counts[status]:,}" if counts[status] else "" for counts in kernels.values()])
            for status in Status
        ]
        write_grid(Column("kernel", [*map(printable, kernels)]), columns, stream)
        stream.write("\n")
    labels = problem_labels(tally.first_failures)
    lines = [f"{case.kernel}  {labels[case.id]}  {status_text(case)}" for case in tally.first_failures]
    if more := tally.failures - len(lines):
        lines.append(f"and {counted(more, 'more failure')}")
    lines.append(f"{counted(tally.cases, 'case')} are too many to list; see convprof show {shlex.quote(str(path))}")
    stream.writelines(printable(line) + "\n" for line in lines)
