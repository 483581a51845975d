"""The quick tier: small, ragged problems that between them launch every method and every `__global__` function."""

import re

from tests.sample_kernels import ROOT

_FOLDERS = ("hopper", "mma", "stem", "grouped", "depthwise", "simt", "direct", "shared", "include")
_SOURCES = [path.read_text() for folder in _FOLDERS for path in (ROOT / "kernels" / folder).glob("*.cu")]
FUNCTIONS = {name for text in _SOURCES for name in re.findall(r"__global__[^{]*?\s([a-z]\w+)\(", text)}
# A macro names these.
FUNCTIONS |= {f"{method}_{op}" for method in ("hopper", "planes") for op in ("fprop", "dgrad", "wgrad")}

_DENSE = "n=3 c=72 size=15x13 k=88 filter=3 pad=1"
_DEEP = "n=9 c=203 size=15x13 k=149 filter=3 pad=1 dtype=fp32"
_MANY_TILES = "n=45 c=16 size=57x55 k=32 filter=1"
_STEM = "n=2 c=3 size=37x41 k=24 filter=5 stride=2 pad=2"
_MANY_PATCHES = "n=75 c=1 size=121x123 k=8 filter=2"
_GROUPED = "n=3 c=48 groups=12 size=15x13 k=48 filter=3 pad=1 op=all"
_DEPTHWISE = "n=3 c=24 groups=depthwise size=19x21 filter=5 pad=2 layout=nhwc,nchw"

# The kernel, the pinned config and the problems of each run.
RUNS = {
    "hopper": (
        "hopper",
        {"reuse": "false", "gather": "false", "planes": "false"},
        [
            f"{_DENSE} op=all",
            f"{_DENSE} stride=2 op=dgrad",
            f"{_DENSE} layout=nchw filter_scale=true epilogue={{bias:true,beta:1,activation:relu}}",
            "n=2 c=64 size=16 k=40 filter=1 layout=nchw",
            "n=2 c=320 size=9 k=32 filter=1 dtype=fp8_e4m3",
        ],
    ),
    "hopper-statistics": (
        "hopper",
        {"split": "1"},
        [
            f"{_DENSE} layout=nhwc,nchw statistics=batch,image",
            "n=45 c=16 size=27 k=72 filter=1 statistics=batch epilogue.beta=1",
        ],
    ),
    "hopper-reuse": ("hopper", {"reuse": "true"}, ["n=24 c=72 size=15x13 k=88 filter=3 pad=1 op=fprop,wgrad"]),
    "hopper-gather": (
        "hopper",
        {"gather": "true"},
        [f"{_DENSE} dtype=fp32 op=all", f"{_DENSE} layout=nchw dtype=tf32,fp16 op=fprop,wgrad", f"{_STEM} dtype=fp32"],
    ),
    "hopper-planes": (
        "hopper",
        {"planes": "true"},
        [
            f"{_DENSE} layout=nchw dtype=tf32 op=all",
            "n=45 c=24 size=30x28 k=40 filter=3 stride=2 pad=1 layout=nchw op=all",
            "n=2 c=3 size=37x40 k=24 filter=5 stride=2 pad=2 op=wgrad",
        ],
    ),
    "hopper-block": ("hopper", {"block": "4"}, ["n=3 c=40 size=31x26 k=3 filter=3 pad=1 layout=nhwc,nchw"]),
    "hopper-paired": ("hopper", {"paired": "true"}, [f"{_DENSE} dtype=fp16,tf32 layout=nhwc,nchw op=wgrad"]),
    "hopper-swapped": ("hopper", {"swapped": "true"}, ["n=61 c=40 size=7 k=760 filter=1 epilogue.bias=true"]),
    "hopper-stack": ("hopper", {"stack": "3"}, ["n=3 c=20 size=13x16 k=24 filter=3 pad=1 layout=nchw op=wgrad"]),
    "hopper-split": ("hopper", {"split": "2"}, ["n=1 c=256 size=7 k=64 filter=3 pad=1"]),
    "hopper-dynamic": ("hopper", {"dynamic": "true"}, [_MANY_TILES]),
    "hopper-winograd-2": (
        "hopper",
        {"winograd": "2"},
        [f"{_DEEP} op=dgrad", f"{_DEEP} layout=nchw filter_scale=true epilogue={{bias:true,beta:1,activation:relu}}"],
    ),
    "hopper-winograd-4": ("hopper", {"winograd": "4"}, [_DEEP, f"{_DEEP} layout=nchw op=dgrad"]),
    "mma": ("mma", {}, [f"{_DENSE} op=all", "n=2 c=5 size=11 k=7 filter=3 dtype=tf32 op=fprop,wgrad"]),
    "mma-runtime": ("mma", {"shapes": "runtime"}, [f"{_DENSE} op=fprop,wgrad"]),
    "stem": ("stem", {"wgmma": "false"}, [f"{_STEM} layout=nhwc,nchw"]),
    "stem-wgmma": ("stem", {"wgmma": "true"}, [_STEM]),
    "stem-dynamic": ("stem", {"wgmma": "false", "dynamic": "true"}, [_MANY_PATCHES]),
    "stem-wgmma-dynamic": ("stem", {"wgmma": "true", "dynamic": "true"}, [_MANY_PATCHES]),
    "grouped": ("grouped", {}, [_GROUPED]),
    "grouped-gather": ("grouped", {"gather": "true"}, [f"{_GROUPED} layout=nchw dtype=fp16,tf32"]),
    "grouped-stages": (
        "grouped",
        {"stages": "2"},
        ["n=45 c=64 groups=8 size=27x29 k=64 filter=3 pad=1 dtype=fp16,tf32"],
    ),
    "grouped-wide": (
        "grouped",
        {},
        [f"{_GROUPED} dtype=tf32,fp32", "n=2 c=32 groups=2 size=9 k=6 filter=1 dtype=fp32"],
    ),
    "depthwise-cores": (
        "depthwise",
        {"method": "cores"},
        [f"{_DEPTHWISE} op=fprop,wgrad", "n=300 c=3,4 groups=depthwise size=40 filter=3 op=wgrad"],
    ),
    "depthwise-bands": ("depthwise", {"method": "bands"}, [f"{_DEPTHWISE} op=fprop,wgrad"]),
    "depthwise-strips": ("depthwise", {"method": "strips"}, [_DEPTHWISE]),
    "depthwise-slide": (
        "depthwise",
        {"method": "slide"},
        [f"n=3 c=24 groups=depthwise size={size} filter=5 stride=1,2 pad=2 op=wgrad" for size in ("19x21", "4x9x150")],
    ),
    "depthwise-loops": ("depthwise", {"method": "loops"}, [f"{_DEPTHWISE} stride=2 op=fprop,dgrad dynamic=all"]),
    "simt": (
        "simt",
        {"split": "1"},
        ["n=3 c=20 size=15x13 k=22 filter=3 stride=2 pad=1 dtype=fp32 op=fprop,dgrad layout=nhwc,nchw"],
    ),
    "simt-split": ("simt", {}, [f"{_DENSE} dtype=fp32,fp64 op=fprop,wgrad"]),
    "direct": ("direct", {}, [f"{_DENSE} dtype=fp32 op=all", "n=9 c=2 size=50 k=2 filter=3 dtype=fp64 op=wgrad"]),
}


def arguments(kernel, pinned, problems):
    """For `convprof run`."""
    pins = [f"--config={key}={value}" for key, value in pinned.items()]
    return [*problems, "--kernel", kernel, *pins, "--tune", "off", "--check-only"]
