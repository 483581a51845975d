from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest


@pytest.fixture
def tuned(cli):
    """`convprof tune` on the CPU. Gives the table's name."""

    def run(*arguments, output="table.jsonl"):
        result = cli("tune", "--device", "cpu", *arguments, "-o", output)
        assert result.exit_code == 0, result.stdout + result.stderr
        return output

    return run


@pytest.fixture(
    params=[
        "numpy",
        "torch",
        pytest.param("torch cuda", marks=pytest.mark.gpu),
        pytest.param("cupy", marks=pytest.mark.gpu),
    ]
)
def library(request):
    """`put` copies a NumPy array into the library, and keeps its layout. `get` copies it back."""
    name, _, device = request.param.partition(" ")
    module = pytest.importorskip(name)
    if name == "torch":
        put, get = lambda array: module.from_numpy(array).to(device or "cpu", copy=True), lambda t: t.cpu().numpy()
    else:
        put, get = partial(module.array, order="K"), getattr(module, "asnumpy", np.array)
    return SimpleNamespace(put=put, get=get)
