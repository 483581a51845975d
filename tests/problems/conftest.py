import pytest


@pytest.fixture
def rows(cli):
    """The JSON rows of good sources. `yaml` is given on standard input."""

    def load(*arguments, yaml=None):
        source = () if yaml is None else ("-",)
        result = cli("problems", *source, *arguments, "--format", "json", stdin=(yaml or "").encode())
        assert (result.exit_code, result.stderr) == (0, "")
        return result.rows

    return load


@pytest.fixture
def refusal(cli):
    """The message for bad sources. `yaml` is given on standard input."""

    def load(*arguments, yaml=None):
        source = () if yaml is None else ("-",)
        result = cli("problems", *source, *arguments, stdin=(yaml or "").encode())
        assert (result.exit_code, result.stdout) == (2, ""), result.stderr
        return result.stderr

    return load
