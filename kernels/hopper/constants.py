"""Writes constants.cuh: the shape, the config, and the wgmma instruction that they call for."""

from convprof.kernel import ELEMENTS

from .plan import ROW_BYTES, Plan, is_aligned

# By input type: the end of the instruction's name, and its operands after the predicate.
WGMMA = {
    "fp16": ("k16.f32.f16.f16", ", 1, 1, 0, 0"),
    "bf16": ("k16.f32.bf16.bf16", ", 1, 1, 0, 0"),
    "int8": ("k32.s32.s8.s8", ""),
}
# By the number of consumers: registers of a producer thread and of a consumer thread, out of a block's 65,536.
_REGISTERS = {2: (40, 232), 3: (32, 160)}
_MOST_SUMS_WITHOUT_MORE_REGISTERS = 64


def header(plan: Plan) -> str:
    problem, tiling = plan.problem, plan.tiling
    needs_registers = tiling.sums_per_thread > _MOST_SUMS_WITHOUT_MORE_REGISTERS
    pairs = {
        ("P", "Q"): problem.out_size,
        ("R", "S"): problem.filter,
        ("STRIDE_H", "STRIDE_W"): problem.stride,
        ("DILATION_H", "DILATION_W"): problem.dilation,
        ("PAD_H", "PAD_W"): tuple(before for before, _ in problem.pad),
        ("PRODUCER_REGISTERS", "CONSUMER_REGISTERS"): _REGISTERS[tiling.consumers] if needs_registers else (0, 0),
    }
    values = {name: value for names, pair in pairs.items() for name, value in zip(names, pair, strict=True)}
    values |= {"C": problem.c, "K": problem.k, "POINTWISE": plan.is_pointwise}
    values |= {f"{name.upper()}_MOVES": problem.view_of(name).device_offset for name in "xy"}
    values["Y_PAIRS_ALIGNED"] = is_aligned(problem, "y", 2)
    values |= {name.upper(): getattr(tiling, name) for name in tiling.__slots__}
    values |= {
        name.upper(): getattr(plan, name) for name in ("pixels", "grid", "stages", "slots", "staging_at", "barriers_at")
    }
    lines = [f"constexpr int {name} = {int(value)};" for name, value in values.items()]
    _, _, row, pixel = problem.strides("y")
    lines.append(f"constexpr i64 Y_PIXEL_STRIDE = {pixel}, Y_ROW_GAP = {row - problem.out_size[1] * pixel};")
    lines.append(f"#define CLUSTER_DIMS {f'__cluster_dims__({tiling.split})' if tiling.split > 1 else ''}")
    # ptxas fits each instruction into the registers at launch, and beside three consumers those are only 128.
    width = min(tiling.tile_n, 128) if tiling.consumers == 3 else tiling.tile_n
    lines.append("__device__ inline void wgmma(Sum (&sums)[TILE_N / 2], u64 a, u64 b, int accumulate) {")
    lines += [_wgmma(problem.dtype, first, width) for first in range(0, tiling.tile_n, width)]
    return "\n".join([*lines, "}", ""])


def _wgmma(dtype: str, first_column: int, columns: int) -> str:
    """Inline PTX needs every register named, which no template can do."""
    count, (suffix, more) = columns // 2, WGMMA[dtype]
    constraint = "+r" if ELEMENTS[dtype].is_integer else "+f"
    registers = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"{constraint}"(sums[{first_column // 2 + index}])' for index in range(count))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}{suffix} {{{registers}}}, %{count}, %{count + 1}, p{more}"
    return (
        f'  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0; {instruction};}}"\n'
        f'    : {outputs} : "l"(a), "l"(b + {first_column * ROW_BYTES // 16}), "r"(accumulate));'
    )
