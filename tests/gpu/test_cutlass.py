import pytest

from kernels import cutlass

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(cutlass.missing()), reason="needs the nvidia-cutlass package")]

# Tails in every tile, and one problem whose long sums and few tiles call for split-K.
TAILS = "n=3 c=136 size=13x11 k=264 filter=3 pad=1"
LONG_SUMS = "n=1 c=512 size=7 k=64 filter=3 pad=1"
WINDOW = "n=2 c=40 size=17x12 k=56 filter=2x3 pad=0:1x2:1"

FAMILIES = {
    "sm80": {
        "fprop": [TAILS, LONG_SUMS, f"{WINDOW} stride=2x1 dilation=1x2", "n=2 c=40 size=[99] k=56 filter=4 pad=causal"],
        "dgrad": [f"{TAILS} op=dgrad stride=1,2", f"{WINDOW} op=dgrad dilation=2", f"{WINDOW} op=dgrad stride=3x2"],
        "wgrad": [f"{TAILS} op=wgrad", f"{WINDOW} op=wgrad stride=2x1 dilation=1x2"],
        "3d": ["n=2 c=16 size=7x8x9 k=24 filter=3x2x3 pad=1x0x1 stride=1,2 dilation=1,2 op=all"],
        "types": [f"{WINDOW} op=all dtype=bf16,tf32,fp32", f"{WINDOW} out_dtype=fp32"],
        "narrow": [
            "n=2 c=3 size=32 k=64 filter=7 stride=2 pad=3 op=fprop,wgrad",
            "n=2 c=8 size=12 k=16 filter=3 pad=1",
            "n=2 c=19 size=9 k=13 filter=3 pad=1 op=all",
            "n=2 c=12 size=9 k=10 filter=3 stride=2 op=all",
            "n=2 c=12 size=9 k=10 filter=3 dilation=2 op=wgrad",
        ],
        "grouped": ["n=2 c=128 size=9 k=128 filter=3 pad=1 groups=2,8,32"],
    },
    "sm90": {
        "fprop": [TAILS, f"{WINDOW} stride=2x1 dilation=1x2", "n=2 c=40 size=[99] k=56 filter=4 pad=causal"],
        "dgrad": [f"{WINDOW} op=dgrad dilation=1,2"],
        "wgrad": [f"{WINDOW} op=wgrad stride=1,2"],
        "3d": ["n=1 c=16 size=5x4x5 k=24 filter=3x2x3 pad=1x0x1 stride=2"],
        "tf32": ["n=1 c=40 size=7 k=56 filter=3 pad=1 dtype=tf32"],
    },
    "depthwise": {
        "3x3": ["n=40 c=72 size=29x23 filter=3 pad=1 groups=depthwise"],
        "others": [
            "n=3 c=16 size=29x23 filter=5 stride=2 pad=2 groups=depthwise dtype=bf16",
            "n=3 c=16 size=29x23 filter=13 pad=6 groups=depthwise",
            "n=3 c=16 size=[99] filter=4 pad=causal groups=depthwise dtype=fp32",
        ],
    },
}
GROUPS = {f"{family}-{name}": (family, each) for family, groups in FAMILIES.items() for name, each in groups.items()}


@pytest.mark.parametrize(("family", "sources"), GROUPS.values(), ids=GROUPS)
def test_every_config_is_right(run_cases, family, sources):
    import cupy

    if family == "sm90" and not (cupy.cuda.Device().compute_capability == "90" and cutlass.nvcc_version()):
        pytest.skip("needs an sm_90 GPU and nvcc")
    result = run_cases(
        *sources, "--kernel", "cutlass", "--config", f"family={family}", "--tune", "full", "--check-only"
    )
    troubles = [
        f"{case['name']} {case['op']} {case['dtype']} {case['config']} {case['status']}: {case['reason']}"
        for case in result.cases
        if case["status"] != "ok"
    ]
    if troubles:
        pytest.fail("\n".join([f"{len(troubles)} of {len(result.cases)} cases:", *troubles]), pytrace=False)
    assert result.exit_code == 0, result.stderr


def test_each_family_is_timed_in_a_graph(run_cases):
    result = run_cases(WINDOW, *FAMILIES["depthwise"]["3x3"], "--kernel", "cutlass", "--tune", "full")
    assert {(case["status"], case["timer"]) for case in result.cases} == {("ok", "graph")}, result.stdout
