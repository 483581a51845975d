"""One config of one kernel, built for a problem and called on arrays through the kernel contract."""

from collections.abc import Mapping
from functools import cache

from convprof.api.tensors import empty, operand, scratch
from convprof.devices.cpu import CpuDevice
from convprof.devices.device import Array
from convprof.kernel.choice import require_workspace_within
from convprof.kernel.contract import Bound, Kernel, Operands
from convprof.problems.problem import ROLES, Axes, Problem
from convprof.results.case import Config

Arrays = Mapping[str, Array]  # packed, by "x", "w", "y" and "bias", as the user states the problem


@cache
def this_cpu() -> CpuDevice:
    return CpuDevice()


class BuiltCase:
    """Raises Unsupported if the kernel declines. It holds no state of a call, so threads and plans may share it."""

    def __init__(
        self, kernel: Kernel, problem: Problem, config: Config, tuned: bool, most_workspace_bytes: int | None
    ) -> None:
        self.kernel, self.problem, self.config, self.tuned = kernel, problem, config, tuned
        self._plain = problem.lowered()
        self._names = {"x": "y", "w": "w", "y": "x"} if problem.transposed else {name: name for name in "xwy"}
        self._built = kernel.build(self._plain, config, this_cpu().target)
        require_workspace_within(self._built, most_workspace_bytes)
        # A kernel may decline as late as this.
        blank = {name: self.empty(name) for name in ("x", "w", "y", *["bias"] * problem.uses("bias"))}
        self._bind(blank, scratch(self._built.workspace_bytes), scratch(self._built.prepared_bytes))

    def shape(self, name: str) -> Axes:
        return (self.problem.k,) if name == "bias" else self._plain.shape(self._names[name])

    def dtype(self, name: str) -> str:
        if name == "bias":
            return self.problem.bias_dtype
        return self.problem.out_dtype if name == ROLES[self.problem.op][2] else self.problem.dtype

    def empty(self, name: str) -> Array:
        return empty(self.shape(name), self.dtype(name), self.problem.channels_last)

    def prepare(self, arrays: Arrays) -> Array:
        """The prepared buffer for the filters among `arrays`."""
        workspace, prepared = scratch(self._built.workspace_bytes), scratch(self._built.prepared_bytes)
        if prepare := self._bind(arrays, workspace, prepared).prepare:
            prepare(this_cpu().stream)
        return prepared

    def launch(self, arrays: Arrays, prepared: Array) -> None:
        workspace = scratch(self._built.workspace_bytes)
        bound = self._bind(arrays, workspace, prepared)
        bound.launch(this_cpu().stream)
        if bound.collect:
            bound.collect()

    def _bind(self, arrays: Arrays, workspace: Array, prepared: Array) -> Bound:
        tensors = {name: operand(array, self.problem.channels_last) for name, array in arrays.items()}
        a, b, out = (tensors[self._names[name]] for name in ROLES[self._plain.op])
        operands = Operands(a, b, out, workspace.ctypes.data, prepared.ctypes.data, tensors.get("bias"))
        return self.kernel.bind(self._built, operands)
