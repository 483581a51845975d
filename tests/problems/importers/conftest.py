import pytest

from convprof.problems.inline import to_inline
from convprof.problems.problem import Problem

_FIELDS = "n c k size filter stride dilation pad output_pad groups op transposed dtype out_dtype layout"


@pytest.fixture
def imports(cli):
    """The problems of a source on standard input, in their inline form with `*count`, and the notes."""

    def load(data, *arguments):
        data = data.encode() if isinstance(data, str) else data
        result = cli("problems", "-", *arguments, "--format", "json", stdin=data)
        assert result.exit_code == 0, result.stderr
        return [_text(row) for row in result.rows], result.stderr

    return load


def _text(row):
    fields = {field: row[field] for field in (*_FIELDS.split(), "epilogue") if row[field] is not None}
    return to_inline(Problem.from_stated(fields)) + (f" *{row['count']}" if row["count"] > 1 else "")
