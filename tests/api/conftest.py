import pytest


@pytest.fixture
def tuned(cli):
    """`convprof tune` on the CPU. Gives the table's name."""

    def run(*arguments, output="table.jsonl"):
        result = cli("tune", "--device", "cpu", *arguments, "-o", output)
        assert result.exit_code == 0, result.stdout + result.stderr
        return output

    return run
