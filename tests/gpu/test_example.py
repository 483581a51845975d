import runpy
import shutil
import subprocess
import sys

import pytest

from tests.sample_kernels import EXAMPLES

pytestmark = pytest.mark.gpu


def test_the_cuda_example_is_right_in_every_config(run_cases):
    problem = "n=3 c=7 size=13x11 k=5 filter=3x2 stride=2x1 pad=1:0x2:1"
    result = run_cases(problem, "--kernel", EXAMPLES / "one_thread_per_output")
    assert [(case["status"], case["timer"]) for case in result.cases] == [("ok", "graph")] * 3, result.stdout


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("python/*.py")), ids=lambda script: script.stem)
def test_each_python_example_checks_its_answer(script, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script))
    assert capsys.readouterr().out == "ok\n"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_each_cpp_example_checks_its_answer_and_the_self_check_is_clean(cli, tmp_path):
    layers = (EXAMPLES / "cpp" / "layers.yaml", "--functions", EXAMPLES / "functions.py")
    assert cli("export", *layers, "--name", "net", "-o", "net").exit_code == 0
    subprocess.run(["cmake", "-S", EXAMPLES / "cpp", "-B", "build", f"-DNET={tmp_path / 'net'}"], check=True)
    subprocess.run(["cmake", "--build", "build"], check=True)
    for source in EXAMPLES.glob("cpp/*.cpp"):
        assert subprocess.run(f"build/{source.stem}", capture_output=True, text=True).stdout == "ok\n", source.name
    watcher = ["compute-sanitizer", "--error-exitcode=9"] if shutil.which("compute-sanitizer") else []
    subprocess.run([*watcher, "build/net/net_check"], check=True)
