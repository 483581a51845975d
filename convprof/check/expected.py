"""What each output should be, and how far from that it may lie, for one pattern of input."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from convprof.backends.device import Array
from convprof.check import bounds, inputs
from convprof.check.bounds import Ranged, through_epilogue
from convprof.check.inputs import OUTLIERS, Pattern
from convprof.check.numbers import decode, round_whole_numbers, value_range
from convprof.check.operands import Arena
from convprof.check.reference import WHOLE, Block, Reference
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import Problem


@dataclass(frozen=True, slots=True)
class Touched:
    """The outputs whose sums hold the 24-bit outlier, with the bound of a kernel that uses no transform."""

    indices: Array
    bound: Array | float


@dataclass(frozen=True, slots=True)
class Expected:
    block: Block
    values: Array
    bound: Array | float
    undefined: Array | None = None  # where the epilogue has no finite value, and any output will do
    touched: Touched | None = None

    def shares(self, xp: Any, got: Array) -> Array:
        """Each error as a share of its bound. This overwrites `got`."""
        with np.errstate(all="ignore"):
            got -= self.values
            got /= self.bound
            if self.undefined is not None:
                got = xp.where(self.undefined, 0.0, got)
            return xp.abs(got, out=got)


class Expectation:
    """`problem` has the shapes of the arena's. `replaced` has bits to use in place of some of its inputs."""

    def __init__(
        self, arena: Arena, problem: Problem, replaced: Mapping[str, Array] | None = None, unfused: bool = False
    ) -> None:
        self._unfused = unfused
        self._arena, self._problem, self._xp, self._replaced = arena, problem, arena.device.xp, replaced or {}
        self.reference = Reference(self._xp, problem, arena.device.slice_elements)

    def _read(self, pattern: Pattern, operand: str, squared: bool, block: Block) -> Array:
        original = self._arena.original(pattern, operand)
        bits = self._replaced.get(operand, original.elements[0])
        values = decode(self._xp, bits[block], original.layout.dtype)
        return values * values if squared else values

    def _convolve(self, pattern: Pattern, block: Block, squared: bool = False) -> Array:
        operands = ("a", "folded" if self._problem.filter_scale else "b")
        read_a, read_b = (partial(self._read, pattern, operand, squared) for operand in operands)
        return self.reference.compute(read_a, read_b, block)

    def compute(self, pattern: Pattern, block: Block) -> Expected:
        problem, sums = self._problem, self._convolve(pattern, block)
        accumulator = ELEMENTS[ELEMENTS[problem.dtype].accumulator]
        if pattern is Pattern.UNIFORM:
            if accumulator.is_integer:
                return self._finished(pattern, block, Ranged(sums, 0.0))
            squares = self._convolve(pattern, block, squared=True)
            scale = self._xp.sqrt(self._xp.maximum(squares, float(squares.sum()) / squares.size))
            return self._finished(pattern, block, Ranged(sums, bounds.sum_error(problem, sums, scale)))
        reach = inputs.reach(problem, pattern)
        if problem.epilogue:
            # A sum that starts at the bias loses its last bits on meeting a value larger than those of ±1 inputs.
            lost = pattern is not Pattern.SIGNS and (problem.uses("bias") or problem.uses("residual"))
            exact = self._finished(pattern, block, Ranged(sums, 4 * accumulator.roundoff * reach * lost))
        else:
            rounded = round_whole_numbers(sums.clip(*value_range(problem.out_dtype)), problem.out_dtype)
            exact = Expected(block, rounded, bounds.WHOLE_NUMBER_BOUND)
        if pattern not in OUTLIERS or not inputs.shows_every_fp32_bit(problem):
            return exact
        is_touched = (abs(sums) > inputs.outlier(problem) / 2) & (exact.values != 0)
        indices = self._xp.flatnonzero(is_touched if exact.undefined is None else is_touched & ~exact.undefined)
        strict = exact.bound if isinstance(exact.bound, float) else exact.bound.reshape(-1)[indices]
        noise = bounds.TRANSFORM_NOISE * reach
        noisy = self._finished(pattern, block, Ranged(sums, noise)) if problem.epilogue else replace(exact, bound=noise)
        return replace(noisy, touched=Touched(indices, strict))

    def _finished(self, pattern: Pattern, block: Block, result: Ranged) -> Expected:
        """The sums and their bound, taken through the epilogue and into the output type."""
        problem, undefined = self._problem, None
        if problem.epilogue:
            result, undefined = self._apply_epilogue(pattern, block, result)
        values = result.value.clip(*value_range(problem.out_dtype))
        return Expected(block, values, bounds.stored_error(problem.out_dtype, values, result.error), undefined)

    def _apply_epilogue(self, pattern: Pattern, block: Block, sums: Ranged) -> tuple[Ranged, Array | None]:
        problem = self._problem
        math = ELEMENTS[problem.math_dtype]
        variables = {"acc": Ranged(sums.value, sums.error + math.roundoff * abs(sums.value))}
        for operand, part in (("bias", WHOLE), ("residual", block)):
            if problem.uses(operand):
                variables[operand] = Ranged(self._read(pattern, operand, False, part), 0.0)
        with np.errstate(all="ignore"):
            result = through_epilogue(self._xp, problem, variables, self._unfused)
            undefined = ~(abs(result.value) + result.error < math.largest)
        return result, undefined if int(undefined.view("uint8").max()) else None
