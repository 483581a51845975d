"""Writes wgmma.cuh. Inline PTX needs every register named, which no template can do."""

from convprof.kernel import ELEMENTS

# By input type: the end of the instruction's name, and its operands after the predicate.
INSTRUCTIONS = {
    "fp16": ("k16.f32.f16.f16", ", 1, 1, {a}, {b}"),
    "bf16": ("k16.f32.bf16.bf16", ", 1, 1, {a}, {b}"),
    "tf32": ("k8.f32.tf32.tf32", ", 1, 1"),
    "fp8_e4m3": ("k32.f32.e4m3.e4m3", ", 1, 1"),
    "fp8_e5m2": ("k32.f32.e5m2.e5m2", ", 1, 1"),
    "int8": ("k32.s32.s8.s8", ""),
}


def header(dtype: str, columns: int, transposed: tuple[bool, bool], halves_apart: int = 0) -> str:
    """A transposed operand has its sum running down its rows. With `halves_apart` bytes, there are two instructions."""
    width = columns // 2 if halves_apart else columns
    lines = [f"__device__ __forceinline__ void wgmma(Sum (&sums)[{columns // 2}], u64 a, u64 b, int accumulate) {{"]
    lines += [_wgmma(dtype, first, width, transposed, halves_apart * bool(first)) for first in range(0, columns, width)]
    return "\n".join([*lines, "}", ""])


def _wgmma(dtype: str, first_column: int, columns: int, transposed: tuple[bool, bool], b_offset: int) -> str:
    count, (suffix, more) = columns // 2, INSTRUCTIONS[dtype]
    more = more.format(a=int(transposed[0]), b=int(transposed[1]))
    constraint = "+r" if ELEMENTS[dtype].is_integer else "+f"
    registers = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"{constraint}"(sums[{first_column // 2 + index}])' for index in range(count))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}{suffix} {{{registers}}}, %{count}, %{count + 1}, p{more}"
    return (
        f'  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0; {instruction};}}"\n'
        f'    : {outputs} : "l"(a), "l"(b + {b_offset // 16}), "r"(accumulate));'
    )
