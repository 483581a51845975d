"""The operators by which a compiled graph calls one config of one kernel on one problem."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, Self

import torch

from convprof.api.arrays import ArrayLibrary, library_of, view_of
from convprof.api.built_case import BuiltCase
from convprof.api.calls import packed
from convprof.api.devices import Gpu
from convprof.api.dispatch import chooser_for, own_kernels
from convprof.api.torch_library import allows_tf32
from convprof.backends.pytorch import bypass_dispatcher
from convprof.kernel.contract import Unsupported
from convprof.problems.problem import ROLES, Axes, Problem, strides_of
from convprof.store.case import Config

_MOST_CALLS = 1 << 15  # of a layer at a shape, that stay bound


@dataclass(frozen=True)
class Choice:
    problem: Problem
    kernel: str
    config: Config

    @cached_property
    def text(self) -> str:
        """The operator's argument. It says everything, since Inductor's cache may serve another process."""
        return json.dumps([self.problem.stated(), self.kernel, self.config])

    @classmethod
    def of_text(cls, text: str) -> Self:
        stated, kernel, config = json.loads(text)
        return cls(Problem.from_stated(stated), kernel, config)


def _at_shape(problem: Problem, x_shape: Sequence[int], size: Sequence[int]) -> Problem:
    """`size` is that of a dgrad's result, and otherwise empty."""
    return replace(problem, n=x_shape[0], size=tuple(size or x_shape[2:])) if problem.dynamic else problem


@lru_cache(maxsize=_MOST_CALLS)
def _built(text: str, library: ArrayLibrary) -> BuiltCase:
    """Inductor's cache is keyed by the kernels' source, so the config need not be looked for among their offers."""
    choice = Choice.of_text(text)
    kernel = next(each for each in own_kernels() if each.traits.name == choice.kernel)
    return BuiltCase(kernel, choice.problem, choice.config, True, None, library)


class _LayerCall:
    """Inductor has checked the shapes and types, so a call looks only at where its tensors lie."""

    def __init__(self, case: BuiltCase, library: ArrayLibrary) -> None:
        self._case, self._library = case, library
        roles = ROLES[case.problem.op]
        self._names, self._in_order = (*roles[:2], "bias", "residual"), itemgetter(*map(roles.index, "xwy"))
        self._strides = [case.strides.get(name) for name in self._names]
        self._result = case.shapes[case.written], case.strides[case.written], case.dtypes[case.written]

    def __call__(self, *tensors: Any) -> Any:
        """It takes the operator's four tensors."""
        case, library = self._case, self._library
        stream, copies = library.current_stream(), []
        addresses: list[int] = []
        for tensor, strides in zip(tensors, self._strides, strict=False):
            address = 0 if tensor is None else tensor.data_ptr()
            if address and (address % Gpu.alignment or tensor.stride() != strides):
                name = self._names[place := len(addresses)]
                copies.append(packed(case, name, view_of(name, tensor), stream))
                self._strides[place] = copies[-1].strides  # those of an axis of length 1 may be any
                address = copies[-1].address
            addresses.append(address)
        first, second, bias, residual = addresses
        result, extras = library.empty(*self._result), [residual] if residual else []
        x, w, y = self._in_order((first, second, result.data_ptr()))
        if case.problem.statistics:
            result = result, case.empty(library, "statistics")
            extras.append(result[1].data_ptr())
        case.call(library, x, w, y, bias, None, stream, *extras)
        return result


@lru_cache(maxsize=_MOST_CALLS)
def _layer_call(text: str, device: Any, may_use_tf32: bool, x_shape: Axes, *size: int) -> _LayerCall:
    """The user may have forbidden TF32 since, for which PyTorch does not recompile."""
    choice, library = Choice.of_text(text), library_of("input", torch.empty(0, device=device))
    problem, case = _at_shape(choice.problem, x_shape, size), None
    if problem.dtype == "tf32" and not may_use_tf32:
        problem = replace(problem, dtype="fp32", out_dtype="fp32")
    else:
        with suppress(Unsupported):
            chosen = _built(text, library)
            case = chosen if problem == choice.problem else chosen.resized(problem, library)
    return _LayerCall(case or chooser_for(None, ()).case((problem,), library), library)


def _compute(x: Any, other: Any, bias: Any, residual: Any, size: list[int], text: str) -> Any:
    may_use_tf32 = x.dtype is torch.float32 and allows_tf32()
    return _layer_call(text, x.device, may_use_tf32, x.shape, *size)(x, other, bias, residual)


def _fake_result(x: Any, other: Any, bias: Any, residual: Any, size: list[int], text: str) -> Any:
    problem = _at_shape(Choice.of_text(text).problem, x.shape, size)
    shape = problem.lowered().shape(problem.lowered_name(ROLES[problem.op][2]))
    dtype = torch.float32 if problem.out_dtype == "fp32" else x.dtype
    result = x.new_empty_strided(shape, strides_of(shape, problem.channels_last), dtype=dtype)
    return (result, x.new_empty(problem.statistics_shape, dtype=torch.float32)) if problem.statistics else result


# Graphs get the operators after autograd, so they need none.
_LIBRARY = torch.library.Library("convprof", "FRAGMENT")


def _defined(name: str, results: str) -> Any:
    arguments = "Tensor x, Tensor other, Tensor? bias, Tensor? residual, SymInt[] size, str choice"
    _LIBRARY.define(f"{name}({arguments}) -> {results}", tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, _compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"convprof::{name}", _fake_result, lib=_LIBRARY)
    op = getattr(torch.ops.convprof, name).default
    bypass_dispatcher(op, _compute)
    return op


LAYER, LAYER_WITH_STATISTICS = _defined("layer", "Tensor"), _defined("layer_with_statistics", "(Tensor, Tensor)")
