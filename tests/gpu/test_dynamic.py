"""A build for a range of shapes, checked at shapes other than the one that it was planned for."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.gpu.findings import assert_sanitizer_is_clean, failures, troubles
from tests.random_problems import wide_problems

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

RESIZED = Path(__file__).with_name("resized.py")
FUSED = "filter_scale=true epilogue.expr=relu(scalar.gain*acc+bias-scalar.mix*residual)"
MOVING = "view.x.device_offset=true view.y.device_offset=true"
SHAPES = ("n=1 size=2x3", "n=3 size=17x8", "n=37 size=29x27", "n=2 size=64x96")
GEOMETRIES = (
    "n=1 size=3 filter=1",
    "n=3 size=17x24 filter=3 pad=1",
    "n=37 size=29x27 filter=5x2 stride=2x1 pad=2:0x1:3",
    "n=2 size=40x33 filter=7 stride=2 pad=3",
    "n=5 size=23x16 filter=2x9 stride=3 pad=0x4",
)


def resized(*layers, shapes=SHAPES):
    return [f"{layer} {shape} dynamic=n+size" for layer in layers for shape in shapes]


def reshaped(channels, *kinds):
    return [
        f"{kind} {each} {geometry} dynamic=all"
        for kind in kinds
        for each, geometry in zip(channels, GEOMETRIES, strict=True)
    ]


DENSE = ("c=8 k=8", "c=72 k=200", "c=136 k=40", "c=3 k=64", "c=21 k=13")
DEPTHWISE = [f"c={c} groups=depthwise" for c in (8, 24, 40, 3, 22)]
SQUARE = "filter=3 pad=1"
# The kernel with its example, and the problems.
RUNS = {
    "hopper": ("hopper:large", resized(f"c=64 k=64 {SQUARE} op=all", f"c=256 k=128 filter=1 {MOVING}")),
    "hopper-small": (
        "hopper:small",
        resized(
            f"c=256 k=136 {SQUARE} op=fprop,wgrad", f"c=64 k=48 groups=2 {SQUARE} dtype=int8 out_dtype=uint8 {FUSED}"
        ),
    ),
    "hopper-strided": (
        "hopper:large",
        resized("c=3 k=32 filter=7 stride=2 pad=3 op=all", "c=40 k=24 filter=3 stride=2 pad=1 op=dgrad"),
    ),
    "hopper-gather": (
        "hopper:large",
        resized(f"c=32 k=40 {SQUARE} dtype=fp32 op=fprop,wgrad", f"c=32 k=40 {SQUARE} layout=nchw {FUSED}"),
    ),
    "hopper-ranks": (
        "hopper:large",
        resized(
            "c=32 k=48 filter=3 pad=1", shapes=("n=2 size=[300]", "n=5 size=[7]", "n=2 size=5x6x9", "n=1 size=1x2x1")
        ),
    ),
    "hopper-all": ("hopper:large", reshaped(DENSE, "op=all", f"dtype=bf16 {FUSED}")),
    "hopper-all-small": (
        "hopper:small",
        reshaped(DENSE, "op=fprop,wgrad dtype=tf32", "dtype=fp8_e4m3", "transposed=true layout=nchw"),
    ),
    "mma": (
        "mma:large",
        resized(f"c=40 k=72 {SQUARE} op=all", f"c=3 k=24 filter=5 stride=2 pad=2 layout=nchw {FUSED}"),
    ),
    "mma-all": (
        "mma:small",
        [*reshaped(DENSE, "op=all", f"layout=nchw dtype=tf32 {MOVING}"), *reshaped(DEPTHWISE, "op=wgrad")],
    ),
    "stem": ("stem:large", resized("c=3 k=64 filter=7 stride=2 pad=3", f"c=4 k=24 {SQUARE} layout=nchw {FUSED}")),
    "direct": (
        "direct:small",
        [*reshaped(DENSE, "op=all dtype=fp64", FUSED), *reshaped(DEPTHWISE, "op=wgrad dtype=fp32")],
    ),
    "depthwise": (
        "depthwise:large",
        resized(f"c=24 groups=depthwise {SQUARE} stride=1,2 op=all", f"c=40 groups=depthwise filter=5 pad=2 {FUSED}"),
    ),
    "depthwise-small": (
        "depthwise:small",
        resized("c=24 groups=depthwise filter=7 pad=3 op=fprop,wgrad", "c=4 k=8 groups=4 filter=3 pad=1 op=dgrad"),
    ),
    "depthwise-nchw": (
        "depthwise:large",
        resized(
            "c=6 groups=depthwise filter=5 pad=2 layout=nchw op=fprop,wgrad",
            f"c=6 groups=depthwise {SQUARE} layout=nchw dtype=fp32 {MOVING}",
        ),
    ),
    "depthwise-all": ("depthwise:large", reshaped(DEPTHWISE, "op=fprop,dgrad")),
    "depthwise-all-nchw": ("depthwise:small", reshaped(DEPTHWISE, f"layout=nchw dtype=fp32 {FUSED}")),
}


@pytest.mark.parametrize(("example", "problems"), RUNS.values(), ids=RUNS)
def test_one_build_passes_at_other_shapes(run_cases, monkeypatch, example, problems):
    monkeypatch.setenv("RESIZED", example)
    result = run_cases(*problems, "--kernel", RESIZED, "--tune", "full", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("name", ["hopper-small", "hopper-all", "stem", "depthwise-small", "depthwise-all"])
def test_memcheck_is_clean_at_other_shapes(monkeypatch, tmp_path, name):
    example, problems = RUNS[name]
    monkeypatch.setenv("RESIZED", example)
    assert_sanitizer_is_clean("memcheck", [*problems, "--kernel", RESIZED, "--check-only"], tmp_path)


@pytest.mark.parametrize("kernel", ["hopper", "mma"])
@pytest.mark.parametrize("dynamic", ["n", "size+pad", "channels+filter+stride"])
def test_random_problems_pass_with_any_fields_dynamic(run_cases, monkeypatch, kernel, dynamic):
    monkeypatch.setenv("RESIZED", f"{kernel}:large")
    result = run_cases(
        *wide_problems(len(dynamic), 12),
        "--set",
        f"dynamic={dynamic}",
        "--kernel",
        RESIZED,
        "--tune",
        "off",
        "--check-only",
    )
    assert (failures(result), result.exit_code) == ([], 0)
    assert sum(case["status"] == "ok" for case in result.cases) >= 5


def test_a_dynamic_export_passes_the_checker_and_its_self_check_at_other_shapes(cli, run_cases):
    from cuda.pathfinder import find_nvidia_header_directory

    kinds = (
        "c=64 k=64 op=all",
        "c=32 k=32 transposed=true stride=2 dtype=bf16",
        "c=32 groups=depthwise layout=nchw dtype=fp32",
    )
    exported = cli(
        "export",
        *(f"n=8 size=28 {SQUARE} {kind}" for kind in kinds),
        "--dynamic",
        "all",
        "--arch",
        "sm_90a",
        "--device",
        "cpu",
        "-o",
        "out",
    )
    assert exported.exit_code == 0, exported.stderr
    problems = [
        *reshaped(DENSE, "op=all", "transposed=true dtype=bf16"),
        *reshaped(DEPTHWISE, "layout=nchw dtype=fp32"),
    ]
    result = run_cases(*problems, "--kernel", "out", "--tune", "off", "--check-only")
    assert (troubles(result), result.exit_code) == ([], 0)

    headers = find_nvidia_header_directory("cudart")
    subprocess.run(["cc", "-I", headers, "out/conv.c", "out/conv_check.c", "-l:libcuda.so.1"], check=True)
    done = subprocess.run("./a.out", capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(": ok\n")) == (0, 3 * 5), done.stdout


@pytest.mark.parametrize("layer", [(32, 48, 1), (24, 24, 24), (3, 32, 1)], ids=["dense", "depthwise", "stem"])
def test_a_plan_takes_other_shapes_and_scalars_with_no_further_build(monkeypatch, layer):
    import cupy

    import convprof
    from convprof.backends.cuda import compilers

    (c, k, groups), epilogue = layer, "scalar.gain * acc + scalar.shift"

    def drawn(outer, channels, *size):
        return cupy.random.randint(-2, 3, (outer, *size, channels)).astype("float16").transpose(0, 3, 1, 2)

    w = drawn(k, c // groups, 3, 3)
    plan = convprof.ConvPlan(drawn(4, c, 16, 16), w, padding=1, groups=groups, epilogue=epilogue, dynamic=("n", "size"))
    monkeypatch.setattr(compilers, "cached", None)
    for n, height, width in [(4, 16, 16), (1, 1, 1), (9, 33, 20), (1, 1, 1), (4, 16, 16)]:
        x, scalars = drawn(n, c, height, width), {"gain": n, "shift": -0.5 * width}
        for gain in (n, -2.0):
            scalars["gain"] = gain
            expected = convprof.conv(x.get(), w.get(), padding=1, groups=groups, epilogue=epilogue, scalars=scalars)
            cupy.testing.assert_array_equal(plan(x, scalars=scalars), expected)
