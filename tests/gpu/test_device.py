from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convprof.backends.discovery import open_device
from convprof.check.numbers import value_table

pytestmark = [pytest.mark.gpu, pytest.mark.quick]


def with_gpu(work):
    """In a thread of its own, as opening a GPU makes its stream that thread's current one for good."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: work(open_device("cuda"))).result()


def test_the_devices_stream_is_still_current_after_a_strided_copy_to_the_host():
    import cupy

    def streams(gpu):
        gpu.to_host(cupy.zeros((4, 4))[:, 1])
        return cupy.cuda.get_current_stream().ptr, gpu.stream

    current, own = with_gpu(streams)
    assert current == own


@pytest.mark.parametrize("odd_bits", [0x3C00, 0x7BFF, 0xFC00, 0x7E00, 0xFFFF])
def test_the_gpu_finds_the_same_worst_error_as_the_cpu(odd_bits):
    import cupy

    rng = np.random.default_rng(0)
    expected = rng.uniform(-1, 1, (301, 1021))
    codes = np.stack([expected.astype("float16").view("uint16")] * 3)
    codes[2, 299, 7] = odd_bits

    def compare(gpu):
        for bound in (0.5, rng.uniform(1e-3, 1e-2, expected.shape)):
            want = open_device("cpu").worst_share(value_table(np, "fp16"), codes, expected, bound)
            moved = [cupy.asarray(each) if np.ndim(each) else each for each in (codes, expected, bound)]
            np.testing.assert_equal(gpu.worst_share(value_table(cupy, "fp16"), *moved), want)

    with_gpu(compare)


def test_the_measured_rates_are_near_the_data_sheet(monkeypatch, tmp_path):
    import cupy

    from convprof.backends.cuda.ceilings import with_ceilings
    from convprof.backends.cuda.device import describe

    monkeypatch.setenv("CONVPROF_CACHE", str(tmp_path))
    with cupy.cuda.Stream():
        sheet = describe(0)[1]
        measured = with_ceilings(sheet)
    assert 0.6 < measured.measured_bandwidth_gbps / sheet.bandwidth_gbps < 1
    assert measured.peak_tflops == sheet.peak_tflops
    assert measured.measured_tflops.keys() >= {"fp32", "fp16", *sheet.peak_tflops}
    if "fp16" in sheet.peak_tflops:
        assert 0.5 < measured.measured_tflops["fp16"] / sheet.peak_tflops["fp16"] < 1
