"""Gives any CUDA kernel `filter_scale`: the factors are folded into a copy of the filters, in `prepare`."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from math import ceil, prod

from convprof.devices.compiler import compile_cuda
from convprof.devices.launcher import in_order, launcher
from convprof.devices.target import Target
from convprof.kernel.contract import Bound, Built, Operands, aligned
from convprof.kernel.epilogue import types_header
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import Problem
from convprof.shipped import INCLUDE_DIR

_THREADS = 256


def build_scaled(built: Built, problem: Problem, target: Target) -> Built:
    """Call this last in `build`. It lengthens the prepared buffer, and adds a binary after the kernel's own."""
    if not problem.filter_scale:
        return built
    plain = replace(problem, epilogue=None, out_dtype=problem.dtype)
    binary = compile_cuda(INCLUDE_DIR / "fold_scales.cu", target, headers=types_header(plain))
    size = aligned(built.prepared_bytes) + prod(problem.shape("w")) * ELEMENTS[problem.dtype].bytes
    return replace(built, binaries=[*built.binaries, binary], prepared_bytes=size)


def bind_scaled(bind: Callable[[Built, Operands], Bound]) -> Callable[[Built, Operands], Bound]:
    """Decorates `bind`, which then finds the folded filters in `operands.b`."""

    def bind_with_scales(built: Built, operands: Operands) -> Bound:
        if not operands.scales:
            return bind(built, operands)
        filters, count = operands.b, prod(operands.b.shape)
        copy = operands.prepared + built.prepared_bytes - count * ELEMENTS[filters.dtype].bytes
        pointers = map(ctypes.c_void_p, (filters.pointer, operands.scales.pointer, copy))
        arguments = [*pointers, ctypes.c_int64(count // filters.shape[0]), ctypes.c_int64(count)]
        prepare = launcher(built.binaries[-1], "fold_scales", ceil(count / _THREADS), _THREADS, arguments)
        bound = bind(built, replace(operands, b=replace(filters, pointer=copy), scales=None))
        return replace(bound, prepare=in_order([prepare, bound.prepare]) if bound.prepare else prepare)

    return bind_with_scales
