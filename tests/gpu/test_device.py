import numpy as np
import pytest

from convprof.check.numbers import value_table
from convprof.devices.discovery import open_device

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("odd_bits", [0x3C00, 0x7BFF, 0xFC00, 0x7E00, 0xFFFF])
def test_the_gpu_finds_the_same_worst_error_as_the_cpu(odd_bits):
    import cupy

    rng = np.random.default_rng(0)
    expected = rng.uniform(-1, 1, (301, 1021))
    codes = np.stack([expected.astype("float16").view("uint16")] * 3)
    codes[2, 299, 7] = odd_bits
    with cupy.cuda.Stream():  # opening a GPU makes its stream the current one
        cpu, gpu = open_device("cpu"), open_device("cuda")
        for bound in (0.5, rng.uniform(1e-3, 1e-2, expected.shape)):
            want = cpu.worst_share(value_table(np, "fp16"), codes, expected, bound)
            moved = [cupy.asarray(each) if np.ndim(each) else each for each in (codes, expected, bound)]
            np.testing.assert_equal(gpu.worst_share(value_table(cupy, "fp16"), *moved), want)
