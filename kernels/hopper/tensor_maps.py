"""Tensor maps, which tell the copy engine how to cut a tensor into swizzled rows of 128 bytes."""

import ctypes
from collections.abc import Sequence
from typing import Any

from convprof.kernel import ELEMENTS, Problem, Tensor, checked

from .plan import ROW_BYTES

CORNER_RANGE = range(-128, 128)
LARGEST_TAP_OFFSET = 255
LARGEST_STRIDE = 8
UNUSED = bytes(128)


def corners(problem: Problem) -> tuple[list[int], list[int]]:
    """How far the first tap may lie outside the image at each end, innermost axis first."""
    axes = list(zip(problem.pad, problem.span, strict=True))[::-1]
    return [-before for (before, _), _ in axes], [after - span + 1 for (_, after), span in axes]


def tiled(tensor: Tensor, extents: Sequence[int], strides: Sequence[int], rows: int) -> bytes:
    """Over [channel, row, layer]; `strides` are of the last two, in elements. A box has `rows` rows of one layer."""
    from cuda.bindings import driver as cu

    box = [cu.cuuint32_t(each) for each in (ROW_BYTES // ELEMENTS[tensor.dtype].bytes, rows, 1)]
    return _encode(cu.cuTensorMapEncodeTiled, tensor, extents, strides, [box], (1, 1, 1))


def im2col(x: Tensor, problem: Problem, pixels: int) -> bytes:
    from cuda.bindings import driver as cu

    (n, c, h, w), (n_stride, _, h_stride, w_stride) = x.shape, x.strides
    box = [*corners(problem), ROW_BYTES // ELEMENTS[x.dtype].bytes, pixels]
    steps = (1, *problem.stride[::-1], 1)
    return _encode(cu.cuTensorMapEncodeIm2col, x, (c, w, h, n), (w_stride, h_stride, n_stride), box, steps)


def _encode(
    encode: Any, tensor: Tensor, extents: Sequence[int], strides: Sequence[int], box: list[Any], steps: Sequence[int]
) -> bytes:
    from cuda.bindings import driver as cu

    size = ELEMENTS[tensor.dtype].bytes
    result = encode(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
        len(extents),
        tensor.pointer,
        [cu.cuuint64_t(extent) for extent in extents],
        [cu.cuuint64_t(stride * size) for stride in strides],
        *box,
        [cu.cuuint32_t(step) for step in steps],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(result).getPtr(), len(UNUSED))
