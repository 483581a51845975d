"""PyTorch's compiler as a peer: what `torch` runs, epilogue included, compiled with max-autotune."""

from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

from convprof.kernel import Built, Config, Problem, Target, TorchCalls

from .. import torch as eager
from ..torch.flags import with_flags

DEVICE = ("cpu", "cuda")
PEER = SLOW_PEER = True
BUILDS_ON_DEVICE = True
FEATURES = ("epilogue",)
UNFUSED = True  # where it calls cuDNN, the sum is rounded before the epilogue

missing, versions, bind = eager.missing, eager.versions, eager.bind


def configs(problem: Problem, target: Target) -> Sequence[Config] | str:
    offered = eager.configs(problem, target)
    return offered if isinstance(offered, str) else [{}]


def build(problem: Problem, config: Config, target: Target) -> Built:
    """The first call compiles."""
    import torch

    from ..torch.layer import Layer

    layer = Layer(problem)

    def compute(*tensors: Any) -> Any:
        return layer.compute(*tensors)

    # PyTorch compiles one code object only a few times, so each problem gets its own. convprof makes the CUDA graphs.
    own = FunctionType(compute.__code__.replace(), compute.__globals__, closure=compute.__closure__)
    compiled = torch.compile(own, mode="max-autotune-no-cudagraphs", fullgraph=True, dynamic=False)
    return Built((layer, partial(with_flags, target.kind, problem.dtype, True, compiled), True, TorchCalls()))
