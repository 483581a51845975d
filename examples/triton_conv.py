"""A 2D forward convolution in Triton, as an implicit GEMM.

convprof run resnet50 --set n=8 --kernel examples/triton_conv.py --kernel cudnn
"""

from math import prod
from typing import Any

import triton
import triton.language as tl

from convprof.kernel import Problem

DEVICE = "cuda"
ARRAYS = "torch"

TILE_PIXELS, TILE_FILTERS, TILE_CHANNELS = 128, 64, 32


def supports(problem: Problem) -> str | None:
    if (problem.op, problem.layout, problem.groups) != ("fprop", "nhwc", 1):
        return "needs dense 2D fprop, channels last"
    if problem.dtype not in ("fp16", "bf16") or problem.out_dtype != problem.dtype:
        return "needs fp16 or bf16, in and out"
    if max(prod(problem.shape(tensor)) for tensor in "xwy") >= 2**31:
        return "needs tensors of under 2^31 elements"
    return None


def run(problem: Problem, x: Any, w: Any, y: Any) -> None:
    pixels = problem.n * prod(problem.out_size)
    grid = (triton.cdiv(pixels, TILE_PIXELS), triton.cdiv(problem.k, TILE_FILTERS))
    window = (*problem.filter, *problem.stride, *problem.dilation, problem.pad[0][0], problem.pad[1][0])
    tile = (TILE_PIXELS, TILE_FILTERS, TILE_CHANNELS)
    fprop[grid](x, w, y, pixels, problem.c, problem.k, *problem.size, *problem.out_size, *window, *tile)


# fmt: off
@triton.jit
def fprop(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, PIXELS: tl.constexpr, C: tl.constexpr, K: tl.constexpr,
    H: tl.constexpr, W: tl.constexpr, P: tl.constexpr, Q: tl.constexpr, R: tl.constexpr, S: tl.constexpr,
    STRIDE_H: tl.constexpr, STRIDE_W: tl.constexpr, DILATION_H: tl.constexpr, DILATION_W: tl.constexpr,
    PAD_H: tl.constexpr, PAD_W: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_C: tl.constexpr,
):
    # fmt: on
    pixel = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    k = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for tap in range(R * S):
        row = pixel // Q % P * STRIDE_H - PAD_H + tap // S * DILATION_H
        column = pixel % Q * STRIDE_W - PAD_W + tap % S * DILATION_W
        inside = (pixel < PIXELS) & (row >= 0) & (row < H) & (column >= 0) & (column < W)
        source = x + ((pixel // (P * Q) * H + row) * W + column) * C
        for first in range(0, C, TILE_C):
            c = first + tl.arange(0, TILE_C)
            inputs = tl.load(source + c[None, :], inside & (c[None, :] < C), other=0.0)
            filters = tl.load(w + (k * R * S + tap) * C + c[:, None], (k < K) & (c[:, None] < C), other=0.0)
            sums = tl.dot(inputs, filters, sums)
    tl.store(y + pixel * K + k, sums.to(y.dtype.element_ty), (pixel < PIXELS) & (k < K))
