import json
import os
import sys
from dataclasses import dataclass, field
from io import BytesIO, TextIOWrapper
from itertools import count
from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import settings

from convprof.backends.discovery import gpu_count
from convprof.cli.main import invoke

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("CONVPROF_CACHE"):
            patch.setenv("CONVPROF_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Inductor takes half a minute to set up each new cache, so all tests share one.
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path(os.environ["CONVPROF_CACHE"], "inductor")))
        yield


@dataclass
class Result:
    exit_code: int
    stdout: str
    stderr: str
    cases: list = field(default_factory=list)  # from `run_cases`: the rows of `show --all --format json`

    @property
    def statuses(self):
        return {case["kernel"]: case["status"] for case in self.cases}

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


@pytest.fixture
def run_cases(cli, request):
    """`convprof run`, with the cases that it saved. The device is the GPU in tests marked `gpu`, else the CPU."""
    device = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    serials = count()

    def run(*arguments, output=None, stdin=b""):
        path = Path(output or f"run-{next(serials)}.jsonl")
        result = cli("run", "--device", device, *arguments, "-o", path, stdin=stdin)
        if path.is_file():
            result.cases = cli("show", path, "--all", "--format", "json").rows
        return result

    return run


@pytest.fixture
def write(tmp_path):
    """Write an indented text to a file in the test's folder."""

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))
        return path

    return write_file
