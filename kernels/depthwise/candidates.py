"""The configs worth ranking for a problem."""

from collections.abc import Iterator
from itertools import product
from math import ceil, gcd, prod

from convprof.kernel import Target
from convprof.kernel.gemm import even_shares, fits_an_sm, round_up

from .bands import Bands, BandsPlan
from .blocks import Blocks, Shape, Walk
from .cores import Cores, CoresPlan, work_of
from .strips import Strips, StripsPlan, block_columns

_MOST_SUMS = 64
_MOST_SUMS_OF_A_PLANE = 100
_MOST_PRODUCTS = 3200  # in straight-line code
_WIDEST_LINE = 200
_MOST_REGISTERS = 248
_MOST_THREADS = 512
_MOST_WASTE = 1.34
_FEWEST_BAND_TAPS = 5
_LONGEST_BAND = 20
_LONGEST_STRIP_BAND = 5
_MOST_STRIP_PRODUCTS = 900


def on_cores(shape: Shape, target: Target) -> Iterator[CoresPlan]:
    can_stage = target.capability >= 80 and shape.multiplier == 1
    stagings = (0, 1, 2)[: 1 + can_stage * (1 + shape.is_wgrad)]
    for thread in _threads(shape):
        for block, stages in product(_blocks(shape, thread), stagings):
            plan = CoresPlan(shape, target, Cores(thread, block, stages))
            is_regular = not stages or all(walk.tiles == 1 or walk.tile % walk.divisor == 0 for walk in plan.walks)
            if is_regular and _fits(plan):
                yield plan


def _fits(plan: Blocks) -> bool:
    has_room = plan.registers <= _MOST_REGISTERS and fits_an_sm(
        plan.target, plan.threads, plan.registers, plan.shared_bytes
    )
    return has_room and plan.grid < 2**31


def _counts(walk: Walk, wanted: tuple[int, ...]) -> list[int]:
    """Of a thread's outputs on an axis."""
    found = {min(round_up(count, walk.divisor), round_up(walk.out, walk.divisor)) for count in wanted}
    return sorted(count for count in found if round_up(walk.out, count) <= _MOST_WASTE * walk.out)


def _threads(shape: Shape) -> list[tuple[int, int, int]]:
    _, h, w = shape.walks
    widest = gcd(16 // max(shape.source_bytes, shape.out_bytes), *shape.alignments.values())
    vectors = {min(widest, each) for each in (2, 4)} if shape.channels_last and shape.multiplier == 1 else {1}
    # A thread that has a whole row leaves out its padding.
    columns = (4, 7, 8, w.out if w.out <= (16 if shape.channels_last else 32) else 8)
    found = []
    for thread in product(sorted(vectors), _counts(h, (2, 4, 7)), _counts(w, columns + (16,) * (h.out == 1))):
        work = work_of(shape, *thread)
        is_short = work.width <= _WIDEST_LINE and thread[1] * h.stride + work.chunk_h * h.dilation <= _WIDEST_LINE
        most_sums = _MOST_SUMS_OF_A_PLANE if thread[1:] == (h.out, w.out) else _MOST_SUMS
        if prod(thread) <= most_sums and work.products * thread[0] <= _MOST_PRODUCTS and is_short:
            found.append(thread)
    return found or [(min(vectors), 1, 1)]


def _blocks(shape: Shape, thread: tuple[int, int, int]) -> list[tuple[int, ...]]:
    (d, h, w), (vector, rows, columns), n = shape.walks, thread, shape.problem.n
    units = (ceil(d.out / d.divisor), ceil(h.out / rows), ceil(w.out / columns))
    depths = {min(d.out, each * d.divisor) for each in even_shares(units[0], (1, 4) if d.taps > 1 else (1,))}
    long_row = (16, 32) if shape.channels_last else (32, 128, 256)
    widths = even_shares(units[2], long_row if h.out == 1 else (2, 4, 8) if shape.channels_last else (8, 16, 32))
    found: set[tuple[int, tuple[int, ...]]] = set()
    for depth, down, across in product(depths, even_shares(units[1], (2, 4, 8, 16)), widths):
        pixels, spatial = depth * down * across, (depth, down * rows, across * columns)
        for slab in _slabs(shape, vector, pixels):
            threads, is_whole = pixels * slab // vector, (down, across) == units[1:]
            images = even_shares(n, (max(1, 128 // threads), max(1, 256 // threads))) if is_whole else {1}
            found |= {(threads * each, (each, slab, *spatial)) for each in images}
    fitting = [block for threads, block in sorted(found) if 64 <= threads <= _MOST_THREADS]
    return fitting or [block for _, block in sorted(found)[:1]]


def _slabs(shape: Shape, vector: int, pixels: int) -> set[int]:
    if not shape.channels_last:
        return {min(shape.channels, 2 ** max(0, (most // pixels).bit_length() - 1)) for most in (128, 256)}
    unit = max(vector, gcd(shape.channels, 32 // shape.source_bytes))
    return {
        unit * each
        for each in even_shares(ceil(shape.channels / unit), tuple(ceil(most / unit) for most in (16, 32, 64, 128)))
    }


def _suits_tensor_cores(shape: Shape, target: Target) -> bool:
    d, h, w = shape.walks
    is_plain = shape.multiplier == 1 and d.taps == 1 and max(shape.problem.stride) == 1
    return target.capability >= 80 and shape.source_bytes == 2 and is_plain and max(h.taps, w.taps) >= _FEWEST_BAND_TAPS


def on_bands(shape: Shape, target: Target) -> Iterator[BandsPlan]:
    (_, h, w), problem = shape.walks, shape.problem
    if not _suits_tensor_cores(shape, target):
        return
    slabs = {min(shape.channels, each) for each in ((4, 8, 16, 32) if shape.channels_last else (1, 2, 4, 8, 16))}
    widths = even_shares(ceil(w.out / 8), (4, 8) if h.out > 1 else (8, 16))
    for slab, blocks, rows in product(sorted(slabs), sorted(widths), (16, 32, 64, 128)):
        (down,), (images,) = even_shares(h.out, (rows,)), even_shares(problem.n, (max(1, rows // h.out),))
        down = down if down == h.out else round_up(down, 16)
        tasks = slab * (h.taps if shape.is_wgrad else ceil(images * down / 16))
        for warps in sorted({min(tasks, 8), min(tasks, 16)}):
            plan = BandsPlan(shape, target, Bands((images, slab, 1, down, 8 * blocks), warps))
            if plan.band <= _LONGEST_BAND and _fits(plan):
                yield plan


def on_strips(shape: Shape, target: Target) -> Iterator[StripsPlan]:
    _, h, w = shape.walks
    if shape.is_wgrad or not _suits_tensor_cores(shape, target) or h.reach > _WIDEST_LINE:
        return
    step, unit = block_columns(shape.channels_last), 8 if shape.channels_last else 1
    slabs = even_shares(ceil(shape.channels / unit), (2, 4, 8) if shape.channels_last else (1, 2, 4, 8))
    for rows, blocks in product(
        *map(sorted, (even_shares(h.out, (1, 2, 4, 7)), even_shares(ceil(w.out / step), (1, 2, 4))))
    ):
        post = (rows, blocks * step)
        for (images, *spatial), slab in product(_tiles_of_posts(shape, post), sorted(slabs)):
            plan = StripsPlan(shape, target, Strips(post, (images, slab * unit, 1, *spatial)))
            is_short = plan.band <= _LONGEST_STRIP_BAND and plan.products <= _MOST_STRIP_PRODUCTS
            if is_short and plan.threads <= _MOST_THREADS and _fits(plan):
                yield plan


def _tiles_of_posts(shape: Shape, post: tuple[int, int]) -> list[tuple[int, int, int]]:
    """Images, rows and columns."""
    (_, h, w), (rows, columns), found = shape.walks, post, set()
    strips, spans = ceil(h.out / rows), ceil(w.out / columns)
    for posts, widest in product((16, 32, 64), (32, 64) if shape.channels_last else (128,)):
        (across,) = even_shares(spans, [posts if strips == 1 else min(posts, widest // columns)])
        (down,) = even_shares(strips, [posts // across])
        (images,) = even_shares(shape.problem.n, [posts // (down * across)])
        found.add((images, down * rows, across * columns))
    return sorted(found)
