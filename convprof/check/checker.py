"""Judges the outputs in an arena against the reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from convprof.check import bounds
from convprof.check.arena import Arena
from convprof.check.buffers import repeated
from convprof.check.diagnosis import Diagnosis
from convprof.check.inputs import Pattern
from convprof.check.numbers import decode, round_whole_numbers, value_range
from convprof.check.reference import Block, Reference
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


class Checker:
    def __init__(self, arena: Arena) -> None:
        self._arena, self._problem, self._xp = arena, arena.problem, arena.device.xp
        self._reference = Reference(self._xp, self._problem, arena.device.slice_elements)
        self._kept: dict[Pattern, list[_Expected]] = {}
        self._has_room = prod(arena.out.shape) * _KEPT_BYTES_PER_OUTPUT < arena.device.free_bytes() / 3

    def judge(self, pattern: Pattern) -> Finding:
        """Every copy of the output is judged, then the inputs and the guard bands."""
        worst = 0.0
        for expected in self._expected(pattern):
            share = float(self._shares(expected, self._got(expected.block)).max())
            if not share <= 1:  # a NaN fails too
                finding = self._explain(pattern)
                damage = self._arena.damage(pattern)
                return Finding(Status.WRONG, f"{damage}; {finding.reason}") if damage else finding
            worst = max(worst, share)
        if damage := self._arena.damage(pattern):
            return Finding(Status.WRONG, damage)
        return Finding(Status.OK, error_share=round(worst, 4))

    def _got(self, block: Block, copies: slice = slice(None)) -> Array:
        return decode(self._xp, self._arena.out.elements[(copies, *block)], self._problem.out_dtype)

    def _shares(self, expected: _Expected, got: Array) -> Array:
        """Each error as a share of its bound. This overwrites `got`."""
        with np.errstate(all="ignore"):
            got -= expected.values
            got /= expected.bound
            return self._xp.abs(got, out=got)

    def _expected(self, pattern: Pattern) -> Iterator[_Expected]:
        computed = (self._compute(pattern, block) for block in self._reference.blocks())
        if not self._has_room:
            return computed
        if pattern not in self._kept:
            self._kept[pattern] = list(computed)
        return iter(self._kept[pattern])

    def _read(self, pattern: Pattern, operand: str, squared: bool, block: Block) -> Array:
        values = decode(self._xp, self._arena.original(pattern, operand).elements[0][block], self._problem.dtype)
        return values * values if squared else values

    def _convolve(self, pattern: Pattern, block: Block, squared: bool = False) -> Array:
        read_a, read_b = (partial(self._read, pattern, operand, squared) for operand in ("a", "b"))
        return self._reference.compute(read_a, read_b, block)

    def _compute(self, pattern: Pattern, block: Block) -> _Expected:
        out_dtype = self._problem.out_dtype
        sums = self._convolve(pattern, block)
        values = sums.clip(*value_range(out_dtype))
        if pattern is not Pattern.UNIFORM:
            return _Expected(block, round_whole_numbers(values, out_dtype), bounds.WHOLE_NUMBER_BOUND)
        error = 0.0
        if not ELEMENTS[self._problem.dtype].is_integer:
            squares = self._convolve(pattern, block, squared=True)
            scale = self._xp.sqrt(self._xp.maximum(squares, float(squares.sum()) / squares.size))
            error = bounds.sum_error(self._problem, sums, scale)
        return _Expected(block, values, bounds.stored_error(out_dtype, values, error))

    def _explain(self, pattern: Pattern) -> Finding:
        """Describe the first copy that is off."""
        to_host, out = self._arena.device.to_host, self._arena.out
        for copy in range(self._arena.copies):
            diagnosis = Diagnosis(self._problem, out.shape)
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
            return Finding(Status.IMPRECISE, f"exact on ±1 inputs, but on {pattern.value} {diagnosis}")
        return Finding(Status.WRONG, str(diagnosis))
