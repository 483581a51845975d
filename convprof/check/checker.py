"""Judges the outputs in an arena against the reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from math import floor, inf, isfinite, log2, prod, sqrt

import numpy as np

from convprof.backends.device import Array
from convprof.check import bounds
from convprof.check.diagnosis import Diagnosis
from convprof.check.dump import npz_of
from convprof.check.expected import Expectation, Expected, Touched
from convprof.check.inputs import OUTLIERS, Pattern
from convprof.check.numbers import decode, value_table
from convprof.check.operands import Arena, repeated
from convprof.check.reference import Block
from convprof.check.slips import SlipFinder
from convprof.check.statistics import statistics_fault
from convprof.problems.elements import ELEMENTS
from convprof.store.case import Status

_KEPT_BYTES_PER_OUTPUT = 16  # an fp64 value and its bound
_NEAR_MISS = 0.25  # of the typical output
_NEARLY_ALL = 0.9
_BITS_THROUGH_A_TRANSFORM = 20
_SAMPLED_OUTPUTS = 1 << 18  # for the relative error and the bias


@dataclass(frozen=True, slots=True)
class Finding:
    status: Status
    reason: str | None = None
    error_share: float | None = None
    relative_error: float | None = None
    error_bias: float | None = None
    warnings: tuple[str, ...] = ()
    drops_bits: bool = False  # of an fp32 input, which explains its other imprecise answers too
    has_nan: bool = False  # among the outputs that are off
    is_unwritten: bool = False  # they all hold what the output was filled with
    copy: int = 0  # of the output, where it was found
    operands: bytes | None = field(default=None, repr=False)  # an .npz file with the failure


class Checker:
    def __init__(self, arena: Arena, keeps_operands: bool = False, unfused: bool = False) -> None:
        """`unfused` allows for rounding to the output's type between the operations of the epilogue."""
        self._arena, self._problem, self._xp = arena, arena.problem, arena.device.xp
        self._expectation, self._slips = Expectation(arena, self._problem, unfused=unfused), SlipFinder(arena)
        self._unfused = unfused
        self._keeps_operands = keeps_operands
        self._outputs = prod(arena.out.layout.shape)
        self._kept: dict[Pattern, list[Expected]] = {}
        self._passed: dict[Pattern, tuple[list[Array], Finding]] = {}  # the bits that passed, with their guards

    def warm_ups(self) -> list[Callable[[], object]]:
        """Compute the references that every check starts with, and use its device functions once. They may overlap."""

        def use(pattern: Pattern, function: Callable[[Expected], object]) -> None:
            self._expected(pattern)
            for expected in self._kept.get(pattern, [])[:1]:
                function(expected)

        def look_for_damage() -> None:
            self._arena.poison(Pattern.UNIFORM)
            self._arena.stray_output()
            self._arena.load(Pattern.UNIFORM)
            self._arena.input_damage()

        return [
            partial(use, Pattern.UNIFORM, self._moments),
            partial(use, Pattern.SIGNS, self._worst_share),
            look_for_damage,
        ]

    def judge(self, pattern: Pattern, passed_before: bool = False) -> Finding:
        """Judge every copy of the output, and its guard bands. `passed_before` rules out a lack of precision."""
        arena, outputs = self._arena, self._arena.outputs.values()
        if pattern in self._passed:
            passed, finding = self._passed[pattern]
            if not any(arena.device.differs(each.words, bits) for each, bits in zip(outputs, passed, strict=True)):
                return finding
        finding = self._compare(pattern, passed_before)
        if stray := arena.stray_output():
            return damaged(stray, finding)
        is_due = finding.status is Status.OK and self._problem.statistics
        if is_due and (fault := statistics_fault(arena, self._expectation.reference.blocks())):
            return Finding(Status.WRONG, fault)
        # Whole numbers give most kernels the same bits, and comparing bits reads a fraction of the memory.
        if finding.status is Status.OK and pattern is not Pattern.UNIFORM:
            self._passed.pop(pattern, None)
            if self._has_room(arena.out.span_bytes):
                self._passed[pattern] = [each.words[:1].copy() for each in outputs], finding
        return finding

    def with_operands(self, pattern: Pattern, finding: Finding) -> Finding:
        """Adds what the arena now holds to a failure, if that was asked for."""
        if finding.status is Status.OK or not self._keeps_operands:
            return finding
        return replace(finding, operands=npz_of(self._arena, pattern, finding.copy, self._expected(pattern)))

    def _has_room(self, size_bytes: int) -> bool:
        return size_bytes < self._arena.device.free_bytes() / 6

    def _compare(self, pattern: Pattern, passed_before: bool) -> Finding:
        worst, sums, losses, is_noisy = 0.0, np.zeros(4), [], False
        for expected in self._expected(pattern):
            share = self._worst_share(expected)
            worst = max(worst, share if share <= 1 else inf)  # a NaN fails too
            if expected.touched:
                losses.append(self._losses(expected, expected.touched))
                is_noisy = is_noisy or self._errs_elsewhere(expected, expected.touched)
            elif worst > 1:
                break
            if pattern is Pattern.UNIFORM:
                sums += self._moments(expected)
        finding = self._explain(pattern, passed_before) if worst > 1 else Finding(Status.OK, None, round(worst, 4))
        if losses and finding.status is not Status.WRONG:
            return self._dropped_bits(pattern, np.concatenate(losses), is_noisy) or finding
        outputs, squared_error, product, squared_value = sums
        if finding.status is not Status.OK or not (squared_value and isfinite(sums.sum())):
            return finding
        error, bias = (float(f"{each:.3g}") for each in (sqrt(squared_error / squared_value), product / squared_value))
        warnings = tuple(bounds.unusual_errors(self._problem, error, bias, int(outputs)))
        if self._unfused:
            warnings += (
                f"its epilogue is not fused, so its bound allows for rounding each step to {self._problem.out_dtype}",
            )
        return replace(finding, relative_error=error, error_bias=bias, warnings=warnings)

    def _moments(self, expected: Expected) -> Array:
        """How many outputs of the first copy were sampled, and their sums of error², error × value and value²."""
        step = self._outputs // _SAMPLED_OUTPUTS | 1  # odd, so that it does not stay on a few channels
        bits = self._arena.out.elements[(0, *expected.block)].reshape(-1)[::step]
        values = expected.values.reshape(-1)[::step]
        with np.errstate(all="ignore"):
            pairs = self._xp.stack([decode(self._xp, bits, self._problem.out_dtype) - values, values])
            if expected.undefined is not None:
                pairs = self._xp.where(expected.undefined.reshape(-1)[::step], 0.0, pairs)
            products = self._arena.device.to_host(pairs @ pairs.T)
        return np.array([len(values), products[0, 0], products[0, 1], products[1, 1]])

    def _losses(self, expected: Expected, touched: Touched) -> Array:
        """On the host, the relative error of each touched output of the first copy; 0 within the strict bound."""
        bits = self._arena.out.elements[(0, *expected.block)].reshape(-1)[touched.indices]
        values = expected.values.reshape(-1)[touched.indices]
        with np.errstate(all="ignore"):
            errors = decode(self._xp, bits, self._problem.out_dtype) - values
            return self._arena.device.to_host(self._xp.where(abs(errors) > touched.bound, errors / values, 0.0))

    def _errs_elsewhere(self, expected: Expected, touched: Touched) -> bool:
        """Whether outputs that the outlier does not reach are inexact too, as they are after a transform."""
        differs = (self._got(expected.block, slice(1))[0] != expected.values).reshape(-1)
        return int(differs.sum()) > int(differs[touched.indices].sum())

    def _dropped_bits(self, pattern: Pattern, losses: Array, is_noisy: bool) -> Finding | None:
        """A rounded input moves all its outputs one way. The noise of a transform does so only by a few roundoffs."""
        if not losses.size or max((losses < 0).mean(), (losses > 0).mean()) < _NEARLY_ALL:
            return None
        kept = min(23, max(0, floor(-log2(np.median(abs(losses))))))
        if is_noisy and kept >= _BITS_THROUGH_A_TRANSFORM:
            return None
        cause = ", as TF32 does" if 10 <= kept <= 12 else ""
        reason = f"keeps only about {kept} of the 24 bits of {self._arena.names[OUTLIERS[pattern]]}{cause}"
        return Finding(Status.IMPRECISE, f"passes on ±1 inputs, but {reason}", drops_bits=True)

    def _worst_share(self, expected: Expected) -> float:
        dtype, bits = self._problem.out_dtype, self._arena.out.elements[(slice(None), *expected.block)]
        if ELEMENTS[dtype].bytes > 2 or expected.undefined is not None:
            return float(expected.shares(self._xp, self._got(expected.block)).max())
        return self._arena.device.worst_share(value_table(self._xp, dtype), bits, expected.values, expected.bound)

    def _got(self, block: Block, copies: slice = slice(None)) -> Array:
        return decode(self._xp, self._arena.out.elements[(copies, *block)], self._problem.out_dtype)

    def _expected(self, pattern: Pattern) -> Iterator[Expected]:
        computed = (self._expectation.compute(pattern, block) for block in self._expectation.reference.blocks())
        if pattern not in self._kept:
            if not self._has_room(self._outputs * _KEPT_BYTES_PER_OUTPUT):
                return computed
            self._kept[pattern] = list(computed)
        return iter(self._kept[pattern])

    def _explain(self, pattern: Pattern, passed_before: bool) -> Finding:
        """Describe the first copy that is off."""
        to_host, out, largest = self._arena.device.to_host, self._arena.out, 0.0
        for copy in range(self._arena.copies):
            diagnosis = Diagnosis(self._problem, out.layout.shape)
            for expected in self._expected(pattern):
                bits = out.elements[(copy, *expected.block)]
                got = self._got(expected.block, slice(copy, copy + 1))[0]
                shares = expected.shares(self._xp, got.copy())
                largest = max(largest, float(abs(expected.values).max()))
                if not float(shares.max()) <= 1:
                    unwritten = to_host(bits) == repeated(self._arena.poison_byte, bits.dtype)
                    off = ~(to_host(shares) <= 1)
                    diagnosis.add(expected.block, off, unwritten, to_host(got), to_host(expected.values))
            if diagnosis.count:
                break
        where = "" if pattern is Pattern.SIGNS else f"on {pattern.value} "
        if diagnosis.largest_error <= bounds.rounding_slip(self._problem, largest):
            return Finding(
                Status.IMPRECISE, f"off by the rounding of {self._problem.out_dtype}: {where}{diagnosis}", copy=copy
            )
        is_exact = pattern is Pattern.SIGNS or passed_before or ELEMENTS[self._problem.dtype].is_integer
        if not is_exact and diagnosis.relative_error <= _NEAR_MISS:
            return Finding(Status.IMPRECISE, f"passes on ±1 inputs, but {where}{diagnosis}", copy=copy)
        slip = self._slips.fitting(pattern, copy, diagnosis)
        reason = f"{where}{diagnosis}{f'; it is the right answer {slip}' if slip else ''}"
        return Finding(Status.WRONG, reason, has_nan=diagnosis.has_nan, is_unwritten=diagnosis.is_unwritten, copy=copy)


def damaged(damage: str, finding: Finding) -> Finding:
    """A write that was not allowed makes any answer wrong."""
    if finding.status is Status.WRONG:
        return replace(finding, reason=f"{damage}; {finding.reason}")
    return Finding(Status.WRONG, damage, copy=finding.copy, operands=finding.operands)
