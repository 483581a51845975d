"""convprof problems"""

import sys
from typing import TYPE_CHECKING

import click

from convprof.cli.options import formats, source_options
from convprof.problems.mistakes import MAX_YAML_BYTES
from convprof.text import notice

if TYPE_CHECKING:
    from convprof.problems.sources import Selection


@click.command(short_help="Validate, expand and convert problems.")
@source_options
@formats("json", "yaml", help="yaml is a problem file with every sweep written out.")
def problems(selection: "Selection", output_format: str) -> None:
    """Validate, expand and convert problems.

    SOURCE is a file (YAML, CSV, ONNX, a PyTorch trace, or lines of MIOpenDriver, cutlass_profiler or benchdnn),
    the name of a shipped set (such as smoke or resnet50), - for standard input,
    or one problem in quotes, where commas sweep and brackets hold axes:

    \b
      convprof problems "n=1,8 c=64 size=56x56 k=64 filter=3 pad=1"
      convprof problems resnet50 --set n=1 --match "res2.*" --format yaml
    """
    from convprof.problems.sources import stated_mentions
    from convprof.problems.sweeps import merged
    from convprof.problems.yaml_file import yaml_lines
    from convprof.report.problems import problem_row, write_problem_table
    from convprof.report.tables import write_json

    loaded = merged(stated_mentions(selection))
    if output_format == "table":
        write_problem_table(loaded, sys.stdout)
    elif output_format == "json":
        write_json(map(problem_row, loaded), sys.stdout)
    else:
        # As bytes, because YAML is UTF-8 whatever the locale.
        written_bytes = sum(sys.stdout.buffer.write(line.encode()) for line in yaml_lines(loaded))
        if written_bytes > MAX_YAML_BYTES:
            notice(
                f"note: this is over {MAX_YAML_BYTES // 2**20} MB, too much YAML to read back; split it with --match"
            )
