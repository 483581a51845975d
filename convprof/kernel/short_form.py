"""Adapts a kernel that has only `run(problem, a, b, out)` to the full contract."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

from convprof.devices.target import Target
from convprof.errors import InputError
from convprof.kernel.arrays import as_array
from convprof.kernel.contract import Bound, Built, Operands
from convprof.kernel.torch_form import TorchCalls, as_torch
from convprof.problems.problem import Problem
from convprof.results.case import Config


class ShortForm:
    def __init__(self, module: ModuleType) -> None:
        self._module = module
        arrays = getattr(module, "ARRAYS", None)
        if arrays not in (None, "numpy", "cupy", "torch"):
            raise InputError(f'ARRAYS is "torch", or left out for NumPy and CuPy arrays (got {arrays!r})')
        self._takes_torch = arrays == "torch"

    def configs(self, problem: Problem, target: Target) -> Sequence[Config] | str:
        reason = self._module.supports(problem) if hasattr(self._module, "supports") else None
        if reason is not None and not isinstance(reason, str):
            raise TypeError(f"supports() must return None or a line saying why not, not {reason!r}")
        return reason or [{}]

    def build(self, problem: Problem, config: Config, target: Target) -> Built:
        return Built((problem, TorchCalls()))

    def bind(self, built: Built, operands: Operands) -> Bound:
        problem, torch_calls = built.state
        convert = as_torch if self._takes_torch else as_array
        arrays = {name: convert(tensor) for name, tensor in operands.tensors().items()}
        a, b, out = (arrays.pop(name) for name in ("a", "b", "out"))
        call = partial(self._module.run, problem, a, b, out, **arrays)
        if self._takes_torch:
            bound: Bound = torch_calls.bind(call, out)
            return bound
        return Bound(lambda stream: call())  # the harness's stream is CuPy's current one
