"""The ways in which the producer can load a problem's operands for wgmma."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, prod

from convprof.kernel import ELEMENTS, Problem

from ..shared.gemm import Gemm, round_up
from .tensor_maps import fits_im2col

_ROW_BYTES = (128, 64, 32)
_MOST_FOLDED_BYTES = 48  # of a pixel; wider ones fill a row of their own well enough
_MOST_INNER_TAPS = 16
_MOST_WASTE = 1.35
_MOST_MERGED_COLUMNS = 24  # of a phase


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadMode:
    """Part of a config."""

    row_bytes: int = 128  # the channels of one pixel in one step of the mainloop
    reuse: bool = False  # one load serves all taps of the innermost axis
    fold: int = 0  # im2col is applied to this many innermost axes before the GEMM
    merged: bool = False  # the phases of a strided dgrad lie side by side in the columns
    gather: bool = False  # the producer's threads read the inputs in place, where TMA would need a copy


def bf16_parts(problem: Problem) -> int:
    """How many an input's element is split into, or 1. Two hold more bits than tf32 has."""
    return 3 if problem.dtype == "fp32" else 2 if (problem.dtype, problem.op) == ("tf32", "wgrad") else 1


@lru_cache(maxsize=256)
def gemm_of(problem: Problem, mode: LoadMode) -> Gemm:
    is_wgrad = problem.op == "wgrad"
    if mode.gather:
        parts = bf16_parts(problem)
        dtype = "bf16" if parts > 1 else problem.dtype
        gemm = Gemm(problem, dtype, mode.fold, merges_phases=mode.merged, is_gathered=True, parts=parts)
        return replace(gemm, row_length=_padded_row(gemm)) if mode.reuse else gemm
    # wgmma takes 32 bytes of a row at once, and must not meet the next group's channels there.
    width_bytes = 32 if problem.groups > 1 and not is_wgrad else 16
    gemm = Gemm(problem, problem.dtype, mode.fold, width_bytes=width_bytes, merges_phases=mode.merged)
    if gemm.source.is_copied:  # in whole sectors, which TMA reads much faster
        gemm = replace(gemm, width_bytes=32)
    if is_wgrad or not _takes_device_offset(gemm, mode):
        gemm = replace(gemm, copies_moving=True)
    if mode.reuse:
        return replace(gemm, row_length=_padded_row(gemm))
    if _is_planar(gemm):
        return replace(gemm, is_planar=True, width_bytes=16, row_length=round_up(prod(problem.size), 64))
    return gemm


def _takes_device_offset(gemm: Gemm, mode: LoadMode) -> bool:
    """An im2col tensor map with a device offset cannot cut off a tail of channels."""
    return gemm.is_pointwise or gemm.source.width * ELEMENTS[gemm.dtype].bytes % mode.row_bytes == 0


def _padded_row(gemm: Gemm) -> int:
    """The length of an image row with its padding, whose smaller side it shares with the next row."""
    axis = gemm.axes[2]
    before, after = -axis.origin, axis.rows + axis.reach + axis.origin - axis.size
    return axis.rows + axis.reach - max(0, min(before, after, axis.reach))


def _is_planar(gemm: Gemm) -> bool:
    problem, plane = gemm.problem, prod(gemm.problem.size)
    is_plain = gemm.phases == 1 and all(axis.is_plain for axis in gemm.window) and not gemm.fold
    if problem.channels_last or problem.op == "wgrad" or problem.groups > 1 or problem.view or not is_plain:
        return False
    is_aligned = ELEMENTS[problem.dtype].bytes == 2 and plane % 8 == 0 and gemm.source.channels % 8 == 0
    return is_aligned and round_up(plane, 64) <= _MOST_WASTE * plane


def load_modes(problem: Problem) -> list[LoadMode]:
    by_tma = _load_modes(problem, gather=False) if bf16_parts(problem) == 1 else []
    can_gather = ELEMENTS[problem.dtype].bytes > 1 and all(_copies(gemm_of(problem, mode)) for mode in by_tma)
    return by_tma + (_load_modes(problem, gather=True) if can_gather else [])


def _copies(gemm: Gemm) -> bool:
    return gemm.source.is_copied or (gemm.problem.op == "wgrad" and gemm.gradient.is_copied)


def _load_modes(problem: Problem, gather: bool) -> list[LoadMode]:
    def usable(fold: int) -> list[LoadMode]:
        modes = _modes_like(problem, LoadMode(fold=fold, gather=gather))
        return [mode for mode in modes if _is_usable(gemm_of(problem, mode))]

    plain = gemm_of(problem, LoadMode(gather=gather))
    found = usable(0)
    is_narrow = plain.source.channels * ELEMENTS[plain.dtype].bytes <= _MOST_FOLDED_BYTES
    for fold in range(1, problem.rank + 1):
        if not found or (is_narrow and plain.window[-fold].taps > 1):
            found += usable(fold)
    return found


def _is_usable(gemm: Gemm) -> bool:
    fits = gemm.is_gathered or gemm.is_pointwise or gemm.is_planar or fits_im2col(gemm.axes[-gemm.problem.rank :])
    return fits and not gemm.unmet_limit() and not gemm.has_oversized_copy


def _modes_like(problem: Problem, mode: LoadMode) -> Iterator[LoadMode]:
    gemm = gemm_of(problem, mode)
    inner = gemm.axes[2]
    is_narrow = gemm.phases > 1 and gemm.columns <= _MOST_MERGED_COLUMNS
    for merged in (False, True)[: 1 + is_narrow]:
        is_regular = inner.stride == 1 and (merged or inner.phases == 1) and 1 < inner.taps <= _MOST_INNER_TAPS
        for reuse in (False, True)[: 1 + (is_regular and _padded_row(gemm) <= _MOST_WASTE * inner.rows)]:
            yield from (replace(mode, row_bytes=each, reuse=reuse, merged=merged) for each in _rows(gemm, reuse))


def _rows(gemm: Gemm, reuse: bool) -> list[int]:
    """The choices of `row_bytes`: the longest that the channels fill over half of, and shorter ones that waste less."""
    width, found = gemm.source.width * ELEMENTS[gemm.dtype].bytes, []
    least = float("inf")
    meets_next_group = gemm.problem.groups > 1 and gemm.problem.op != "wgrad" and not gemm.is_gathered
    wants_short_steps = gemm.is_gathered or (reuse and gemm.problem.op != "wgrad")
    for row in _ROW_BYTES:
        spills_over = meets_next_group and width > row and width % row
        if spills_over or (row > 32 and width <= row // 2):
            continue
        padded = ceil(width / row) * row
        if padded < 0.9 * least or (row == 64 and wants_short_steps):
            found.append(row)
            least = min(least, padded)
    return found
