import json
import sys
from dataclasses import dataclass
from io import BytesIO, TextIOWrapper

import pytest
from hypothesis import settings

from convprof.cli.main import invoke

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@dataclass
class Result:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def rows(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Run a command line in an empty folder, as `convprof` would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", TextIOWrapper(BytesIO(stdin)))
        capfd.readouterr()
        exit_code = invoke([str(argument) for argument in arguments])
        return Result(exit_code, *capfd.readouterr())

    return run
