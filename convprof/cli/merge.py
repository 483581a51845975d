"""convprof merge: several runs as one."""

from pathlib import Path

import click

from convprof.errors import InputError
from convprof.text import notice


@click.command(short_help="Join runs, such as the shards of a sweep, into one.")
@click.argument("paths", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--output", metavar="FILE", required=True, type=click.Path(path_type=Path), help="Where to write.")
@click.option("--force", is_flag=True, help="Replace FILE.")
def merge(paths: tuple[Path, ...], output: Path, force: bool) -> None:
    """Write the cases of every RUN to FILE, each once.

    The runs may be of different device models, but must share their settings and their kernels' sources.
    """
    from convprof.results.merging import choose_sources, chosen_cases, merged_header
    from convprof.results.run_file import RunWriter, streamed_run

    headers = {}
    for path in {path.resolve(): path for path in paths}.values():
        with streamed_run(path) as (header, _):
            headers[path] = header
    if output.exists() and any(map(output.samefile, headers)):
        raise InputError(f"{output} is one of the runs to merge; give -o a file of its own")
    if output.exists() and not force:
        raise InputError(f"{output} exists; replace it with --force")
    header, sources = merged_header(headers), choose_sources(list(headers))
    with RunWriter.create(output, header, force) as writer:
        for path in headers:
            for case in chosen_cases(path, sources):
                writer.write(case)
    notice(f"saved {output}")
