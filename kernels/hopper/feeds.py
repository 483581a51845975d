"""The ways in which the copy engine can feed a problem to wgmma."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, prod

from convprof.kernel import ELEMENTS, Problem
from convprof.kernel.gemm import Product, round_up

from .tensor_maps import can_gather

_ROW_BYTES = (128, 64, 32)
_MOST_FOLDED_BYTES = 48  # of a pixel; wider ones fill a row of their own well enough
_MOST_INNER_TAPS = 16
_MOST_WASTE = 1.35
_MOST_MERGED_COLUMNS = 24  # of a phase


@dataclass(frozen=True, slots=True, kw_only=True)
class Feed:
    """Part of a config. hopper.cu and convprof.kernel.gemm explain the terms."""

    row_bytes: int = 128
    reuse: bool = False
    fold: int = 0
    merged: bool = False


@lru_cache(maxsize=256)
def product_of(problem: Problem, feed: Feed) -> Product:
    is_wgrad = problem.op == "wgrad"
    # wgmma takes 32 bytes of a row at once, and must not meet the next group's channels there.
    width_bytes = 32 if problem.groups > 1 and not is_wgrad else 16
    product = Product(problem, problem.dtype, feed.fold, width_bytes=width_bytes, merges_phases=feed.merged)
    if product.source.is_copied:  # in whole sectors, which the copy engine reads much faster
        product = replace(product, width_bytes=32)
    if is_wgrad or not _moves_in_place(product, feed):
        product = replace(product, copies_moving=True)
    if feed.reuse:
        return replace(product, row_length=_padded_row(product))
    if _is_planar(product):
        return replace(product, is_planar=True, width_bytes=16, row_length=round_up(prod(problem.size), 64))
    return product


def _moves_in_place(product: Product, feed: Feed) -> bool:
    """A gathering tensor map with a device offset cannot cut off a tail of channels."""
    return product.is_pointwise or product.source.width * ELEMENTS[product.dtype].bytes % feed.row_bytes == 0


def _padded_row(product: Product) -> int:
    """With its padding, of which the smaller side is shared with the next row."""
    axis = product.axes[2]
    before, after = -axis.origin, axis.rows + axis.reach + axis.origin - axis.size
    return axis.rows + axis.reach - max(0, min(before, after, axis.reach))


def _is_planar(product: Product) -> bool:
    problem, plane = product.problem, prod(product.problem.size)
    is_plain = product.phases == 1 and all(axis.is_plain for axis in product.window) and not product.fold
    if problem.channels_last or problem.op == "wgrad" or problem.groups > 1 or problem.view or not is_plain:
        return False
    is_aligned = ELEMENTS[problem.dtype].bytes == 2 and plane % 8 == 0 and product.source.channels % 8 == 0
    return is_aligned and round_up(plane, 64) <= _MOST_WASTE * plane


def feeds(problem: Problem) -> list[Feed]:
    def usable(fold: int) -> list[Feed]:
        return [feed for feed in _feeds(problem, fold) if _is_usable(product_of(problem, feed))]

    plain = product_of(problem, Feed())
    found = usable(0)
    is_narrow = plain.source.channels * ELEMENTS[problem.dtype].bytes <= _MOST_FOLDED_BYTES
    for fold in range(1, problem.rank + 1):
        if not found or (is_narrow and plain.window[-fold].taps > 1):
            found += usable(fold)
    return found


def _is_usable(product: Product) -> bool:
    fits = product.is_pointwise or product.is_planar or can_gather(product.axes[-product.problem.rank :])
    return fits and not product.unmet_limit() and not product.has_oversized_copy


def _feeds(problem: Problem, fold: int) -> Iterator[Feed]:
    product = product_of(problem, Feed(fold=fold))
    inner = product.axes[2]
    is_narrow = product.phases > 1 and product.columns <= _MOST_MERGED_COLUMNS
    for merged in (False, True)[: 1 + is_narrow]:
        is_regular = inner.stride == 1 and (merged or inner.phases == 1) and 1 < inner.taps <= _MOST_INNER_TAPS
        for reuse in (False, True)[: 1 + (is_regular and _padded_row(product) <= _MOST_WASTE * inner.rows)]:
            yield from (Feed(row_bytes=each, reuse=reuse, fold=fold, merged=merged) for each in _rows(product, reuse))


def _rows(product: Product, reuse: bool) -> list[int]:
    """The longest row that a short width does not leave half empty, and shorter ones that waste less."""
    width, found = product.source.width * ELEMENTS[product.dtype].bytes, []
    least = float("inf")
    for row in _ROW_BYTES:
        spills_over = product.problem.groups > 1 and product.problem.op != "wgrad" and width > row and width % row
        if spills_over or (row > 32 and width <= row // 2):
            continue
        padded = ceil(width / row) * row
        if padded < 0.9 * least or (reuse and row == 64 and product.problem.op != "wgrad"):
            found.append(row)
            least = min(least, padded)
    return found
