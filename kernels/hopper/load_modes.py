"""The ways in which the producer can load a problem's operands for wgmma."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, prod

from convprof.kernel import ELEMENTS, Problem, always_equal, maximum, minimum

from ..shared.gemm import Gemm, round_up
from .tensor_maps import fits_im2col

PLANES_DTYPES = ("fp16", "bf16", "tf32")
_ROW_BYTES = (128, 64, 32)
_MOST_FOLDED_BYTES = 48  # of a pixel; wider ones fill a row of their own well enough
_MOST_INNER_TAPS = 16
_MOST_WASTE = 1.35
_MOST_MERGED_COLUMNS = 24  # of a phase
_MOST_PHASES_SIDE_BY_SIDE = 4
_BLOCKS = (2, 4, 8, 16, 32, 64, 128)
_MOST_BLOCKS = 3  # that are offered
_MOST_COLUMNS_TO_BLOCK, _MOST_BLOCKED_COLUMNS = 32, 128
_MOST_READS_AFTER_DOUBLING = 0.85


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadMode:
    """Part of a config."""

    row_bytes: int = 128  # the channels of one pixel in one step of the mainloop
    reuse: bool = False  # one load serves all taps of the innermost axis
    fold: int = 0  # im2col is applied to this many innermost axes before the GEMM
    merged: bool = False  # the phases of a strided dgrad lie side by side in the columns
    gather: bool = False  # the producer's threads read the inputs in place, where TMA would need a copy
    planes: bool = False  # a channels-first source is copied in lines, and reaches wgmma through registers
    block: int = 1  # so many neighbouring outputs of each channel lie side by side in the columns


def bf16_parts(problem: Problem) -> int:
    """How many an input's element is split into, or 1. Two hold more bits than tf32 has."""
    return 3 if problem.dtype == "fp32" else 2 if (problem.dtype, problem.op) == ("tf32", "wgrad") else 1


@lru_cache(maxsize=256)
def gemm_of(problem: Problem, mode: LoadMode) -> Gemm:
    is_wgrad = problem.op == "wgrad"
    plain = Gemm(problem, problem.dtype, mode.fold, merges_phases=mode.merged, block=mode.block)
    if mode.planes:
        gemm = replace(plain, is_planar=not problem.channels_last, is_gathered=True)
        return gemm if is_wgrad else replace(gemm, row_length=round_up(gemm.axes[2].rows, 2))
    if mode.gather:
        parts = bf16_parts(problem)
        gemm = replace(plain, dtype="bf16" if parts > 1 else problem.dtype, is_gathered=True, parts=parts)
        return replace(gemm, row_length=_padded_row(gemm)) if mode.reuse else gemm
    # wgmma takes 32 bytes of a row at once, and must not meet the next group's channels there.
    gemm = replace(plain, width_bytes=32 if problem.groups > 1 and not is_wgrad else 16)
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
    return gemm.is_pointwise or always_equal(gemm.source.width * ELEMENTS[gemm.dtype].bytes % mode.row_bytes, 0)


def _padded_row(gemm: Gemm) -> int:
    """The length of an image row with its padding, whose smaller side it shares with the next row."""
    axis = gemm.axes[2]
    before, after = -axis.origin, axis.rows + axis.reach + axis.origin - axis.size
    return axis.rows + axis.reach - maximum(0, minimum(before, after, axis.reach))


def _is_planar(gemm: Gemm) -> bool:
    problem, plane = gemm.problem, prod(gemm.problem.size)
    if set(problem.dynamic) - {"n"}:
        return False
    is_plain = gemm.phases == 1 and all(axis.is_plain for axis in gemm.window) and not gemm.fold
    if problem.channels_last or problem.op == "wgrad" or problem.groups > 1 or problem.view or not is_plain:
        return False
    is_aligned = ELEMENTS[problem.dtype].bytes == 2 and plane % 8 == 0 and gemm.source.channels % 8 == 0
    return is_aligned and round_up(plane, 64) <= _MOST_WASTE * plane


def load_modes(problem: Problem) -> list[LoadMode]:
    by_tma = _load_modes(problem, gather=False) if bf16_parts(problem) == 1 else []
    can_gather = ELEMENTS[problem.dtype].bytes > 1 and all(_copies(gemm_of(problem, mode)) for mode in by_tma)
    return by_tma + (_load_modes(problem, gather=True) if can_gather else [])


def planes_modes(problem: Problem) -> list[LoadMode]:
    """For fprop and dgrad."""
    if problem.channels_last or problem.dtype not in PLANES_DTYPES:
        return []
    found = []
    for mode in _modes_like(problem, LoadMode(planes=True)):
        gemm = gemm_of(problem, mode)
        inner, is_apart = gemm.axes[2], mode.block == 1 or problem.rank > 1
        fits = inner.taps <= _MOST_INNER_TAPS and (mode.merged or inner.phases <= _MOST_PHASES_SIDE_BY_SIDE)
        found += [mode] * (fits and is_apart and _is_usable(gemm))
    return found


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
        axis = plain.window[-fold]
        drops_pixels = plain.source.is_copied and axis.taps < axis.stride  # which a folded copy leaves out
        if not found or (is_narrow and axis.taps > 1) or drops_pixels:
            found += usable(fold)
    return found


def can_load(gemm: Gemm) -> bool:
    fits = gemm.is_gathered or gemm.is_pointwise or gemm.is_planar or fits_im2col(gemm.axes[-gemm.problem.rank :])
    return fits and not gemm.unmet_limit()


def _is_usable(gemm: Gemm) -> bool:
    return can_load(gemm) and not gemm.has_oversized_copy


def _modes_like(problem: Problem, mode: LoadMode) -> Iterator[LoadMode]:
    for arranged in _arrangements(problem, mode):
        gemm = gemm_of(problem, arranged)
        inner = gemm.axes[2]
        is_regular = inner.stride == 1 and (arranged.merged or inner.phases == 1) and 1 < inner.taps <= _MOST_INNER_TAPS
        can_reuse = is_regular and not mode.planes and _padded_row(gemm) <= _MOST_WASTE * inner.rows
        for reuse in (False, True)[: 1 + can_reuse]:
            yield from (replace(arranged, row_bytes=each, reuse=reuse) for each in _rows(gemm, reuse))


def _arrangements(problem: Problem, mode: LoadMode) -> list[LoadMode]:
    """Of the outputs in the columns. A tile of few columns takes nearly as long as one of many."""
    gemm = gemm_of(problem, mode)
    found = [mode, *[replace(mode, merged=True)] * (gemm.phases > 1 and gemm.columns <= _MOST_MERGED_COLUMNS)]
    blocked, columns, reads = [], gemm.columns * gemm.phases, _reads(gemm)
    for block in _BLOCKS if problem.op != "wgrad" and columns <= _MOST_COLUMNS_TO_BLOCK else ():
        wider = replace(mode, merged=True, block=block)
        before, reads = reads, _reads(gemm_of(problem, wider))
        if block * columns > _MOST_BLOCKED_COLUMNS or reads > _MOST_READS_AFTER_DOUBLING * before:
            break
        blocked.append(wider)
    return found + blocked[-_MOST_BLOCKS:]


def _reads(gemm: Gemm) -> int:
    return prod(axis.rows * axis.taps for axis in gemm.window)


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
