"""The operator convprof::layer, by which a compiled graph calls one config of one kernel on one problem."""

import json
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import torch

from convprof.api.arrays import library_of
from convprof.api.dispatch import chooser_for, pins_of
from convprof.api.torch_library import allows_tf32
from convprof.api.torch_op import KernelCall
from convprof.problems.problem import ROLES, Problem, strides_of
from convprof.store.case import Config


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


@cache
def _kernel_call(text: str, device: Any, may_use_tf32: bool) -> tuple[KernelCall, bool]:
    """Also says whether it is a wgrad. The user may have forbidden TF32 since, for which PyTorch does not recompile."""
    choice, library = Choice.of_text(text), library_of("input", torch.empty(0, device=device))
    problem = choice.problem
    if problem.dtype == "tf32" and not may_use_tf32:
        case = chooser_for(None, ()).case((replace(problem, dtype="fp32", out_dtype="fp32"),), library)
    else:
        case = chooser_for(None, choice.kernel).case((problem,), library, pins_of(choice.config))
    return KernelCall(case, library), problem.op == "wgrad"


def _compute(x: Any, other: Any, bias: Any, residual: Any, text: str) -> Any:
    call, is_wgrad = _kernel_call(text, x.device, x.dtype is torch.float32 and allows_tf32())
    return call(x, None, other, None) if is_wgrad else call(x, other, None, bias, residual)


def _fake_result(x: Any, other: Any, bias: Any, residual: Any, text: str) -> Any:
    problem = Choice.of_text(text).problem
    shape = problem.lowered().shape(problem.lowered_name(ROLES[problem.op][2]))
    return x.new_empty_strided(shape, strides_of(shape, problem.channels_last))


# Graphs get it after autograd, so it needs none. Defined in this way, a call takes less host time than a custom_op's.
_LIBRARY = torch.library.Library("convprof", "FRAGMENT")
_LIBRARY.define(
    "layer(Tensor x, Tensor other, Tensor? bias, Tensor? residual, str choice) -> Tensor",
    tags=(torch.Tag.needs_exact_strides,),
)
_LIBRARY.impl("layer", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("convprof::layer", _fake_result, lib=_LIBRARY)
