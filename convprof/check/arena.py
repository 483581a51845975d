"""The operands of one problem, shared by all of its cases."""

from math import prod

from convprof.check import inputs
from convprof.check.buffers import NAN_BYTE, Guarded, TensorCopies
from convprof.check.inputs import Pattern
from convprof.check.reference import shape_5d
from convprof.devices.device import Device
from convprof.kernel.contract import Operands
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import ROLES, Problem

_MOST_COPIES = 512
_NAMES = {"fprop": ("x", "w", "y"), "dgrad": ("dy", "w", "dx"), "wgrad": ("x", "dy", "dw")}


def copies_for_cold_cache(problem: Problem, l2_bytes: int | None) -> int:
    """Enough to touch twice the L2 cache between two uses of one copy, up to a cap."""
    if not l2_bytes or problem.bytes > 16 * l2_bytes:
        return 1
    return min(_MOST_COPIES, max(2, 2 * l2_bytes // problem.bytes + 1))


class Arena:
    def __init__(self, device: Device, problem: Problem, seed: int, copies: int) -> None:
        self.device, self.problem, self.copies, self._seed = device, problem, copies, seed
        self._originals: dict[tuple[Pattern, str], TensorCopies] = {}
        self._roles = dict(zip(("a", "b", "out"), ROLES[problem.op], strict=True))
        self._refuse_what_cannot_fit()
        self._inputs = {operand: self._allocate(operand, copies) for operand in ("a", "b")}
        self.out = self._allocate("out", copies)
        # Integers have no NaN; a value that passes for an answer under one pattern cannot under the other.
        self.poison_byte = 0x5B if ELEMENTS[problem.out_dtype].is_integer else NAN_BYTE

    @property
    def is_cold(self) -> bool:
        l2_bytes = self.device.machine.l2_bytes
        return bool(l2_bytes and self.copies * self.problem.bytes > 2 * l2_bytes)

    def operands(self, copy: int, workspace: int, prepared: int) -> Operands:
        a, b = (self._inputs[operand].tensor(copy) for operand in ("a", "b"))
        return Operands(a, b, self.out.tensor(copy), workspace, prepared)

    def original(self, pattern: Pattern, operand: str) -> TensorCopies:
        """An input as it was made. No kernel sees this copy."""
        if (pattern, operand) not in self._originals:
            made = self._allocate(operand, 1)
            made.fill(NAN_BYTE)  # whatever is read from beyond the tensor spoils the result
            choices = inputs.palette(self.problem, pattern, operand)
            key = f"{self._seed} {pattern.name} {operand}"
            bits = inputs.draw(self.device.xp, choices, prod(made.shape), key, self.device.slice_elements)
            made.elements[0] = bits.reshape(shape_5d(made.shape))
            self._originals[pattern, operand] = made
        return self._originals[pattern, operand]

    def load(self, pattern: Pattern) -> None:
        """Put this data into every copy of the inputs, and poison the outputs."""
        for operand, copies in self._inputs.items():
            copies.words[...] = self.original(pattern, operand).words
        self.out.poison(self.poison_byte)

    def damage(self, pattern: Pattern) -> str | None:
        """What was written since `load` that should not have been. This wipes the outputs."""
        names = dict(zip(self._roles, _NAMES[self.problem.op], strict=True))
        for operand, copies in self._inputs.items():
            if (offset := copies.first_change(self.original(pattern, operand))) is not None:
                return describe_write(offset, copies, f"its input {names[operand]}")
        offset = self.out.first_stray_write()
        return None if offset is None else describe_write(offset, self.out, f"its output {names['out']}")

    def _dtype(self, operand: str) -> str:
        return self.problem.out_dtype if operand == "out" else self.problem.dtype

    def _allocate(self, operand: str, copies: int) -> TensorCopies:
        shape = self.problem.shape(self._roles[operand])
        return TensorCopies(self.device, shape, self._dtype(operand), self.problem.channels_last, copies)

    def _refuse_what_cannot_fit(self) -> None:
        """On the CPU an allocation succeeds anyway, and the system then kills a process of its choice."""
        spare = {"a": 1 + len(inputs.patterns(self.problem)), "b": 1 + len(inputs.patterns(self.problem)), "out": 0}
        needed = sum(
            prod(self.problem.shape(role)) * ELEMENTS[self._dtype(operand)].bytes * (self.copies + spare[operand])
            for operand, role in self._roles.items()
        )
        if needed > (free := self.device.free_bytes()):
            raise MemoryError(f"checking needs {needed / 1e9:,.1f} GB for operands, and {free / 1e9:,.1f} GB are free")


def describe_write(offset: int, buffer: Guarded, what: str) -> str:
    if offset < 0:
        return f"wrote {-offset:,} bytes before the start of {what}"
    if offset >= buffer.span_bytes:
        return f"wrote past the end of {what}, first at byte {offset - buffer.span_bytes:,} beyond it"
    return f"changed {what}, first at byte {offset:,}"
