"""A kernel in the short form: one matrix product for each filter tap, on the CPU.

convprof run smoke --device cpu --kernel examples/tap_by_tap.py --kernel numpy
"""

from typing import Any

import numpy as np

from convprof.kernel import Problem

DEVICE = "cpu"


def supports(problem: Problem) -> str | None:
    if problem.op != "fprop" or problem.groups != 1:
        return "takes only fprop without groups"
    if not {problem.dtype, problem.out_dtype} <= {"fp16", "bf16", "fp32"}:
        return "takes only fp16, bf16 and fp32"
    if min(map(min, problem.pad)) < 0:
        return "takes no negative padding"
    return None


def run(problem: Problem, x: Any, w: Any, y: Any) -> None:
    padded = np.pad(x.astype(np.float32), ((0, 0), (0, 0), *problem.pad))
    sums = np.zeros((problem.n, *problem.out_size, problem.k), np.float32)
    for tap in np.ndindex(*problem.filter):
        axes = zip(tap, problem.dilation, problem.stride, problem.out_size, strict=True)
        window = (slice(at * gap, at * gap + (out - 1) * stride + 1, stride) for at, gap, stride, out in axes)
        sums += np.tensordot(padded[:, :, *window], w[:, :, *tap].astype(np.float32), (1, 1))
    y[...] = np.moveaxis(sums, -1, 1)
