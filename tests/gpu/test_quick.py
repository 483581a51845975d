import shutil

import pytest

from tests.gpu.findings import assert_sanitizer_is_clean, troubles
from tests.gpu.quick import RUNS, arguments

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


@pytest.mark.quick
@pytest.mark.parametrize("name", RUNS)
def test_each_method_passes(run_cases, name):
    result = run_cases(*arguments(*RUNS[name]))
    assert (troubles(result), result.exit_code) == ([], 0)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_each_method_is_clean(tool, name, tmp_path):
    assert_sanitizer_is_clean(tool, arguments(*RUNS[name]), tmp_path)
