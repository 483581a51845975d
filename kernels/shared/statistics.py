"""The sums of each output channel and of its squares, which a batch or group norm needs.

A plan may leave partial sums in the workspace as it stores its outputs. For any other, statistics.cu reads the output
again. The split-K reducer then adds up the parts, each of which is laid out as the statistics are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, gcd, prod
from pathlib import Path
from typing import Annotated

from convprof.kernel import ELEMENTS, ROLES, Operands, Problem

from .gemm import VECTOR_BYTES
from .hardware import Hardware
from .planning import Arguments, DeviceFunction, Plan, even_share
from .split_k import Slices, WgradReducer
from .structs import I64, Pointer, Struct, constants

_THREADS = 256
_BLOCKS_PER_SM = 4
_MOST_LANES = 32  # that take different channels of one pixel
_FEWEST_PIXELS_A_THREAD = 8


def statistics_functions(problem: Problem, plan: Plan) -> Sequence[DeviceFunction]:
    """The functions that end a call."""
    if not problem.statistics:
        return ()
    reading = [] if plan.statistics_parts else [_SumOutputs(problem, plan.hardware)]
    parts, size = plan.statistics_parts or reading[0].parts, prod(problem.statistics_shape)
    in_fp32 = replace(problem, dtype="fp32", out_dtype="fp32", epilogue=None)
    return [*reading, _AddParts(in_fp32, plan.hardware, parts, size, Slices(parts, 1, size))]


def reading_clocks(plan: Plan) -> float:
    """The time that a plan loses if its output has to be read again."""
    problem, hardware = plan.problem, plan.hardware
    if not problem.statistics or plan.statistics_parts:
        return 0
    return output_bytes(problem) / hardware.memory_rate + hardware.costs.hopper.launch_clocks


def output_bytes(problem: Problem) -> int:
    return prod(problem.shape(ROLES[problem.op][2])) * ELEMENTS[problem.out_dtype].bytes


class _AddParts(WgradReducer):
    def destination(self, operands: Operands) -> Arguments:
        assert operands.statistics
        return super().destination(replace(operands, out=operands.statistics))


@dataclass(frozen=True, slots=True)
class Summed(Struct):
    out: Annotated[int, Pointer("const OUT", "out")]
    parts: Annotated[int, Pointer("float", "workspace")]
    pixels: I64  # of an image
    share: I64  # the pixels of a block
    images: int
    channels: int
    slabs: int


@dataclass(frozen=True)
class _SumOutputs(DeviceFunction):
    """statistics.cu explains the terms. No size is compiled in, so that few binaries serve a whole model."""

    problem: Problem
    hardware: Hardware

    source = Path(__file__).with_name("statistics.cu")
    function = "sum_outputs"
    structs = (Summed,)
    threads = _THREADS

    @cached_property
    def _extents(self) -> tuple[int, int, int]:
        """The images, channels and pixels. With channels last, a whole batch is laid out as one image is."""
        n, channels, *size = self.problem.shape(ROLES[self.problem.op][2])
        images = self.problem.statistics_shape[0] if self.problem.channels_last else n
        return images, channels, n // images * prod(size)

    @property
    def _run(self) -> int:
        most = VECTOR_BYTES // max(2, ELEMENTS[self.problem.out_dtype].bytes)
        return gcd(most, self._extents[1]) if self.problem.channels_last else 1

    @property
    def _lanes(self) -> int:
        return even_share(self._extents[1] // self._run, _MOST_LANES) if self.problem.channels_last else 1

    @property
    def _slabs(self) -> int:
        return ceil(self._extents[1] / (self._run * self._lanes))

    @cached_property
    def _share(self) -> int:
        images, _, pixels = self._extents
        shares = max(1, _BLOCKS_PER_SM * self.hardware.sm_count // (images * self._slabs))
        return max(ceil(pixels / shares), _FEWEST_PIXELS_A_THREAD * (_THREADS // self._lanes))

    @property
    def parts(self) -> int:
        return self.grid // self._slabs // self.problem.statistics_shape[0]

    @property
    def grid(self) -> int:
        images, _, pixels = self._extents
        return ceil(pixels / self._share) * images * self._slabs

    def headers(self) -> dict[str, str]:
        values = {"run": self._run, "lanes": self._lanes, "threads": _THREADS}
        values["channels_last"] = self.problem.channels_last
        return {"constants.cuh": constants(values, {"OUT": self.problem.out_dtype})}

    def arguments(self, operands: Operands) -> Arguments:
        images, channels, pixels = self._extents
        sizes = {"pixels": pixels, "share": self._share, "images": images, "channels": channels, "slabs": self._slabs}
        return [Summed.pointing_to(operands, **sizes)]
