"""cuBLAS as a peer, for the problems that are a plain matrix product. A config is one of its heuristics' algorithms."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, prod
from pathlib import Path
from typing import NamedTuple

from convprof.kernel import (
    ELEMENTS,
    INCLUDE_DIR,
    ROLES,
    Binary,
    Bound,
    Built,
    Config,
    Operands,
    Problem,
    Target,
    Unsupported,
    compile_cuda,
    cuda_extra,
    in_order,
    install_hint,
    launcher,
    types_header,
)

from .cublas import ACTIVATIONS, Fused, Gemm, library
from .product import Product, as_product

DEVICE = "cuda"
PEER = True
FEATURES = ("epilogue",)
BUILDS_ON_DEVICE = True
QUICK_CONFIGS = 8

_THREADS = 256  # as in finish.cu
_MANY_PARTS, _SHARES = 16, 8  # from so many parts, so many threads add up one output
_MOST_SUMS_BYTES = 4 << 30


class _Method(NamedTuple):
    gemm: Gemm
    sums_bytes: int = 0  # of the accumulators that wait in the workspace for finish.cu; 0 if cuBLAS does everything


def missing() -> str | None:
    try:
        library()
    except (ImportError, OSError, RuntimeError):
        return f"cuBLAS did not load; {install_hint(cuda_extra())}"
    return None


def versions() -> dict[str, str]:
    number = library().cublasLtGetVersion()
    return {"cublas": f"{number // 10000}.{number // 100 % 100}.{number % 100}"}


def configs(problem: Problem, target: Target) -> Sequence[Config] | str:
    modes: list[Config] = [{"fast_accum": False}, {"fast_accum": True}] if problem.dtype.startswith("fp8") else [{}]
    try:
        counts = [len(_method(problem, mode.get("fast_accum", False)).gemm.algorithms) for mode in modes]
    except Unsupported as refusal:
        return str(refusal)
    found = [
        {"algorithm": rank, **mode}
        for rank in range(max(counts))
        for mode, count in zip(modes, counts, strict=True)
        if rank < count
    ]
    return found or f"cuBLAS has no {problem.dtype} product of this shape and layout"


def build(problem: Problem, config: Config, target: Target) -> Built:
    gemm, sums_bytes = _method(problem, config.get("fast_accum", False))
    if config["algorithm"] >= len(gemm.algorithms):
        raise Unsupported("this cuBLAS does not list that algorithm")
    algorithm = gemm.algorithms[config["algorithm"]]
    binary, blocks = finishing(problem, gemm.product.parts, target) if sums_bytes else (None, 0)
    state = (gemm, algorithm, sums_bytes, blocks)
    return Built(state, [binary] if binary else [], workspace_bytes=sums_bytes + algorithm.workspace_bytes)


def finishing(problem: Problem, parts: int, target: Target) -> tuple[Binary, int]:
    """finish.cu, and its number of blocks."""
    out = ROLES[problem.op][2]
    outputs, shares = prod(problem.shape(out)), _SHARES if parts >= _MANY_PARTS else 1
    defines = {"OUTPUTS": outputs, "PARTS": parts, "SHARES": shares}
    defines |= {"CHANNELS": problem.shape(out)[1], "CHANNEL_STRIDE": problem.strides(out)[1]}
    source, headers = Path(__file__).with_name("finish.cu"), types_header(problem)
    binary = compile_cuda(source, target, defines=defines, headers=headers, include_dirs=[INCLUDE_DIR])
    return binary, ceil(outputs * shares / _THREADS)


def bind(built: Built, operands: Operands) -> Bound:
    gemm, algorithm, sums_bytes, blocks = built.state
    addresses = {name: tensor.pointer for name, tensor in operands.tensors().items()}
    if not sums_bytes:
        return Bound(gemm.bind(algorithm, addresses, operands.workspace))
    multiply = gemm.bind(algorithm, addresses | {"out": operands.workspace}, operands.workspace + sums_bytes)
    pointers = operands.pointers("workspace", "out", "bias", "residual")
    return Bound(in_order([multiply, launcher(built.binaries[0], "finish_products", blocks, _THREADS, [pointers])]))


@lru_cache(maxsize=2)
def _method(problem: Problem, accumulates_fast: bool) -> _Method:
    if not (product := as_product(problem)):
        raise Unsupported(
            "takes only 1x1 filters with stride 1 and filters that cover the input, unpadded, in one group"
        )
    if product.parts == 1 and (fused := _fused(problem, product)):
        gemm = Gemm(product, problem.dtype, problem.out_dtype, fused, accumulates_fast)
        if gemm.algorithms:
            return _Method(gemm)
    accumulator = ELEMENTS[problem.dtype].accumulator
    sums_bytes = product.batch * product.out.rows * product.out.columns * ELEMENTS[accumulator].bytes
    if sums_bytes > _MOST_SUMS_BYTES:
        raise Unsupported(f"its unfinished products would take over {_MOST_SUMS_BYTES >> 30} GiB")
    return _Method(Gemm(product, problem.dtype, accumulator, Fused(), accumulates_fast), ceil(sums_bytes / 256) * 256)


def _fused(problem: Problem, product: Product) -> Fused | None:
    """The epilogue, if cuBLAS can apply it and round the result as the problem asks."""
    epilogue, out = problem.epilogue, ELEMENTS[problem.out_dtype]
    if not epilogue:
        return Fused()
    role = ROLES[problem.op][2]
    rows_are_channels = problem.strides(role)[1] == 1 and product.out.rows == problem.shape(role)[1]
    if epilogue.expr or epilogue.activation not in ACTIVATIONS or (epilogue.bias and not rows_are_channels):
        return None
    # cuBLAS's GELU is the tanh form, which is near enough only for 16 bits. Its 8-bit types have biases of other types.
    if (epilogue.activation == "gelu" and out.bytes != 2) or out.bytes == 1 or problem.dtype == "int8":
        return None
    if epilogue.bias and problem.dtype.startswith("fp8") and out.bytes != 2:
        return None
    return Fused(epilogue.alpha, epilogue.beta, epilogue.bias, epilogue.activation)
