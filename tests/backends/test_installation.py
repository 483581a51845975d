"""A driver and pip's packages are enough, and so is an older driver."""

import pytest

CUDNN = """
    from convprof.backends.target import typical_target
    from convprof.kernel.catalog import select
    from convprof.kernel.contract import choose
    from convprof.kernel.loading import load
    from convprof.problems.sources import load_problems
    kernel, (problem,) = load(*select(["cudnn"]), "cuda"), load_problems(["c=8 k=8 size=8 filter=3"])
    choices = choose(kernel, problem, typical_target("{arch}"), "full", dict())
    for choice in () if isinstance(choices, str) else choices:
        plan, _ = kernel.build(problem, choice.config, None).state
        assert plan.built
    result = choices if isinstance(choices, str) else [choice.config["engine"] for choice in choices]
"""
ON_HOPPER, ON_VOLTA = CUDNN.format(arch="sm_90a"), CUDNN.format(arch="sm_70")
HINTS = """
    from convprof.backends.discovery import cuda_extra, install_hint
    result = [install_hint(extra) for extra in (cuda_extra(), "torch", "onnx")]
"""
NO_LINE_INSTALLED = """
    from importlib import metadata
    import sys
    metadata.distributions = lambda name: metadata.Distribution.discover(name=name, path=sys.path[:2])
"""


@pytest.mark.parametrize("two_toolkits", [False, True])
def test_cudnn_plans_with_every_engine_whatever_toolkits_the_loader_sees(stand_in, two_toolkits):
    stand_in.loader_path += [stand_in.root / "toolkits"] * two_toolkits
    assert stand_in.evaluate(ON_HOPPER) == [0, 1, 2]


@pytest.mark.parametrize("library", ["libcudnn.so.9", "libcudnn_engines_precompiled.so.9", "libcublasLt.so.13"])
def test_a_library_that_does_not_load_is_named_with_its_remedy(stand_in, library):
    (path,) = stand_in.site.rglob(library)
    path.write_bytes(b"")
    reason = stand_in.evaluate(ON_HOPPER)
    assert all(part in reason for part in ("did not load", library, "pip install '.[cu1"))


def test_doctor_names_a_library_that_does_not_load(stand_in):
    (stand_in.site / "nvidia/cudnn/lib/libcudnn_graph.so.9").unlink()
    doctor = """
        from convprof.cli.main import invoke
        from convprof.backends import cpu
        from convprof.backends import discovery
        discovery.open_device = lambda name: cpu.CpuDevice()
        invoke(["doctor"])
    """
    (line,) = (line for line in stand_in.output(doctor).splitlines() if line.startswith("cudnn"))
    assert all(part in line for part in ("libcudnn_graph.so.9", "pip install"))


@pytest.mark.parametrize(
    ("refusal", "start"),
    [
        ("CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED", "cuDNN or a library"),
        ("CUDNN_STATUS_NOT_SUPPORTED", "cuDNN has no plan"),
    ],
)
def test_a_failure_to_load_while_planning_is_not_taken_for_no_plan(stand_in, refusal, start):
    assert stand_in.evaluate(ON_HOPPER, refusal=refusal).startswith(start)


def test_cudnn_says_which_build_suits_an_older_driver_or_a_v100(stand_in):
    assert "'.[cu12]'" in stand_in.evaluate(ON_HOPPER, cuda=12020)
    assert "nvidia-cudnn-cu12<9.11" in stand_in.evaluate(ON_VOLTA)
    assert stand_in.evaluate(ON_VOLTA, cudnn=91002) == [0, 1, 2]


@pytest.mark.parametrize(
    ("package", "settings", "line", "torch", "afresh"),
    [
        (None, {}, "cu13", "torch", False),
        (None, {"cuda": 12020}, "cu12", "cu12,torch", False),
        (None, {"capability": 70}, "cu12", "cu12,torch", False),
        ("cupy-cuda12x", {}, "cu12", "cu12,torch", False),
        ("nvidia-cudnn-cu12", {}, "cu12", "cu12,torch", False),
        ("cupy-cuda13x", {"capability": 70}, "cu12", "cu12,torch", True),
    ],
)
def test_hints_suit_the_driver_the_gpu_and_what_is_installed(stand_in, package, settings, line, torch, afresh):
    if package:
        stand_in.install(package)
    hints = stand_in.evaluate(NO_LINE_INSTALLED + HINTS, **settings)
    assert [hint.partition("pip install ")[2] for hint in hints] == [f"'.[{line}]'", f"'.[{torch}]'", "'.[onnx]'"]
    assert ("new virtual environment" in hints[0]) == afresh


@pytest.mark.parametrize(("settings", "cause"), [({"cuda": 12020}, "driver 580"), ({"capability": 70}, "sm_70")])
def test_cuda_13_on_a_machine_that_cannot_run_it_is_refused_with_the_cause(stand_in, settings, cause):
    stand_in.install("cupy-cuda13x")
    opening = """
        from convprof.backends.discovery import InputError, open_device
        try:
            open_device("cuda")
        except InputError as error:
            result = str(error)
    """
    reason = stand_in.evaluate(opening, **settings)
    assert all(part in reason for part in (cause, "'.[cu12]'"))


@pytest.mark.parametrize(("cuda", "name"), [(12000, "kernel"), (12020, "kernel"), (12030, "conv")])
def test_an_older_driver_gives_launches_without_their_names(stand_in, cuda, name):
    launches = """
        from convprof.backends.cuda.graphs import launches_of
        result = [(each.name, each.grid, each.block, each.registers) for each in launches_of(1)]
    """
    assert stand_in.evaluate(launches, cuda=cuda) == [[name, [5, 1, 1], [128, 1, 1], 32]]


@pytest.mark.parametrize(("status", "outcome"), [(0, "128"), (1, "Unsupported"), (700, "CudaError")])
def test_a_tensor_map_that_the_driver_refuses_is_unsupported(stand_in, status, outcome):
    encoding = """
        from convprof.kernel import Tensor
        from kernels.hopper.tensor_maps import pixel_rows
        try:
            result = str(len(bytes(pixel_rows(Tensor(256, (1, 64, 8), (512, 1, 64), "fp16", "cuda"), True, 64))))
        except Exception as error:
            result = type(error).__name__
    """
    assert stand_in.evaluate(encoding, tensor_map_status=status) == outcome


def test_under_mig_only_the_processes_of_our_slice_count(stand_in):
    others = """
        from convprof.backends.discovery import gpu_uuid
        from convprof.backends.cuda.nvml import Sensors
        result = [Sensors("0000:01:00.0", uuid).conditions().other_processes for uuid in (gpu_uuid(0), "unknown")]
    """
    assert stand_in.evaluate(others, processes=4) == [3, 3]
    assert stand_in.evaluate(others, processes=4, mig=1) == [0, None]
