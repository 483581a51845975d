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


def pixel_rows(tensor: Tensor, moves: bool, rows: int) -> bytes:
    """Over [channel, pixel, offset]. The last axis moves the whole tensor in steps of 16 bytes."""
    n, channels, height, width = tensor.shape
    step = 16 // ELEMENTS[tensor.dtype].bytes
    return _tiled(tensor, (channels, n * height * width, 2**31 if moves else 1), (tensor.strides[3], step), rows)


def filter_rows(w: Tensor, rows: int) -> bytes:
    """Over [channel, filter, tap]."""
    k, c, r, s = w.shape
    return _tiled(w, (c, k, r * s), (w.strides[0], c), rows)


def im2col(x: Tensor, problem: Problem, pixels: int) -> bytes:
    """It has no axis to spare, so a device offset is added to the channel, and no tail of channels is cut off."""
    from cuda.bindings import driver as cu

    (n, c, h, w), (n_stride, _, h_stride, w_stride) = x.shape, x.strides
    extents = (2**31 if problem.view_of("x").device_offset else c, w, h, n)
    box = [*corners(problem), ROW_BYTES // ELEMENTS[x.dtype].bytes, pixels]
    steps = (1, *problem.stride[::-1], 1)
    return _encode(cu.cuTensorMapEncodeIm2col, x, extents, (w_stride, h_stride, n_stride), box, steps)


def _tiled(tensor: Tensor, extents: Sequence[int], strides: Sequence[int], rows: int) -> bytes:
    from cuda.bindings import driver as cu

    box = [cu.cuuint32_t(each) for each in (ROW_BYTES // ELEMENTS[tensor.dtype].bytes, rows, 1)]
    return _encode(cu.cuTensorMapEncodeTiled, tensor, extents, strides, [box], (1, 1, 1))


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
