"""Tensor maps, which tell TMA how to cut a tensor into swizzled rows."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from convprof.kernel import ELEMENTS, Tensor, TensorMapLayout, Unsupported, exceeds, tensor_map

from ..shared.gemm import LARGEST_TMA_STRIDE, Axis, Gemm

UNUSED = bytes(128)
_Corners = tuple[tuple[int, ...], tuple[int, ...]]
MOST_IM2COL_ROWS = 1024
_BITS = {1: 16, 2: 8, 3: 5}  # that TMA has for a corner and for a tap's offset, by rank


def fits_im2col(axes: Sequence[Axis]) -> bool:
    half = 2 ** (_BITS[len(axes)] - 1)
    limits = [
        pair for corners in _corners(axes) for corner in corners for pair in ((-half, corner), (corner, half - 1))
    ]
    limits += [pair for axis in axes for pair in ((axis.reach, 2 * half - 1), (axis.stride, LARGEST_TMA_STRIDE))]
    return not any(exceeds(*pair) for pair in limits)


def _corners(axes: Sequence[Axis]) -> _Corners:
    """How far the first tap may lie outside the image at each end, innermost axis first."""
    upper = [axis.origin + (axis.rows - 1) * axis.stride - (axis.size - 1) for axis in axes]
    return tuple(axis.origin for axis in axes)[::-1], tuple(upper[::-1])


def output_rows(out: Tensor, moves: bool, rows: int) -> bytes:
    """The map of `pixel_rows` for stores, which keep all of their bits."""
    return pixel_rows(replace(out, dtype="fp32") if out.dtype == "tf32" else out, moves, rows)


def pixel_rows(tensor: Tensor, moves: bool, rows: int, row_bytes: int = 128) -> bytes:
    """A tiled map over [channel, pixel, offset]. The last axis moves the whole tensor in steps of 16 bytes."""
    n, channels, *size = tensor.shape
    strides = (tensor.strides[-1], 16 // ELEMENTS[tensor.dtype].bytes)
    return _tiled(tensor, (channels, n * prod(size), 2**31 if moves else 1), strides, row_bytes, rows)


def planes(tensor: Tensor, channels: int) -> bytes:
    """A tiled map over [pixel, channel, image]."""
    n, c, *size = tensor.shape
    return _tiled(tensor, (prod(size), c, n), (tensor.strides[1], tensor.strides[0]), 128, channels)


def filter_rows(w: Tensor, gemm: Gemm, rows: int, row_bytes: int, taps: int) -> bytes:
    """A tiled map over [channel, filter, tap]. Each bf16 part of a tap counts as a tap."""
    width, filters = gemm.source.width, gemm.problem.groups * gemm.phases * gemm.columns
    all_taps, w = gemm.taps * gemm.parts, replace(w, dtype=gemm.dtype)
    return _tiled(w, (width, filters, all_taps), (all_taps * width, width), row_bytes, rows, taps * gemm.parts)


def im2col(tensor: Tensor, axes: Sequence[Axis], moves: bool, rows: int, row_bytes: int = 128) -> bytes:
    """This map has no axis to spare, so a device offset is added to the channel, and channels are then unbounded."""
    (n, c, *size), (n_stride, _, *strides) = tensor.shape, tensor.strides
    axes = axes[-len(size) :]
    box = [row_bytes // ELEMENTS[tensor.dtype].bytes, rows]
    steps = (1, *(axis.stride for axis in axes[::-1]), 1)
    extents = (2**31 if moves else c, *size[::-1], n)
    return _encode(tensor, extents, (*strides[::-1], n_stride), box, steps, row_bytes, _corners(axes))


def _tiled(
    tensor: Tensor, extents: Sequence[int], strides: Sequence[int], row_bytes: int, rows: int, depth: int = 1
) -> bytes:
    box = [row_bytes // ELEMENTS[tensor.dtype].bytes, rows, depth]
    return _encode(tensor, extents, strides, box, (1, 1, 1), row_bytes)


def _encode(
    tensor: Tensor,
    extents: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    steps: Sequence[int],
    row_bytes: int,
    corners: _Corners | None = None,
) -> bytes:
    size = ELEMENTS[tensor.dtype].bytes
    strides_bytes = tuple(stride * size for stride in strides)
    shape = (size, tuple(extents), strides_bytes, tuple(box), tuple(steps), row_bytes, corners)
    layout = TensorMapLayout(*shape, rounds_to_tf32=tensor.dtype == "tf32")
    try:
        return tensor_map(tensor.pointer, layout)
    except Unsupported as refusal:
        # cuda.h asks that each stride cover the axis before it. Some of ours overlap, which a driver may not take.
        raise Unsupported(f"{refusal}; mma takes this problem") from None
