"""Judges the outputs in an arena against the reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from convprof.check import bounds
from convprof.check.arena import Arena
from convprof.check.buffers import repeated
from convprof.check.carrying import Ranged, through_epilogue
from convprof.check.diagnosis import Diagnosis
from convprof.check.inputs import Pattern
from convprof.check.numbers import decode, round_whole_numbers, value_range, value_table
from convprof.check.reference import WHOLE, Block, Reference
from convprof.devices.device import Array
from convprof.problems.elements import ELEMENTS
from convprof.results.case import Status

_KEPT_BYTES_PER_OUTPUT = 32  # fp64 values for up to three patterns, and one bound
_NEAR_MISS = 0.25  # of the typical output


@dataclass(frozen=True, slots=True)
class Finding:
    status: Status
    reason: str | None = None
    error_share: float | None = None


@dataclass(frozen=True, slots=True)
class _Expected:
    block: Block
    values: Array
    bound: Array | float
    undefined: Array | None = None  # where the epilogue has no finite value, and any output will do


class Checker:
    def __init__(self, arena: Arena) -> None:
        self._arena, self._problem, self._xp = arena, arena.problem, arena.device.xp
        self._reference = Reference(self._xp, self._problem, arena.device.slice_elements)
        self._kept: dict[Pattern, list[_Expected]] = {}
        self._has_room = prod(arena.out.layout.shape) * _KEPT_BYTES_PER_OUTPUT < arena.device.free_bytes() / 3

    def judge(self, pattern: Pattern) -> Finding:
        """Every copy of the output is judged, then the inputs and the guard bands."""
        worst = 0.0
        for expected in self._expected(pattern):
            share = self._worst_share(expected)
            if not share <= 1:  # a NaN fails too
                finding = self._explain(pattern)
                damage = self._arena.damage(pattern)
                return Finding(Status.WRONG, f"{damage}; {finding.reason}") if damage else finding
            worst = max(worst, share)
        if damage := self._arena.damage(pattern):
            return Finding(Status.WRONG, damage)
        return Finding(Status.OK, error_share=round(worst, 4))

    def _worst_share(self, expected: _Expected) -> float:
        dtype, bits = self._problem.out_dtype, self._arena.out.elements[(slice(None), *expected.block)]
        if ELEMENTS[dtype].bytes > 2 or expected.undefined is not None:
            return float(self._shares(expected, self._got(expected.block)).max())
        return self._arena.device.worst_share(value_table(self._xp, dtype), bits, expected.values, expected.bound)

    def _got(self, block: Block, copies: slice = slice(None)) -> Array:
        return decode(self._xp, self._arena.out.elements[(copies, *block)], self._problem.out_dtype)

    def _shares(self, expected: _Expected, got: Array) -> Array:
        """Each error as a share of its bound. This overwrites `got`."""
        with np.errstate(all="ignore"):
            got -= expected.values
            got /= expected.bound
            if expected.undefined is not None:
                got = self._xp.where(expected.undefined, 0.0, got)
            return self._xp.abs(got, out=got)

    def _expected(self, pattern: Pattern) -> Iterator[_Expected]:
        computed = (self._compute(pattern, block) for block in self._reference.blocks())
        if not self._has_room:
            return computed
        if pattern not in self._kept:
            self._kept[pattern] = list(computed)
        return iter(self._kept[pattern])

    def _read(self, pattern: Pattern, operand: str, squared: bool, block: Block) -> Array:
        original = self._arena.original(pattern, operand)
        values = decode(self._xp, original.elements[0][block], original.layout.dtype)
        return values * values if squared else values

    def _convolve(self, pattern: Pattern, block: Block, squared: bool = False) -> Array:
        operands = ("a", "folded" if self._problem.filter_scale else "b")
        read_a, read_b = (partial(self._read, pattern, operand, squared) for operand in operands)
        return self._reference.compute(read_a, read_b, block)

    def _compute(self, pattern: Pattern, block: Block) -> _Expected:
        problem, out_range = self._problem, value_range(self._problem.out_dtype)
        sums = self._convolve(pattern, block)
        if pattern is not Pattern.UNIFORM and not problem.epilogue:
            return _Expected(
                block, round_whole_numbers(sums.clip(*out_range), problem.out_dtype), bounds.WHOLE_NUMBER_BOUND
            )
        result = Ranged(sums, 0.0)
        if pattern is Pattern.UNIFORM and not ELEMENTS[problem.dtype].is_integer:
            squares = self._convolve(pattern, block, squared=True)
            scale = self._xp.sqrt(self._xp.maximum(squares, float(squares.sum()) / squares.size))
            result = Ranged(sums, bounds.sum_error(problem, sums, scale))
        undefined = None
        if problem.epilogue:
            result, undefined = self._apply_epilogue(pattern, block, result)
        values = result.value.clip(*out_range)
        return _Expected(block, values, bounds.stored_error(problem.out_dtype, values, result.error), undefined)

    def _apply_epilogue(self, pattern: Pattern, block: Block, sums: Ranged) -> tuple[Ranged, Array | None]:
        problem = self._problem
        math = ELEMENTS[problem.math_dtype]
        variables = {"acc": Ranged(sums.value, sums.error + math.roundoff * abs(sums.value))}
        for operand, part in (("bias", WHOLE), ("residual", block)):
            if problem.uses(operand):
                variables[operand] = Ranged(self._read(pattern, operand, False, part), 0.0)
        with np.errstate(all="ignore"):
            result = through_epilogue(self._xp, problem, variables)
            undefined = ~(abs(result.value) + result.error < math.largest)
        return result, undefined if int(undefined.view("uint8").max()) else None

    def _explain(self, pattern: Pattern) -> Finding:
        """Describe the first copy that is off."""
        to_host, out = self._arena.device.to_host, self._arena.out
        for copy in range(self._arena.copies):
            diagnosis = Diagnosis(self._problem, out.layout.shape)
            for expected in self._expected(pattern):
                bits = out.elements[(copy, *expected.block)]
                got = self._got(expected.block, slice(copy, copy + 1))[0]
                shares = self._shares(expected, got.copy())
                if not float(shares.max()) <= 1:
                    unwritten = to_host(bits) == repeated(self._arena.poison_byte, bits.dtype)
                    off = ~(to_host(shares) <= 1)
                    diagnosis.add(expected.block, off, unwritten, to_host(got), to_host(expected.values))
            if diagnosis.count:
                break
        exact_sums = ELEMENTS[self._problem.dtype].is_integer
        near_miss = pattern is not Pattern.SIGNS and not exact_sums and diagnosis.relative_error <= _NEAR_MISS
        if near_miss:
            return Finding(Status.IMPRECISE, f"passes on ±1 inputs, but on {pattern.value} {diagnosis}")
        return Finding(Status.WRONG, str(diagnosis))
