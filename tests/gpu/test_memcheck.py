import shutil

import pytest

from tests.gpu.findings import assert_sanitizer_is_clean
from tests.gpu.test_depthwise import ODD_ROWS, VOLUMES, strip_problems
from tests.gpu.test_hopper import PREFETCHED
from tests.gpu.test_kernels import CLAIMED, square_problems
from tests.random_problems import depthwise_problems, grouped_problems, wide_problems

pytestmark = pytest.mark.gpu


def in_shards(name, kernel, sources):
    return {f"{name}-{index}": (kernel, [*sources, "--shard", f"{index}/8"]) for index in range(1, 9)}


MEMCHECKS = {
    "direct": ("direct", ["edge", "fused"]),
    # hopper has over 700 cases in each, which take many minutes in one process.
    **in_shards("hopper-edge", "hopper", ["edge", "n=37 c=136 size=29x27 k=328 filter=3 pad=1 op=all"]),
    **in_shards("hopper-fused", "hopper", ["fused", *wide_problems(2, 12, images=(1, 3, 40))]),
    "hopper-widest-taps": ("hopper", ["n=37 c=128 size=29x27 k=256 filter=3x4 dilation=1x2 pad=1x3 op=wgrad"]),
    "hopper-prefetch": (
        "hopper",
        [*PREFETCHED, "--config=tile_m=128", "--config=pingpong=true", "--config=row_bytes=128"],
    ),
    "mma-edge": ("mma", ["edge"]),
    "mma-fused": ("mma", ["fused", *wide_problems(3, 8)]),
    "stem": ("stem", ["edge", "fused", *wide_problems(4, 8, op="fprop", groups=1, c=[1, 3, 4])]),
    "squares": ("stem", [*square_problems(5, 7), "--config", "wgmma=true"]),
    **{f"{kernel}-claims": (kernel, [each[0], "--config", "dynamic=true"]) for kernel, each in CLAIMED.items()},
    "depthwise": ("depthwise", ["edge", "fused", *depthwise_problems(6, 10, images=(1, 3, 70))]),
    "strips": (
        "depthwise",
        ["n=5 c=20 groups=depthwise size=14,37 filter=7 pad=3 layout=nhwc,nchw", *strip_problems(9, 6)],
    ),
    "volumes": ("depthwise", [VOLUMES[0], ODD_ROWS[1]]),
    "grouped": ("grouped", ["fused", *grouped_problems(7, 6, images=(1, 3, 70))]),
}


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(("kernel", "sources"), MEMCHECKS.values(), ids=MEMCHECKS)
def test_memcheck_is_clean(kernel, sources, tmp_path, hopper):
    assert_sanitizer_is_clean("memcheck", [*sources, "--kernel", kernel, "--tune", "full", "--check-only"], tmp_path)
