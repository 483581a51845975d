"""A product as cuBLASLt describes it, with the algorithms that its heuristics list."""

import ctypes
import weakref
from collections.abc import Mapping
from ctypes import byref, c_double, c_float, c_int8, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from convprof.kernel import ELEMENTS, Launch

from .product import Matrix, Product

# These numbers are from library_types.h, cublas_api.h and cublasLt.h.
_TYPES = {"fp32": 0, "tf32": 0, "fp64": 1, "fp16": 2, "int8": 3, "int32": 10, "bf16": 14}
_TYPES |= {"fp8_e4m3": 28, "fp8_e5m2": 29}
_COMPUTE_FP32, _COMPUTE = 68, {"fp64": 70, "int8": 72, "tf32": 77}
_TRANSPOSE_LEFT, _TRANSPOSE_RIGHT, _EPILOGUE, _BIAS_POINTER, _FAST_ACCUMULATION = 3, 4, 7, 8, 25
_BATCH, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_ACCUMULATOR = 2
_BIAS, ACTIVATIONS = 4, {None: 0, "relu": 2, "gelu": 32}
_REFUSALS = (7, 8, 15)  # an invalid value, another architecture, and not supported

_SCALARS: dict[str, Any] = {"fp32": c_float, "fp64": c_double, "int32": c_int32}
_WORKSPACE_BYTES = 32 << 20  # what cuBLAS asks for on Hopper and later
_ALIGNMENT_BYTES = 16  # all that a Python call promises
_MOST_ALGORITHMS = 16


class _Refused(RuntimeError):
    """cuBLASLt has no such product."""


class Algorithm(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t, which starts with the algorithm itself."""

    _fields_ = (("opaque", c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int32 * 6))


@cache
def library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cublasLt{function}")(*arguments):
        raise (_Refused if status in _REFUSALS else RuntimeError)(f"cublasLt{function} failed with status {status}")


class _Object:
    def __init__(self, kind: str, *arguments: Any, attributes: Mapping[int, Any] | None = None) -> None:
        self._as_parameter_ = c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", self._as_parameter_).atexit = False
        for attribute, value in (attributes or {}).items():
            _call(f"{kind}SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@cache
def _handle() -> _Object:
    return _Object("")


@dataclass(frozen=True, slots=True)
class Fused:
    """activation(alpha·product + beta·residual + bias), where the bias has one value for each row."""

    alpha: float = 1.0
    beta: float = 0.0
    bias: bool = False
    activation: str | None = None


class Gemm:
    """Each product of the batch has an output of its own. `algorithms` is empty if cuBLASLt refuses the product."""

    def __init__(self, product: Product, dtype: str, out_dtype: str, fused: Fused, accumulates_fast: bool) -> None:
        self.product, self._dtype, self._fused, self._accumulates_fast = product, dtype, fused, accumulates_fast
        self._accumulator = ELEMENTS[dtype].accumulator
        try:
            self._left, self._right = (self._layout(each, dtype) for each in (product.left, product.right))
            self._out = self._layout(product.out, out_dtype)
            self.algorithms = self._ask_heuristics()
        except _Refused:
            self.algorithms = []

    def bind(self, algorithm: Algorithm, addresses: Mapping[str, int], workspace: int) -> Launch:
        """`addresses` has those of the operands by name."""
        left, right, out = (
            c_void_p(addresses[each.operand]) for each in (self.product.left, self.product.right, self.product.out)
        )
        number = int if self._accumulator == "int32" else float
        alpha, beta = (
            byref(_SCALARS[self._accumulator](number(each))) for each in (self._fused.alpha, self._fused.beta)
        )
        residual = c_void_p(addresses["residual"]) if self._fused.beta else out
        arguments = (
            *(_handle(), self._operation(addresses.get("bias", 0))),
            *(alpha, left, self._left, right, self._right),
            *(beta, residual, self._out, out, self._out),
            *(byref(algorithm), c_void_p(workspace), c_size_t(algorithm.workspace_bytes)),
        )
        return lambda stream: _call("Matmul", *arguments, c_void_p(stream))

    def _layout(self, matrix: Matrix, dtype: str) -> _Object:
        stride = matrix.rows * matrix.columns if matrix.is_batched or matrix.operand == "out" else 0
        batch = {_BATCH: c_int32(self.product.batch), _BATCH_STRIDE: c_int64(stride)}
        sizes = map(c_uint64, (matrix.rows, matrix.columns, matrix.rows))
        return _Object("MatrixLayout", _TYPES[dtype], *sizes, attributes=batch if self.product.batch > 1 else None)

    def _operation(self, bias: int) -> _Object:
        attributes: dict[int, Any] = {
            _TRANSPOSE_LEFT: c_int32(self.product.left.is_transposed),
            _TRANSPOSE_RIGHT: c_int32(self.product.right.is_transposed),
        }
        if epilogue := _BIAS * self._fused.bias | ACTIVATIONS[self._fused.activation]:
            attributes[_EPILOGUE] = c_int32(epilogue)
        if self._fused.bias:
            attributes[_BIAS_POINTER] = c_void_p(bias)
        if self._accumulates_fast:
            attributes[_FAST_ACCUMULATION] = c_int8(1)
        compute = _COMPUTE.get(self._dtype, _COMPUTE_FP32)
        return _Object("MatmulDesc", compute, _TYPES[self._accumulator], attributes=attributes)

    def _ask_heuristics(self) -> list[Algorithm]:
        wishes = {
            _MOST_WORKSPACE: c_uint64(_WORKSPACE_BYTES),
            _REDUCTIONS: c_int32(_REDUCE_IN_ACCUMULATOR),  # the other kinds of split-K round each part to the output
            **dict.fromkeys(_ALIGNMENTS, c_int32(_ALIGNMENT_BYTES)),
        }
        preference = _Object("MatmulPreference", attributes=wishes)
        operation = self._operation(bias=_ALIGNMENT_BYTES)  # only the alignment of this address is looked at
        results, count = (Algorithm * _MOST_ALGORITHMS)(), c_int32()
        layouts = (self._left, self._right, self._out, self._out)
        _call("MatmulAlgoGetHeuristic", _handle(), operation, *layouts, preference, len(results), results, byref(count))
        return list(results[: count.value])
