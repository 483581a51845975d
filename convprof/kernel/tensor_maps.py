"""Tensor maps, which tell TMA how to cut a tensor into boxes."""

import ctypes
import struct
from dataclasses import dataclass
from typing import Any

from convprof.backends.cuda.driver import checked
from convprof.backends.cuda.launcher import Gap, PackedStruct, current_recording
from convprof.kernel.contract import Unsupported
from convprof.kernel.symbols import is_fixed

TENSOR_MAP_WORDS = 16
# In a recording, a map is its address, this word, and the place of its layout among the recording's `tensor_maps`.
RECORDED_MAP_MARK = int.from_bytes(b"\xffTMAmap\xff")


@dataclass(frozen=True, slots=True)
class TensorMapLayout:
    """The arguments of cuTensorMapEncodeTiled, or with `corners`, of cuTensorMapEncodeIm2col. Axis 0 is innermost."""

    element_bytes: int
    extents: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # of every axis but the innermost
    box: tuple[int, ...]  # for im2col, the channels of a pixel and the pixels of a column
    element_strides: tuple[int, ...]
    swizzle_bytes: int = 0
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # the lower and the upper
    rounds_to_tf32: bool = False  # fp32 elements are rounded to nearest as they are loaded

    @property
    def data_type(self) -> str:
        return f"CU_TENSOR_MAP_DATA_TYPE_{'TFLOAT32' if self.rounds_to_tf32 else f'UINT{8 * self.element_bytes}'}"

    @property
    def swizzle(self) -> str:
        return f"CU_TENSOR_MAP_SWIZZLE_{f'{self.swizzle_bytes}B' if self.swizzle_bytes else 'NONE'}"


def tensor_map(address: int, layout: TensorMapLayout) -> bytes:
    """A CUtensorMap, as an argument for `launcher`. Elements outside the tensor read as zero."""
    # The driver puts the address first. A plan checks that before it relies on it.
    if (recording := current_recording()) is None:
        return PackedStruct(_encode(address, layout), (0,))
    place = recording.tensor_maps.setdefault(layout, len(recording.tensor_maps))
    known, gaps = (address, []) if is_fixed(address) else (0, [Gap(0, 8, address)])
    return PackedStruct(
        struct.pack("3Q", known, RECORDED_MAP_MARK, place).ljust(8 * TENSOR_MAP_WORDS, b"\0"), (0,), gaps
    )


def _encode(address: int, layout: TensorMapLayout) -> bytes:
    from cuda.bindings import driver as cu

    box: list[Any] = (
        [*map(list, layout.corners), *layout.box] if layout.corners else [[*map(cu.cuuint32_t, layout.box)]]
    )
    result = (cu.cuTensorMapEncodeIm2col if layout.corners else cu.cuTensorMapEncodeTiled)(
        getattr(cu.CUtensorMapDataType, layout.data_type),
        len(layout.extents),
        address,
        [*map(cu.cuuint64_t, layout.extents)],
        [*map(cu.cuuint64_t, layout.strides_bytes)],
        *box,
        [*map(cu.cuuint32_t, layout.element_strides)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, layout.swizzle),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if result[0] == cu.CUresult.CUDA_ERROR_INVALID_VALUE:
        raise Unsupported("this driver refuses its TMA tensor map")
    return ctypes.string_at(checked(result).getPtr(), 8 * TENSOR_MAP_WORDS)
