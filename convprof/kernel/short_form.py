"""Adapts a kernel that has only `run(problem, a, b, out)` to the full contract."""

from collections.abc import Sequence
from types import ModuleType

from convprof.devices.target import Target
from convprof.kernel.arrays import as_array
from convprof.kernel.contract import Bound, Built, Operands
from convprof.problems.problem import Problem
from convprof.results.case import Config


class ShortForm:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def configs(self, problem: Problem, target: Target) -> Sequence[Config] | str:
        reason = self._module.supports(problem) if hasattr(self._module, "supports") else None
        if reason is not None and not isinstance(reason, str):
            raise TypeError(f"supports() must return None or a line saying why not, not {reason!r}")
        return reason or [{}]

    def build(self, problem: Problem, config: Config, target: Target) -> Built:
        return Built(problem)

    def bind(self, built: Built, operands: Operands) -> Bound:
        arrays = [as_array(tensor) for tensor in (operands.a, operands.b, operands.out)]
        return Bound(lambda stream: self._module.run(built.state, *arrays))  # the harness's stream is the current one
