import json
from dataclasses import replace

import pytest

from convprof.backends.target import typical_target
from convprof.problems.sources import load_problems
from convprof.store.header import Machine, machine_changes
from convprof.store.roofline import floor, least_plausible_us, measured_floor, peak_tflops

MEASURE = """
    import ctypes
    from dataclasses import asdict
    from convprof.backends.cuda.ceilings import with_ceilings
    from convprof.store.header import Machine
    machine = Machine("H100", "cuda", "sm_90a", 132, l2_bytes=50 << 20, bandwidth_gbps=3352.0, power_limit_w={watts},
                      peak_tflops=dict(fp16=1070.0, fp8_e4m3=2141.0))
    result = asdict(with_ceilings(machine))
    assert ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_allocations").value == 0
"""
RATES = {"fp64": 60, "fp32": 50, "tf32": 395, "fp16": 790, "bf16": 790, "int8": 1500}
H100 = Machine("H100", "cuda", "sm_90a", 132, bandwidth_gbps=3352.0, peak_tflops={"fp16": 1070.0})
(DENSE,) = load_problems(["n=128 c=256 k=256 size=14 filter=3 pad=1 dtype=fp16"])
(THIN,) = load_problems(["n=128 c=8 k=8 size=56 filter=1 dtype=fp16"])


@pytest.fixture
def measure(stand_in):
    return lambda watts=700.0, **settings: stand_in.evaluate(MEASURE.format(watts=watts), **settings)


def test_a_card_is_measured_once_for_each_power_limit(measure):
    first = measure()
    assert (first["measured_bandwidth_gbps"], first["measured_tflops"]) == (3000, RATES)
    assert (first["bandwidth_gbps"], first["peak_tflops"]) == (3352, {"fp16": 1070, "fp8_e4m3": 2141})
    assert measure(speed=0.5) == first
    assert measure(350.0, speed=0.5)["measured_tflops"]["fp16"] == 395


@pytest.mark.parametrize("damage", [b'{"fp16": 79', b'{"fp16": NaN}'])
def test_damaged_figures_are_measured_again(measure, stand_in, damage):
    measure(speed=0.5)
    (path,) = stand_in.root.glob("cache/ceilings/*")
    path.write_bytes(damage)
    assert measure()["measured_tflops"] == RATES
    assert json.loads(path.read_text())["fp16"] == 790


def test_figures_from_a_shared_gpu_are_not_kept_and_refute_nothing(measure):
    shared = measure(processes=2, speed=0.1)
    assert shared["peak_tflops"]["fp16"] == 1070
    assert "fp16" not in shared["measured_tflops"]
    assert measure()["measured_tflops"] == RATES


@pytest.mark.parametrize("variable", ["NV_SANITIZER_INJECTION_PORT_BASE", "CUDA_INJECTION64_PATH"])
def test_nothing_is_measured_under_a_sanitizer_or_a_profiler(measure, monkeypatch, variable):
    with monkeypatch.context() as injected:
        injected.setenv(variable, "1")
        instrumented = measure(speed=0.01)
    assert (instrumented["measured_tflops"], instrumented["peak_tflops"]["fp16"]) == ({}, 1070)
    assert measure()["measured_tflops"] == RATES


def test_other_mig_slices_do_not_count_as_sharing(measure):
    assert measure(processes=3, mig=1) == measure(speed=0.5)


@pytest.mark.parametrize(("trouble", "bandwidth"), [({"free_bytes": 1e6}, None), ({"cublas_status": 3}, 3000)])
def test_what_cannot_be_measured_now_is_left_out_until_it_can(measure, trouble, bandwidth):
    partial = measure(**trouble)
    assert (partial["measured_bandwidth_gbps"], partial["measured_tflops"]) == (bandwidth, {})
    assert measure()["measured_tflops"] == RATES


def test_an_unwritable_cache_loses_no_figures(measure, stand_in):
    (stand_in.root / "cache").touch()
    assert measure()["measured_tflops"] == RATES


def test_a_refuted_peak_is_dropped(measure):
    assert measure(speed=0.18)["peak_tflops"] == {"fp8_e4m3": 2141}


def test_the_floor_keeps_to_the_data_sheet_where_that_holds():
    machine = replace(H100, measured_bandwidth_gbps=3000.0, measured_tflops={"fp16": 790.0})
    assert floor(DENSE, machine) == floor(DENSE, H100) == (pytest.approx(DENSE.flops / 1070e6), "compute")
    assert floor(THIN, machine) == (pytest.approx(THIN.bytes / 3352e3), "memory")
    assert measured_floor(DENSE, machine) == pytest.approx(DENSE.flops / 790e6)
    assert measured_floor(THIN, machine) == pytest.approx(THIN.bytes / 3000e3)
    assert measured_floor(DENSE, H100) is None


def test_fp32_may_plausibly_beat_the_cuda_cores_where_there_are_tensor_cores():
    true_fp32, rates = replace(DENSE, dtype="fp32", out_dtype="fp32"), {"fp32": 67.0, "fp16": 1070.0}
    with_tf32, without = (replace(H100, peak_tflops=each) for each in (rates | {"tf32": 535.0}, rates))
    assert least_plausible_us(true_fp32, with_tf32) == pytest.approx(DENSE.flops / 535e6)
    assert least_plausible_us(true_fp32, without) == pytest.approx(DENSE.flops / 67e6)
    assert least_plausible_us(DENSE, with_tf32) == floor(DENSE, with_tf32)[0]
    assert least_plausible_us(true_fp32, H100) is None


@pytest.mark.parametrize("peaks", [{}, {"fp16": 632.0}, {"fp16": 70.0}])
def test_the_measured_rate_stands_in_for_an_unknown_or_refuted_peak(peaks):
    machine = replace(H100, peak_tflops=peaks, measured_tflops={"fp16": 140.0})
    assert floor(DENSE, machine) == (pytest.approx(DENSE.flops / 140e6), "compute")


@pytest.mark.parametrize(
    ("model", "arch", "sm_count", "clock_mhz", "data_sheet"),
    [
        ("NVIDIA H20", "sm_90a", 78, 1830, 148),
        ("NVIDIA H200", "sm_90a", 132, 1830, 989),
        ("NVIDIA GeForce RTX 2080 Ti", "sm_75", 68, 1545, 53.8),
        ("Tesla T4", "sm_75", 40, 1590, 65),
        ("NVIDIA GeForce GTX 1660", "sm_75", 22, 1785, None),
    ],
)
def test_peaks_agree_with_data_sheets(model, arch, sm_count, clock_mhz, data_sheet):
    peak = peak_tflops(typical_target(arch).capability, sm_count, clock_mhz, model).get("fp16")
    assert peak == (data_sheet and pytest.approx(data_sheet, rel=0.02))


def test_measured_figures_do_not_make_another_machine():
    measured = replace(H100, measured_bandwidth_gbps=3000.0, measured_tflops={"fp16": 790.0})
    assert measured == H100
    assert not machine_changes(H100, measured)


def test_shared_memory_is_as_documented_and_a_guess_is_announced(capsys):
    documented = {"sm_87": 163, "sm_103a": 227, "sm_110": 227, "sm_120f": 99, "sm_121": 99}
    assert {arch: typical_target(arch).shared_bytes // 1024 for arch in documented} == documented
    assert not capsys.readouterr().err
    assert typical_target("sm_130").shared_bytes == 48 * 1024
    assert "sm_130 are not known" in capsys.readouterr().err
