"""PyTorch as a peer: as it runs by default, and with its own search of cuDNN's algorithms switched on."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from importlib.util import find_spec

from convprof.kernel import Bound, Built, Config, Operands, Problem, Target, TorchCalls, install_hint

from .flags import with_flags

DEVICE = ("cpu", "cuda")
PEER = True
BUILDS_ON_DEVICE = True
FEATURES = ("epilogue",)
UNFUSED = True

_DTYPES = ("fp64", "fp32", "tf32", "fp16", "bf16")


def missing() -> str | None:
    return None if find_spec("torch") else f"needs PyTorch; {install_hint('torch')}"


def versions() -> dict[str, str]:
    return {"torch": metadata.version("torch")}


def configs(problem: Problem, target: Target) -> Sequence[Config] | str:
    import torch

    if target.kind == "cuda" and not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} cannot use this GPU; install a CUDA build of it"
    if problem.dtype not in _DTYPES or problem.out_dtype != problem.dtype:
        return f"PyTorch has no convolution from {problem.dtype} to {problem.out_dtype}"
    if target.kind == "cpu" and problem.op != "fprop" and problem.dtype in ("fp16", "bf16"):
        return "on most CPUs, PyTorch accumulates a 16-bit gradient in 16 bits"
    if any(after < 0 for _, after in problem.pad):
        return "needs an output padding below the stride"
    return [{"search": False}, {"search": True}] if target.kind == "cuda" else [{"search": False}]


def build(problem: Problem, config: Config, target: Target) -> Built:
    from .layer import Layer

    layer = Layer(problem)
    return Built(
        (
            layer,
            partial(with_flags, target.kind, problem.dtype, config["search"], layer.compute),
            config["search"],
            TorchCalls(),
        )
    )


def bind(built: Built, operands: Operands) -> Bound:
    layer, compute, search, calls = built.state
    out, *arguments = layer.arguments(operands)
    bound: Bound = calls.bind(partial(compute, *arguments), out)
    if not search:
        return bound
    return replace(bound, launch=lambda stream: _search_thread().submit(bound.launch, stream).result())


@cache
def _search_thread() -> ThreadPoolExecutor:
    """PyTorch caches one algorithm per shape and thread, whether or not it searched. So the search needs its own."""
    return ThreadPoolExecutor(1)


os.register_at_fork(after_in_child=_search_thread.cache_clear)
