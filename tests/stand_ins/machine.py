"""A machine with a driver and pip's CUDA packages but no toolkit, made of stand-ins for NVIDIA's libraries."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def built_stand_ins(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    root = tmp_path_factory.mktemp("stand-ins")

    def build(place, source, *more):
        path = root / place
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, *more, "-xc", "-"]
        subprocess.run(command, input=source.encode(), check=True)
        return path

    driver = build("loader/libcuda.so.1", (HERE / "libcuda.c").read_text())
    build("site/nvidia/cu13/lib/libcublasLt.so.13", (HERE / "libcublasLt.c").read_text(), "-Wl,--no-as-needed", driver)
    build("site/nvidia/cudnn/lib/libcudnn.so.9", (HERE / "libcudnn.c").read_text())
    for place in ("cudnn_graph", "cudnn_engines_precompiled"):
        build(f"site/nvidia/cudnn/lib/lib{place}.so.9", "")
    for major in (12, 13):
        build(f"toolkits/libcudart.so.{major}", "")
    shutil.copy(HERE / "pynvml.py", root / "site")
    return root


class StandInMachine:
    def __init__(self, root):
        self.root, self.site, self.loader_path = root, root / "site", [root / "loader"]

    def install(self, package):
        (self.site / f"{package.replace('-', '_')}-1.dist-info").mkdir()
        (self.site / f"{package.replace('-', '_')}-1.dist-info/METADATA").write_text(f"Name: {package}\nVersion: 1\n")

    def evaluate(self, code, **settings):
        """The `result` that `code` leaves."""
        return json.loads(self.output(f"{dedent(code)}\nprint(json.dumps(result))", **settings).splitlines()[-1])

    def environment(self, **settings):
        """For a process on this machine. `settings` become STAND_IN_* variables."""
        environment = os.environ | {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}
        return environment | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, self.loader_path))}

    def output(self, code, **settings):
        """What `code` prints in a new process."""
        environment = self.environment(**settings)
        environment["PYTHONPATH"] = os.pathsep.join(map(str, (self.site, HERE.parent.parent)))
        environment["CONVPROF_CACHE"] = str(self.root / "cache")
        # cuda-pathfinder looks in the site-packages folders, and not along sys.path.
        folders = [str(self.site), *site.getsitepackages()]
        start = f"import json, site\nsite.getsitepackages = lambda: {folders!r}"
        script = f"{start}\n{dedent(code)}"
        done = subprocess.run(
            [sys.executable, "-Xfaulthandler", "-c", script], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def stand_in(built_stand_ins, tmp_path):
    return StandInMachine(shutil.copytree(built_stand_ins, tmp_path / "machine"))
