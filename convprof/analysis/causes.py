"""Why a timed case is slow, as far as its launches, its config and its problem show."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

from convprof.analysis.rates import share_outside_padding
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import ROLES, Problem
from convprof.store.case import Case, LaunchInfo
from convprof.store.header import Machine
from convprof.store.roofline import floor

_LEAST_SHARE = 0.15  # of the time, for a cause to be worth naming
_LEAST_COPY_SHARE = 0.05  # lower, as the cost of a copy is a bound, and an H100 took up to three times as long
_LAUNCH_US = 1.5  # about the least that one more launch adds to a graph's replay
_MOST_FULL = 0.6  # of a last wave that is worth naming
_VECTOR_BYTES = 16  # tensor cores are fed rows of whole vectors

# The functions of cuDNN, CUTLASS, PyTorch and the built-in kernels are recognised by their names.
_TRANSPOSE = re.compile(r"nchwToNhwc|nhwcToNchw|^(?!.*conv).*transpose", re.IGNORECASE)
_REPACK = re.compile(r"AddPadding|SliceC|convertTensor|^widen_channels$|^pack_(rows|planes)$|direct_copy")
_CUDA_CORES = re.compile(
    r"sgemm|scudnn|ffma|simt|grouped_direct|dgrad_engine|[dw]grad(2d)?_alg|conv_depthwise|depthwise_cores"
)
_TENSOR_CORES = re.compile(r"tensorop|tensor\d|hmma|warpgroupsize|nvjet|^hopper_|^planes_|^mma_")
_TILE = re.compile(r"tilesize([1-9][0-9]{0,3})x([1-9][0-9]{0,3})x")
_STREAM_K = "segment_k_on"  # cuDNN then shares the last tiles among all its blocks

# The most warps, blocks and KiB of shared memory that one SM holds, by compute capability.
_SM_LIMITS = {
    70: (64, 32, 96),
    75: (32, 16, 64),
    80: (64, 32, 164),
    86: (48, 16, 100),
    87: (48, 16, 164),
    89: (48, 24, 100),
    90: (64, 32, 228),
    100: (64, 32, 228),
    120: (48, 24, 100),
}
_REGISTERS_PER_PARTITION = 16384  # an SM has four, and a warp lies in one of them


@dataclass(frozen=True, slots=True)
class Cause:
    kind: str  # "layout copy", "last wave", "idle SMs", "no tensor cores" or "padding waste"
    text: str
    cost_us: float  # an estimate. The costs of several causes may overlap


def causes(case: Case, machine: Machine) -> list[Cause]:
    """The causes that apply and that cost a fair share of the time, the costliest first."""
    if not (time_us := case.time_us):
        return []
    plain = case.problem.lowered()
    floor_us, limit = floor(plain, machine)
    launches = [launch for launch in case.launches if launch.grid and launch.block]
    computing = [launch for launch in launches if not _is_copy(launch)]
    main = max(computing, key=lambda launch: _weight(launch, machine), default=None)
    copies = list(_copies(case, launches, main, machine)) if main else []
    rest_us = time_us - sum(cause.cost_us for cause in copies)
    waste: list[Cause] = []
    # Where several launches share the work, as with Winograd or FFT, no one grid says much about the time.
    if main and sum(prod(launch.grid) > 1 for launch in computing) <= 2:
        waste += _unfilled_waves(case, plain, main, machine, rest_us)
        waste += _tile_padding(case, plain, main, machine)
    if limit != "memory":
        waste += _border_padding(plain, rest_us)
    # A launch that is near its roofline wastes little, whatever its grid looks like. Only another type can help it.
    if rest_us - (floor_us or 0.0) < 2 * _LEAST_SHARE * rest_us:
        waste = []
    waste += _no_tensor_cores(case, plain, main, machine, rest_us)
    found = [cause for cause in copies if cause.cost_us >= _LEAST_COPY_SHARE * time_us]
    found += [cause for cause in waste if cause.cost_us >= _LEAST_SHARE * time_us]
    return sorted(found, key=lambda cause: -cause.cost_us)


def _is_copy(launch: LaunchInfo) -> bool:
    return bool(_TRANSPOSE.search(launch.name) or _REPACK.search(launch.name))


def _weight(launch: LaunchInfo, machine: Machine) -> int:
    """The registers of one block on each SM. A reduction after split-K has many blocks, but light ones."""
    return min(prod(launch.grid), machine.sm_count or 1) * prod(launch.block) * (launch.registers or 1)


def _copies(case: Case, launches: Sequence[LaunchInfo], main: LaunchInfo, machine: Machine) -> Iterator[Cause]:
    """The copies before the main launch are of the inputs, and one after it is of the output."""
    plain, place = case.problem.lowered(), launches.index(main)
    before, after = ([*filter(_is_copy, part)] for part in (launches[:place], launches[place + 1 :]))
    gbps = machine.bandwidth_gbps or machine.measured_bandwidth_gbps
    if not (gbps and (before or after)):
        return
    a, b, out = ROLES[plain.op]
    packs_dy = any(launch.name == "pack_planes" for launch in before)
    inputs = (b,) if packs_dy else (a, b)[: len(before)]
    copied = [(tensor, plain.dtype) for tensor in inputs] + [(out, plain.out_dtype)] * bool(after)
    elements = {tensor: float(prod(plain.shape(tensor))) for tensor in (a, b, out)}
    if case.config.get("fold") and a == "x":  # hopper's copy then leaves out what a stride skips
        elements[a] *= prod(min(1, taps / stride) for taps, stride in zip(plain.filter, plain.stride, strict=True))
    moved_bytes = sum(2 * elements[tensor] * ELEMENTS[dtype].bytes for tensor, dtype in copied)
    cost_us = moved_bytes / gbps / 1e3 + _LAUNCH_US * len(before + after)
    names = ", ".join(dict.fromkeys(short_name(launch.name) for launch in before + after))
    what = " and ".join(["its input"] * bool(before) + ["its output"] * bool(after))
    cost = f"for about {cost_us:,.0f} µs or more ({names})"
    multiple = _VECTOR_BYTES // ELEMENTS[plain.dtype].bytes
    odd = [count for tensor in (a, b, out) if (count := _group_channels(plain, tensor)) % multiple]
    transposes = any(_TRANSPOSE.search(launch.name) for launch in before + after)
    if transposes or (not plain.channels_last and "pack_rows" in names):
        yield Cause("layout copy", f"each call transposes {what}, {cost}", cost_us)
    elif odd and not packs_dy:
        channels = f"{odd[0]:,} channel{'s' * (odd[0] > 1)}{' a group' * (plain.groups > 1)}"
        yield Cause("padding waste", f"each call copies {what} to pad {channels}, {cost}", cost_us)
    else:
        yield Cause("layout copy", f"each call repacks {what}, {cost}", cost_us)


def _group_channels(plain: Problem, tensor: str) -> int:
    return (plain.k if tensor == "y" else plain.c) // plain.groups


def short_name(function: str) -> str:
    """Without the namespaces, the template arguments and the parameters."""
    return re.split(r"[<(]", function.replace("(anonymous namespace)", ""))[0].rpartition("::")[2] or function


def _blocks_per_sm(launch: LaunchInfo, machine: Machine) -> int | None:
    if not (limits := _SM_LIMITS.get(machine.capability)) or not launch.registers:
        return None
    most_warps, most_blocks, shared_kib = limits
    warps = min(most_warps, 4 * (_REGISTERS_PER_PARTITION // (256 * ceil(launch.registers / 8))))
    reserved_bytes = 1024 * (machine.capability >= 80)
    by_shared = shared_kib * 1024 // max(1, (launch.shared_bytes or 0) + reserved_bytes)
    return max(1, min(warps // ceil(prod(launch.block) / 32), by_shared, most_blocks))


@dataclass(frozen=True, slots=True)
class _Tiling:
    """The output of an implicit GEMM, which has a row for each pixel and a column for each channel of a group."""

    rows: int
    columns: int
    tile_m: int
    tile_n: int

    @property
    def tiles(self) -> int:
        return ceil(self.rows / self.tile_m) * ceil(self.columns / self.tile_n)


def _tiling(case: Case, plain: Problem, main: LaunchInfo) -> _Tiling | None:
    """None unless the tile is stated, and the GEMM is the usual one."""
    config = case.config
    if plain.groups > 1 or plain.op == "wgrad" or (plain.op == "dgrad" and max(plain.stride) > 1):
        return None
    if config.get("reuse") or config.get("merged"):  # hopper then has rows for the padding, or one for several pixels
        return None
    stated = _TILE.search(main.name) or _TILE.match(f"tilesize{config.get('tile')}")
    tile = tuple(map(int, stated.groups())) if stated else (config.get("tile_m"), config.get("tile_n"))
    match tile:
        case int(tile_m), int(tile_n) if tile_m > 0 and tile_n > 0:
            n, columns, *pixels = plain.shape(ROLES[plain.op][2])
            return _Tiling(n * prod(pixels), columns, tile_m, tile_n)
    return None


def _unfilled_waves(case: Case, plain: Problem, main: LaunchInfo, machine: Machine, time_us: float) -> Iterator[Cause]:
    if not (sms := machine.sm_count):
        return
    blocks, tiling = prod(main.grid), _tiling(case, plain, main)
    if not (resident := _blocks_per_sm(main, machine)) and blocks > sms:
        return
    slots = sms * (resident or 1)
    # A grid that fits the GPU at once is spread evenly, so its busiest SM has just one more block than the others.
    work, unit, wave = blocks, "blocks", slots if blocks > slots else sms
    if tiling and blocks < tiling.tiles and blocks <= slots:  # a persistent kernel, whose blocks take tiles in turn
        work, unit, wave = tiling.tiles, "tiles", max(sms, blocks)
    waves = ceil(work / wave)
    last = work - (waves - 1) * wave
    # cuDNN leaves SMs idle when it can do so without needing another wave.
    if blocks < sms and (waves == 1 or ceil(work / blocks) > waves):
        text = f"a grid of {blocks:,} leaves {sms - blocks:,} of the {sms:,} SMs idle"
        yield Cause("idle SMs", text, time_us * (1 - blocks / sms))
    elif waves > 1 and last <= _MOST_FULL * wave and _STREAM_K not in main.name:
        text = f"{work:,} {unit} run in {waves:,} waves of {wave:,}, and the last is only {last / wave:.0%} full"
        yield Cause("last wave", text, time_us * (1 - work / (waves * wave)))


def _tile_padding(case: Case, plain: Problem, main: LaunchInfo, machine: Machine) -> Iterator[Cause]:
    tiling, tflops = _tiling(case, plain, main), machine.peak_tflops.get(plain.dtype)
    floor_us, _ = floor(plain, machine)
    if not (tiling and tflops and floor_us):
        return
    used = tiling.rows * tiling.columns / (tiling.tiles * tiling.tile_m * tiling.tile_n)
    # The products with padding cost nothing while they hide behind the memory traffic.
    cost_us = plain.flops / used / tflops / 1e6 - floor_us
    output = f"{tiling.rows:,} pixels × {tiling.columns:,} channels"
    text = f"{output} fill only {used:.0%} of their {tiling.tile_m}×{tiling.tile_n} tiles"
    yield Cause("padding waste", text, cost_us)


def _border_padding(plain: Problem, time_us: float) -> Iterator[Cause]:
    """Nothing shows whether a kernel skips these products, so the text states only what the problem has."""
    share = 1 - share_outside_padding(plain)
    if share >= 2 * _LEAST_SHARE:
        yield Cause(
            "padding waste", f"{share:.0%} of the products are with the zeros around the input", share * time_us
        )


def _no_tensor_cores(
    case: Case, plain: Problem, main: LaunchInfo | None, machine: Machine, time_us: float
) -> Iterator[Cause]:
    fed = "tf32" if plain.dtype == "fp32" else plain.dtype
    slow_tflops, fast_tflops = machine.peak_tflops.get("fp32"), machine.peak_tflops.get(fed)
    if not (slow_tflops and fast_tflops and fast_tflops >= 2 * slow_tflops):
        return
    slow_us, name = plain.flops / slow_tflops / 1e6, main.name if main else ""
    # Tensor cores can also compute fp32 from narrower pieces, which shows in the name or in the rate.
    is_known = plain.dtype == "fp32" or case.kernel == "direct" or _CUDA_CORES.search(name)
    if not is_known or _TENSOR_CORES.search(name) or (plain.dtype == "fp32" and (case.time_us or 0.0) < slow_us):
        return
    fast_us = floor(replace(plain, dtype=fed), machine)[0] or slow_us
    # A layer that is limited by memory or by its launch would gain nothing.
    if slow_us >= _LEAST_SHARE * (case.time_us or 0.0) / 2:
        subject = "true fp32" if plain.dtype == "fp32" else case.kernel
        text = (
            f"{subject} runs on CUDA cores, which peak at {slow_tflops:,.0f} TFLOP/s in fp32; "
            f"tensor cores reach {fast_tflops:,.0f} in {fed}"
        )
        yield Cause("no tensor cores", text, time_us * (1 - fast_us / slow_us))
