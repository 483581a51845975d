"""States a problem as a cuDNN graph: a convolution, and then its epilogue as pointwise operations."""

import ctypes
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from convprof.kernel import ELEMENTS, ROLES, Node, Problem, Unsupported, strides_of

from .descriptors import Descriptor
from .library import handle

_OPERANDS = {"a": 1, "b": 2, "out": 3, "bias": 4, "residual": 5}  # their ids in the graph

# These are cuDNN's numbers for its types, its pointwise functions and two of its modes.
_TYPES = {"fp32": 0, "tf32": 0, "fp64": 1, "fp16": 2, "int8": 3, "int32": 4, "bf16": 9, "fp8_e4m3": 12, "fp8_e5m2": 13}
_TYPES["uint8"] = 6
_FUNCTIONS = {"+": 0, "*": 1, "min": 2, "max": 3, "sqrt": 4, "/": 6, "-": 9, "abs": 10, "exp": 13, "floor": 14}
_FUNCTIONS |= {"log": 15, "neg": 16, "relu": 100, "relu6": 100, "tanh": 101, "sigmoid": 102, "gelu": 104, "silu": 106}
_CROSS_CORRELATION = _PROPAGATE_NAN = 1
_OPTIONS = {
    "relu": {"nans": _PROPAGATE_NAN},
    "relu6": {"nans": _PROPAGATE_NAN, "upper_clip": 6},
    "silu": {"swish_beta": 1},
}

_ALIGNMENT_BYTES = 16  # all that a Python call promises


class _Value(NamedTuple):
    tensor: Descriptor
    shape: Sequence[int]


class _Linear(NamedTuple):
    """relu(alpha·acc + beta·residual + bias), where the ReLU and the bias are optional."""

    alpha: float
    beta: float
    bias: bool
    relu: bool


def _as_linear(problem: Problem) -> _Linear | None:
    if not problem.epilogue:
        return None
    tree = problem.epilogue.tree
    factors = _factors(tree.args[0] if tree.op == "relu" else tree)
    if not factors or factors.get("bias", 1) != 1:
        return None
    return _Linear(factors["acc"], factors.get("residual", 0.0), "bias" in factors, tree.op == "relu")


def _factors(node: Node) -> dict[str, float] | None:
    """Of each variable, if the node is a sum of their multiples."""
    if not node.args:
        return None if node.op == "number" else {node.op: 1.0}
    first, last = node.args[0], node.args[-1]
    if node.op == "+" and (left := _factors(first)) and (right := _factors(last)) and left.keys().isdisjoint(right):
        return left | right
    if node.op == "*" and first.op == "number":
        first, last = last, first
    if node.op in ("*", "/") and last.value and (inner := _factors(first)):
        return {name: each * last.value if node.op == "*" else each / last.value for name, each in inner.items()}
    return None


def has_precompiled_form(problem: Problem) -> bool:
    """Whether the epilogue can be stated in another way, which reaches engines that the literal one does not.

    Those are cuDNN's precompiled engines. They match only a few patterns, in which factors are attributes of the
    operations, and an int8 convolution hands on int32.
    """
    if not (linear := _as_linear(problem)) or problem.dtype.startswith("fp8"):
        return False
    if not linear.bias:
        return not (linear.relu or problem.uses("residual"))
    return problem.dtype == "int8" or linear.alpha != 1 or linear.beta not in (0, 1)


class Graph:
    """Raises Unsupported for what cuDNN cannot express, and CudnnError for what it refuses."""

    def __init__(self, problem: Problem, precompiled: bool) -> None:
        if any(after < 0 for _, after in problem.pad):
            raise Unsupported("cuDNN has no output padding of a whole stride or more")
        if problem.out_dtype == "int32" and problem.c // problem.groups % 16:
            raise Unsupported("needs c to be a multiple of 16 for int32 outputs, or cuDNN's choice stores no int32")
        if problem.dtype == "fp64" and problem.epilogue:
            raise Unsupported("takes no epilogue in fp64")
        self._constants: dict[int, ctypes.c_float] = {}  # by id; cuDNN reads them from the host at each call
        self._problem, self._uids = problem, count(len(_OPERANDS) + 1)
        self._operations: list[Descriptor] = []
        self._row = [1] * (problem.rank == 1)  # cuDNN's fast engines are 2D and 3D, so 1D becomes one row
        self._out = self._tensor(self._shape(ROLES[problem.op][2]), problem.out_dtype, _OPERANDS["out"])
        self._variables: dict[str, _Value] = {}
        if precompiled and (linear := _as_linear(problem)):
            self._match_precompiled(linear)
        elif problem.epilogue:
            self._variables["acc"] = self._convolve(self._tensor(self._out.shape, "fp32"))
            self._fuse(problem.epilogue.tree, self._out)
        else:
            self._convolve(self._out)
        self.descriptor = Descriptor("graph", operations=self._operations, handle=handle())

    def pointers(self, addresses: Mapping[str, int]) -> dict[int, int]:
        """By id, given the addresses of the operands by name."""
        if "residual" in self._variables:
            addresses = {"residual": addresses["out"], **addresses}
        constants = {uid: ctypes.addressof(value) for uid, value in self._constants.items()}
        return {_OPERANDS[name]: address for name, address in addresses.items()} | constants

    def _shape(self, role: str) -> tuple[int, ...]:
        outer, channels, *spatial = self._problem.shape(role)
        return (outer, channels, *self._row, *spatial)

    def _tensor(self, shape: Sequence[int], dtype: str, uid: int | None = None) -> _Value:
        """One without an id is virtual: it lies between two operations."""
        tensor = Descriptor(
            "tensor",
            dtype=_TYPES[dtype],
            shape=shape,
            strides=strides_of(tuple(shape), self._problem.channels_last),
            uid=uid or next(self._uids),
            alignment=_ALIGNMENT_BYTES,
            is_virtual=uid is None,
            is_by_value=uid in self._constants,
        )
        return _Value(tensor, shape)

    def _convolve(self, result: _Value, alpha: float = 1.0) -> _Value:
        problem, no_pad = self._problem, [0] * len(self._row)
        convolution = Descriptor(
            "convolution",
            math=_TYPES[ELEMENTS[problem.dtype].accumulator],
            mode=_CROSS_CORRELATION,
            rank=len(self._row) + problem.rank,
            pad_before=no_pad + [before for before, _ in problem.pad],
            pad_after=no_pad + [after for _, after in problem.pad],
            dilation=[*self._row, *problem.dilation],
            stride=[*self._row, *problem.stride],
        )
        a, b, out = ROLES[problem.op]
        tensors = {
            a: self._tensor(self._shape(a), problem.dtype, _OPERANDS["a"]).tensor,
            b: self._tensor(self._shape(b), problem.dtype, _OPERANDS["b"]).tensor,
            out: result.tensor,
        }
        factors = {"alpha_fp64": alpha, "beta_fp64": 0} if problem.dtype == "fp64" else {"alpha": alpha, "beta": 0}
        self._operations.append(Descriptor(problem.op, **tensors, convolution=convolution, **factors))
        return result

    def _match_precompiled(self, linear: _Linear) -> None:
        if not linear.bias:
            self._convolve(self._out, linear.alpha)
            return
        result = self._convolve(self._tensor(self._out.shape, ELEMENTS[self._problem.dtype].accumulator))
        if linear.alpha != 1 or self._problem.uses("residual"):
            # Only this addition can carry alpha. If there is no residual, the output stands in, and is not read.
            result = self._apply("+", [result, self._variable("residual")], alpha1=linear.alpha, alpha2=linear.beta)
        result = self._apply("+", [result, self._variable("bias")], None if linear.relu else self._out)
        if linear.relu:
            self._apply("relu", [result], self._out)

    def _fuse(self, node: Node, result: _Value | None = None) -> _Value:
        if node.op == "number":
            self._constants[uid := next(self._uids)] = ctypes.c_float(node.value)
            return self._tensor([1] * len(self._out.shape), "fp32", uid)
        if not node.args:
            return self._variable(node.op)
        if node.op == "clamp":
            return self._fuse(Node("min", (Node("max", node.args[:2]), node.args[2])), result)
        if node.op not in _FUNCTIONS:
            raise Unsupported("cuDNN has no round()" if node.op == "round" else "takes no comparison and no where()")
        return self._apply(node.op, [self._fuse(arg) for arg in node.args], result)

    def _apply(
        self, op: str, args: Sequence[_Value], result: _Value | None = None, alpha1: float = 1, alpha2: float = 1
    ) -> _Value:
        result = result or self._tensor(max(tuple(arg.shape) for arg in args), "fp32")
        function = Descriptor("function", mode=_FUNCTIONS[op], math=_TYPES["fp32"], **_OPTIONS.get(op, {}))
        inputs = {name: arg.tensor for name, arg in zip("xb", args, strict=False)}
        self._operations.append(
            Descriptor("pointwise", function=function, **inputs, y=result.tensor, alpha1=alpha1, alpha2=alpha2)
        )
        return result

    def _variable(self, name: str) -> _Value:
        if name not in self._variables:
            shape, dtype = self._out.shape, self._problem.out_dtype
            if name == "bias":
                shape, dtype = (1, shape[1], *[1] * (len(shape) - 2)), self._problem.bias_dtype
            self._variables[name] = self._tensor(shape, dtype, _OPERANDS[name])
        return self._variables[name]
