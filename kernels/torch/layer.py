"""A problem as a function of PyTorch tensors. The peers `torch` and `inductor` both run it."""

from collections.abc import Callable
from typing import Any

import torch

from convprof.kernel import ELEMENTS, Node, Operands, Problem, as_torch

from .epilogue import BIASED, Epilogue


class Layer:
    def __init__(self, problem: Problem) -> None:
        # PyTorch pads both ends equally. Any more is added by copying the input, as its own padding="same" does.
        even = [min(pair) for pair in problem.pad]
        extra = [(before - both, after - both) for (before, after), both in zip(problem.pad, even, strict=True)]
        self._op, self._amounts = problem.op, [amount for pair in reversed(extra) for amount in pair]
        self._geometry = (problem.stride, even, problem.dilation, False, [0] * problem.rank, problem.groups)
        self._inside = [(before, size) for (before, _), size in zip(extra, problem.size, strict=True)]
        self._bias_shape = (-1, *[1] * problem.rank)
        nodes = list(problem.epilogue.tree.walk()) if problem.epilogue else [Node("acc")]
        # A user gives the bias to the convolution, unless the sum is also needed without it.
        self._takes_bias = problem.op == "fprop" and nodes.count(BIASED) == nodes.count(Node("acc"))
        dtype = getattr(torch, ELEMENTS[problem.out_dtype].numpy_name)
        self._epilogue = Epilogue(nodes[0], BIASED if self._takes_bias else Node("acc"), dtype)

    def arguments(self, operands: Operands) -> tuple[Any, ...]:
        """Those of `compute`, and before them the output."""
        tensors = (operands.a, operands.b, operands.out, operands.bias, operands.residual)
        a, b, out, bias, residual = (tensor and as_torch(tensor) for tensor in tensors)
        return out, a, b, self._padded(out) if self._op == "dgrad" else out, bias, residual

    def compute(self, a: Any, b: Any, like: Any, bias: Any, residual: Any) -> Any:
        """A gradient gets the shape and the layout of `like`, which is not read."""
        backward: Callable[..., Any] = torch.ops.aten.convolution_backward
        if self._op == "fprop":
            result = torch.convolution(self._padded(a), b, bias if self._takes_bias else None, *self._geometry)
        elif self._op == "wgrad":
            result = backward(b, self._padded(a), like, None, *self._geometry, [False, True, False])[1]
        else:
            result = backward(a, like, b, None, *self._geometry, [True, False, False])[0]
            for axis, (start, size) in enumerate(self._inside if any(self._amounts) else (), 2):
                result = result.narrow(axis, start, size)
        return self._epilogue.apply(result, None if bias is None else bias.view(self._bias_shape), residual)

    def _padded(self, x: Any) -> Any:
        return torch.nn.functional.pad(x, self._amounts) if any(self._amounts) else x
