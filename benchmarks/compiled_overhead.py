"""The host's time for a layer of a compiled model, with each back end: python -m benchmarks.compiled_overhead

The layers are so small that the GPU waits for the host, and convprof is made to take them all.
"""

import copy
import sys
from functools import partial

import torch
from torch import nn

from benchmarks.compiled_models import BACK_ENDS, DEVICE, inference, training_step
from benchmarks.swapped_models import interleaved_ms
from convprof.api.compiler import backend
from convprof.report.tables import write_table

DEPTH = 40
LAYERS = {  # groups, type and layout
    "dense, bf16 nhwc": (1, torch.bfloat16, torch.channels_last),
    "depthwise, fp32 nchw": (64, torch.float32, torch.contiguous_format),
}


def main() -> None:
    backend._LEAST_GAIN, rows = 0, []
    torch.compiler.config.recompile_limit = 2 * len(LAYERS) * len(BACK_ENDS)
    for name, (groups, dtype, layout) in LAYERS.items():
        model = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1, groups=groups, bias=False) for _ in range(DEPTH)))
        model, x = (each.to(DEVICE, dtype, memory_format=layout) for each in (model, torch.randn(2, 64, 14, 14)))
        for work, run in (("forward", inference), ("forward and backward", partial(training_step, mixed=False))):
            compiled = (torch.compile(copy.deepcopy(model), backend=each, dynamic=False) for each in BACK_ENDS)
            steps = [partial(run, each, [x]) for each in compiled]
            interleaved_ms(steps)
            times_us = {
                f"µs, {each}": 1e3 * ms / DEPTH for each, ms in zip(BACK_ENDS, interleaved_ms(steps), strict=True)
            }
            rows.append({"layer": name, "work": work, **times_us})
    write_table(list(rows[0]), rows, sys.stdout)


if __name__ == "__main__":
    main()
