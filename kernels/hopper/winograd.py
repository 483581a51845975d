"""Winograd's F(2×2, 3×3) and F(4×4, 3×3) for true fp32: the transforms of winograd.cu, around the GEMM of hopper.cu."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from math import ceil, gcd, log2, prod
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np

from convprof.kernel import Config, Operands, Problem, types_header

from ..shared.gemm import Gemm, alignment, round_up
from ..shared.hardware import Hardware
from ..shared.packing import BUFFER_ALIGNMENT
from ..shared.planning import Arguments, DeviceFunction, Outputs
from ..shared.structs import Pointer, Struct, constants
from .plan import ForwardPlan

# By the side of an output tile. The last point is at infinity. For F(4×4), these have half the error of 0, ±1 and ±2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_FEWEST_CHANNELS = 64  # that are summed. With fewer, the error of F(4×4) nears twice that of a sequential sum
_FEWEST_OUTPUTS = 64  # pixels, and channels. With fewer, the check can take an outlier's rounding for a dropped bit
_MOST_SLOWDOWN = 1.25  # of an estimate, against the best without a transform
_MOST_PLANS = 8  # for each side
_MOST_WORKSPACE_BYTES = 8 << 30
_GEMM_KEYS = ("row_bytes", "tile_m", "tile_n", "consumers", "pingpong", "resident", "split")

_THREADS = 128
_VECTOR = 4  # the channels that one thread transforms
_SECTOR = 8  # channels, to a multiple of which each point is padded


def matrices(side: int) -> dict[str, Any]:
    """Bᵀ, G and Aᵀ by the Toom-Cook construction, and the factor that undoes the scaling of the first two.

    Those are scaled by powers of two until no transformed element can exceed the largest of the originals, so that
    none overflows.
    """
    points = _POINTS[side]
    others = [[other for other in points if other != point] for point in points]
    to_inputs = np.array([*([*np.poly(roots)[::-1], 0] for roots in others), np.poly(points)[::-1]])
    divisors = [prod(point - root for root in roots) for point, roots in zip(points, others, strict=True)]
    to_filters = np.vstack([np.vander(points, 3, increasing=True) / np.c_[divisors], [0, 0, 1]])
    to_outputs = np.column_stack([np.vander(points, side, increasing=True).T, np.eye(side)[-1]])
    input_gain, filter_gain = (2 ** ceil(log2(abs(each).sum(axis=1).max())) for each in (to_inputs, to_filters))
    return {
        "INPUT_MATRIX": (to_inputs / input_gain).tolist(),
        "FILTER_MATRIX": (to_filters / filter_gain).tolist(),
        "OUTPUT_MATRIX": to_outputs.tolist(),
        "GAIN": (input_gain * filter_gain) ** 2,
    }


@dataclass(frozen=True)
class Tiling:
    """A problem whose output is cut into squares of `side` pixels."""

    problem: Problem
    side: int

    @cached_property
    def gemm(self) -> Gemm:
        """Of the problem itself. Its axes and filters state a dgrad as an fprop."""
        return Gemm(self.problem, "fp32", width_bytes=4 * _SECTOR, is_gathered=True)

    @property
    def points(self) -> int:
        return (self.side + 2) ** 2

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(ceil(axis.out_size / self.side) for axis in self.gemm.axes[1:])

    @property
    def tiles(self) -> int:
        return self.problem.n * prod(self.size)

    @property
    def depth(self) -> int:
        return self.gemm.source.width

    @property
    def columns(self) -> int:
        return round_up(self.gemm.columns, _SECTOR)

    def transformed_bytes(self, rows: int, channels: int) -> int:
        return round_up(4 * rows * self.points * channels, BUFFER_ALIGNMENT)

    @property
    def input_bytes(self) -> int:
        return self.transformed_bytes(self.tiles, self.depth)

    @property
    def product_bytes(self) -> int:
        return self.transformed_bytes(self.tiles, self.columns)

    @cached_property
    def restated(self) -> Problem:
        """A 1×1 convolution with a pixel for each tile, and a group for each point."""
        channels = {"c": self.points * self.depth, "k": self.points * self.columns, "groups": self.points}
        shape = {"n": self.problem.n, "size": self.size, "filter": (1, 1), "layout": "nhwc"}
        return Problem.from_stated({**channels, **shape, "dtype": "fp32"})

    @property
    def is_usable(self) -> bool:
        problem = self.problem
        is_regular = (problem.filter, problem.stride, problem.dilation, problem.groups) == ((3, 3), (1, 1), (1, 1), 1)
        if problem.dtype != "fp32" or not is_regular:
            return False
        if self.gemm.source.channels < _FEWEST_CHANNELS or min(self.gemm.rows, self.gemm.columns) < _FEWEST_OUTPUTS:
            return False
        # Only F(2×2) is exact on whole numbers, which the check demands before an epilogue or a narrower type.
        is_exact_enough = self.side == 2 or (problem.out_dtype == "fp32" and not problem.epilogue)
        return is_exact_enough and self.input_bytes + self.product_bytes <= _MOST_WORKSPACE_BYTES


@dataclass(frozen=True, slots=True)
class TransformPointers(Struct):
    outputs: Outputs
    x: Annotated[int, Pointer("const float", "a")]
    x_offset: Annotated[int, Pointer("const i64", "a_offset")]
    w: Annotated[int, Pointer("const float", "b")]
    workspace: Annotated[int, Pointer("float", "workspace")]
    prepared: Annotated[int, Pointer("float", "prepared")]


@dataclass(frozen=True)
class _Transform(DeviceFunction):
    """The three functions are in one binary."""

    tiling: Tiling

    source = Path(__file__).with_name("winograd.cu")
    structs = (TransformPointers,)
    threads = _THREADS

    @property
    def _warp_shape(self) -> tuple[int, int]:
        """The vectors and the tiles that neighbouring threads take. With channels first, a warp spreads over both."""
        return (1, 1) if self.tiling.problem.channels_last else (4, 8)

    def _blocks(self, channels: int) -> int:
        vectors, tiles = self._warp_shape
        return ceil(round_up(channels // _VECTOR, vectors) * round_up(self.tiling.tiles, tiles) / _THREADS)

    def headers(self) -> dict[str, str]:
        tiling, problem, gemm = self.tiling, self.tiling.problem, self.tiling.gemm
        if problem.channels_last:
            loaded, stored = (gcd(_VECTOR, alignment(problem, each)) for each in (gemm.source.tensor, gemm.out_tensor))
        else:
            loaded, stored = 1, gcd(tiling.side, gemm.axes[2].out_size, *problem.strides(gemm.out_tensor)[:-1])
        values = {"side": tiling.side, "threads": _THREADS, "vector": _VECTOR, "loaded": loaded, "stored": stored}
        values |= {"channels": gemm.source.channels, "depth": tiling.depth, "columns": tiling.columns}
        values |= zip(("tiles_h", "tiles_w", "near_vectors", "near_tiles"), tiling.size + self._warp_shape, strict=True)
        macros = {name: str(each).replace("[", "{").replace("]", "}") for name, each in matrices(tiling.side).items()}
        macros |= {"GEMM": gemm.shape.constant(), "FILTERS": gemm.filters.constant(), "COMPILED_SHAPES": "1"}
        return {"constants.cuh": constants(values, macros), **types_header(problem)}

    def arguments(self, operands: Operands) -> Arguments:
        return [TransformPointers.pointing_to(operands)]


class _FilterTransform(_Transform):
    function = "winograd_filters"
    starts_early = False

    @property
    def grid(self) -> int:
        return ceil(self.tiling.columns * self.tiling.depth / _THREADS)

    @property
    def prepared_bytes(self) -> int:
        return self.tiling.transformed_bytes(self.tiling.columns, self.tiling.depth)

    def passed_on(self, operands: Operands) -> Operands:
        transformed = replace(operands.b, pointer=operands.prepared)
        return replace(operands, b=transformed, prepared=operands.prepared + self.prepared_bytes)


class _InputTransform(_Transform):
    function = "winograd_input"

    @property
    def grid(self) -> int:
        return self._blocks(self.tiling.depth)

    @property
    def workspace_bytes(self) -> int:
        return self.tiling.input_bytes

    def passed_on(self, operands: Operands) -> Operands:
        transformed = replace(operands.a, pointer=operands.workspace)
        return replace(operands, a=transformed, a_offset=None, workspace=operands.workspace + self.workspace_bytes)


class _OutputTransform(_Transform):
    function = "winograd_output"

    @property
    def scalars(self) -> int:
        return len(self.tiling.problem.scalars)

    @property
    def grid(self) -> int:
        return self._blocks(self.tiling.columns)


@dataclass(frozen=True)
class WinogradPlan(ForwardPlan):
    """The plan of the restated problem, which is its `problem`, with the transforms before and after it.

    A transform spreads an infinity, or an outlier's rounding error, over a tile, so nobody must get one by default.
    These plans therefore follow the ranked ones, and their configs share no key with those.
    """

    tiling: Tiling = field(kw_only=True)

    dynamic_fields = ()

    @classmethod
    def serves(cls, problem: Problem, config: Config) -> bool:
        return "winograd" in config

    @classmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterator[Self]:
        return iter(())

    @classmethod
    def pinnable(cls, problem: Problem, hardware: Hardware, ranked: Sequence[Self]) -> Iterator[Self]:
        tilings = [tiling for side in _POINTS if (tiling := Tiling(problem, side)).is_usable]
        most_clocks = _MOST_SLOWDOWN * cls.least_clocks(problem, hardware) if tilings else 0
        found: list[Self] = []
        for tiling in tilings:
            plans = (cls._around(plan, tiling) for plan in ForwardPlan.candidates(tiling.restated, hardware))
            best = sorted(plans, key=cls.estimate_clocks)[:_MOST_PLANS]
            found += best if best and best[0].estimate_clocks() <= most_clocks else []
        return iter(sorted(found, key=cls.estimate_clocks))

    @classmethod
    def _around(cls, plan: ForwardPlan, tiling: Tiling) -> Self:
        return cls(**{each.name: getattr(plan, each.name) for each in fields(plan)}, tiling=tiling)

    @cached_property
    def config(self) -> dict[str, Any]:
        values = {key: getattr(self.mode if key == "row_bytes" else self, key) for key in _GEMM_KEYS}
        return {"winograd": self.tiling.side} | {f"gemm_{key}": value for key, value in values.items()}

    @classmethod
    def from_config(cls, problem: Problem, hardware: Hardware, config: Config) -> Self:
        tiling = Tiling(problem, config["winograd"])
        inner = {key: config[f"gemm_{key}"] for key in _GEMM_KEYS} | {"gather": True}
        return cls._around(ForwardPlan.from_config(tiling.restated, hardware, inner), tiling)

    @property
    def preparing(self) -> Sequence[DeviceFunction]:
        return [_FilterTransform(self.tiling), *super().preparing]

    @property
    def before(self) -> Sequence[DeviceFunction]:
        return [_InputTransform(self.tiling)]

    @property
    def after(self) -> Sequence[DeviceFunction]:
        return [_OutputTransform(self.tiling)]

    @property
    def workspace_bytes(self) -> int:
        return self.tiling.product_bytes

    def arguments(self, operands: Operands) -> Arguments:
        products = replace(operands.out, pointer=operands.workspace, dtype="fp32")
        return super().arguments(replace(operands, out=products, out_offset=None, bias=None, residual=None))

    @property
    def copy_clocks(self) -> float:
        """The time of both transforms. `copy_rate` counts each byte once, though it is both read and written."""
        moved_bytes = self.tiling.problem.bytes + self.tiling.input_bytes + self.tiling.product_bytes
        return moved_bytes / (2 * self.costs.copy_rate) + 2 * self.costs.launch_clocks
