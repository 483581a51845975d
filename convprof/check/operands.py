"""The operands of one problem, between guard bands, shared by all of its cases."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from math import prod

import numpy as np

from convprof.backends.device import Array, Device
from convprof.check import inputs
from convprof.check.inputs import LARGEST_OFFSET_BYTES, Pattern
from convprof.check.numbers import bits_dtype, decode, encode
from convprof.check.reference import shape_5d
from convprof.kernel.arrays import numpy_dtype
from convprof.kernel.contract import OFFSET_BYTES, Operands, Tensor, aligned, offset_tensor
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import ROLES, Axes, Problem, View, strides_of

GUARD_BYTES = 4096
NAN_BYTE = 0xFF  # a NaN in every float type
FINITE_BYTE = 0x42  # over 2 in every type
GUARD_BYTE = 0xA5


def repeated(byte: int, dtype: np.dtype[np.generic]) -> np.generic:
    value: np.generic = np.frombuffer(bytes([byte]) * dtype.itemsize, dtype)[0]
    return value


class Guarded:
    """Copies of a span of bytes, one in each row, with a guard band before and after each."""

    def __init__(self, device: Device, span_bytes: int, copies: int) -> None:
        self._device, self.span_bytes = device, span_bytes
        pitch = aligned(span_bytes) + 2 * GUARD_BYTES
        self.rows = device.xp.empty((copies, pitch), "uint8")
        self.words = self.rows.view("uint64")
        after = self.rows[:, GUARD_BYTES + span_bytes :]
        self._bands = {-GUARD_BYTES: self.rows[:, :GUARD_BYTES], span_bytes: after}  # by their first byte

    def address(self, copy: int) -> int:
        return self._device.address(self.rows) + copy * int(self.rows.shape[1]) + GUARD_BYTES

    def span(self, copy: int) -> Array:
        return self.rows[copy, GUARD_BYTES : GUARD_BYTES + self.span_bytes]

    def fill(self, byte: int) -> None:
        self.words.fill(repeated(byte, np.dtype("uint64")))

    def poison(self, byte: int) -> None:
        """Fill the span with this byte, and renew the guard bands."""
        self.fill(byte)
        for band in self._bands.values():
            band.fill(GUARD_BYTE)

    def first_change(self, original: Array | int) -> int | None:
        """The first byte that differs from these words or this byte, counted from the start of the span."""
        if isinstance(original, int):
            original = repeated(original, np.dtype("uint64"))
        return self._first_difference(-GUARD_BYTES, self.words, original)

    def first_stray_write(self) -> int | None:
        """The first byte of a guard band that was written since `poison`."""
        offsets = (self._first_difference(start, band, np.uint8(GUARD_BYTE)) for start, band in self._bands.items())
        return next((offset for offset in offsets if offset is not None), None)

    def _first_difference(self, start: int, found: Array, expected: Array) -> int | None:
        if not self._device.differs(found, expected):
            return None
        changed = found ^ expected
        copy, index = divmod(int(self._device.to_host(changed != 0).argmax()), int(changed.shape[1]))
        word = self._device.to_host(changed[copy, index : index + 1])
        return start + index * int(word.itemsize) + int(word.view("uint8").nonzero()[0][0])


@dataclass(frozen=True, slots=True)
class Layout:
    shape: Axes
    dtype: str
    channels_last: bool
    view: View = field(default_factory=View)
    is_vector: bool = False  # it is held as [1, c, 1], and a kernel gets it as [c]

    @property
    def strides(self) -> Axes:
        return strides_of(self.shape, self.channels_last, self.view)

    @property
    def first_byte(self) -> int:
        """Where a view starts in the larger tensor."""
        return self.view.channel_offset * self.strides[1] * ELEMENTS[self.dtype].bytes

    def tensor(self, pointer: int, device_kind: str) -> Tensor:
        shape, strides = (self.shape[1:2], (1,)) if self.is_vector else (self.shape, self.strides)
        return Tensor(pointer, shape, strides, self.dtype, device_kind)

    @property
    def span_bytes(self) -> int:
        room_to_move = LARGEST_OFFSET_BYTES if self.view.device_offset else 0
        return self.shape[0] * self.strides[0] * ELEMENTS[self.dtype].bytes + room_to_move


class TensorCopies(Guarded):
    """The gaps of a view, and the places that its device offset does not point to, are guards too."""

    def __init__(self, device: Device, layout: Layout, copies: int) -> None:
        super().__init__(device, layout.span_bytes, copies)
        self.layout, self._offset_bytes = layout, 0
        self._has_gaps = layout.view != View()

    def move_to(self, offset_bytes: int) -> None:
        self._offset_bytes = offset_bytes if self.layout.view.device_offset else 0

    def tensor(self, copy: int) -> Tensor:
        return self.layout.tensor(self.address(copy) + self.layout.first_byte, self._device.target.kind)

    @property
    def elements(self) -> Array:
        """A view of the bits, as [copy, n, d, h, w, c]."""
        layout, copies = self.layout, len(self.rows)
        outer, depth, height, width, channels = shape_5d(layout.shape)
        first = (GUARD_BYTES + self._offset_bytes) // ELEMENTS[layout.dtype].bytes
        flat = self.rows.view(bits_dtype(layout.dtype))[:, first : first + outer * layout.strides[0]]
        wide = layout.view.channels or channels
        if layout.channels_last:
            rows = flat.reshape(copies, outer, depth, height, -1)[..., : width * wide]
            pixels = rows.reshape(copies, outer, depth, height, width, wide)
        else:
            pixels = flat.reshape(copies, outer, wide, depth, height, -1)[..., :width].transpose(0, 1, 3, 4, 5, 2)
        return pixels[..., layout.view.channel_offset : layout.view.channel_offset + channels]

    def poison(self, byte: int) -> None:
        if self._has_gaps:
            self.fill(GUARD_BYTE)
            self.elements[...] = repeated(byte, bits_dtype(self.layout.dtype))
        else:
            super().poison(byte)

    def first_stray_write(self) -> int | None:
        if not self._has_gaps:
            return super().first_stray_write()
        elements = self.elements
        saved = elements.copy()
        elements[...] = repeated(GUARD_BYTE, bits_dtype(self.layout.dtype))
        offset = self.first_change(GUARD_BYTE)
        elements[...] = saved
        return offset


_MOST_COPIES = 512
_INTEGER_POISON = 0x5B
_OUTPUTS = ("out", "statistics")
NAMES = {"fprop": ("x", "w", "y"), "dgrad": ("dy", "w", "dx"), "wgrad": ("x", "dy", "dw")}


def copies_for_cold_cache(problem: Problem, l2_bytes: int | None) -> int:
    """Enough to touch twice the L2 cache between two uses of one copy, up to a cap."""
    if not l2_bytes or problem.bytes > 16 * l2_bytes:
        return 1
    return min(_MOST_COPIES, max(2, 2 * l2_bytes // problem.bytes + 1))


def layouts_of(problem: Problem) -> dict[str, Layout]:
    layouts = {
        operand: Layout(problem.shape(role), dtype, problem.channels_last, problem.view_of(role))
        for operand, role, dtype in zip(
            ("a", "b", "out"), ROLES[problem.op], (problem.dtype, problem.dtype, problem.out_dtype), strict=True
        )
    }
    shape = layouts["out"].shape
    if problem.uses("residual"):
        layouts["residual"] = Layout(shape, problem.out_dtype, problem.channels_last)
    if problem.uses("bias"):
        layouts["bias"] = Layout((1, shape[1], 1), problem.bias_dtype, channels_last=True, is_vector=True)
    if problem.filter_scale:
        layouts["scales"] = Layout((1, problem.k, 1), "fp32", channels_last=True, is_vector=True)
    if problem.statistics:
        layouts["statistics"] = Layout(problem.statistics_shape, "fp32", channels_last=False)
    return layouts


class Arena:
    def __init__(self, device: Device, problem: Problem, seed: int, copies: int) -> None:
        self.device, self.problem, self.copies, self._seed = device, problem, copies, seed
        self._layouts = layouts_of(problem)
        self._originals: dict[tuple[Pattern, str], TensorCopies] = {}
        self._refuse_what_cannot_fit()
        numpy_dtype(problem.out_dtype)  # so that a kernel can look the type up by its name
        self._tensors = {operand: TensorCopies(device, layout, copies) for operand, layout in self._layouts.items()}
        self._inputs = {operand: tensor for operand, tensor in self._tensors.items() if operand not in _OUTPUTS}
        self.outputs = {operand: tensor for operand, tensor in self._tensors.items() if operand in _OUTPUTS}
        self.out = self._tensors["out"]
        self._offsets = {
            operand: Guarded(device, OFFSET_BYTES, copies)
            for operand, layout in self._layouts.items()
            if layout.view.device_offset
        }
        self.names = dict(zip(("a", "b", "out"), NAMES[problem.op], strict=True))
        # What `prepare` may read. The b of wgrad is no filter, and changes from call to call.
        self.constants = [
            each for each in self._inputs if self._layouts[each].is_vector or (each, self.names["b"]) == ("b", "w")
        ]
        self.variables = [each for each in self._inputs if each not in self.constants]
        self._held: dict[str, Array | int] = {}  # what each input has to hold: the words of an original, or one byte
        self._held_offsets: dict[str, int] = {}
        self.poison_byte = NAN_BYTE  # what the outputs were last filled with
        self._alterations = count()

    def is_cold(self, copies: int) -> bool:
        l2_bytes = self.device.machine.l2_bytes
        return bool(l2_bytes and copies * self.problem.bytes > 2 * l2_bytes)

    def operands(self, copy: int, workspace: int, prepared: int) -> Operands:
        tensors = {operand: copies.tensor(copy) for operand, copies in self._tensors.items()}
        for operand, offsets in self._offsets.items():
            tensors[f"{operand}_offset"] = offset_tensor(offsets.address(copy), self.device.target.kind)
        return Operands(**tensors, workspace=workspace, prepared=prepared, scalars=inputs.scalars_of(self.problem))

    def buffers(self) -> dict[str, Guarded]:
        """By their names in `Operands`."""
        return {**self._tensors, **{f"{operand}_offset": each for operand, each in self._offsets.items()}}

    def original(self, pattern: Pattern, operand: str) -> TensorCopies:
        """An input as it was made, or "folded": the filters times their scales. No kernel sees this copy."""
        pattern = inputs.source(pattern, "b" if operand == "folded" else operand)
        if (pattern, operand) not in self._originals:
            made = TensorCopies(self.device, self._layouts["b" if operand == "folded" else operand], 1)
            made.move_to(inputs.offset_bytes(pattern, operand))
            made.fill(NAN_BYTE)  # whatever is read from beyond the tensor, or from a gap, spoils the result
            shape, key = shape_5d(made.layout.shape), f"{self._seed} {pattern.name} {operand}"
            if operand == "folded":
                made.elements[0] = self.device.xp.asarray(self._folded(pattern))
            elif pattern in inputs.OUTLIERS:
                made.words[...] = self.original(Pattern.SIGNS, operand).words
                self._plant_outlier(made, operand, key)
            else:
                choices = inputs.palette(self.problem, pattern, operand)
                bits = inputs.draw(self.device.xp, choices, prod(shape), key, self.device.slice_elements)
                made.elements[0] = bits.reshape(shape)
            self._originals[pattern, operand] = made
        return self._originals[pattern, operand]

    def load(self, pattern: Pattern, operands: Iterable[str] | None = None) -> None:
        """Put this data into every copy of these inputs, or of all, and move the views that can move."""
        for operand in self._inputs if operands is None else operands:
            self._inputs[operand].words[...] = self._held[operand] = self.original(pattern, operand).words
            self._move(operand, inputs.source(pattern, operand))

    def hide(self, operands: Iterable[str] | None = None) -> None:
        """Fill these inputs, or all, with NaN bytes, around a step that must not read them."""
        for operand in self._inputs if operands is None else operands:
            self._inputs[operand].fill(NAN_BYTE)
            self._held[operand] = NAN_BYTE

    def poison(self, pattern: Pattern, byte: int = NAN_BYTE) -> None:
        """Fill the outputs. Integers have no NaN; a value that passes for one answer cannot pass for all."""
        lacks_nan = byte == NAN_BYTE and ELEMENTS[self.problem.out_dtype].is_integer
        self.poison_byte = _INTEGER_POISON if lacks_nan else byte
        self._move("out", pattern)
        for output in self.outputs.values():
            output.poison(self.poison_byte)

    def repeat_output(self, used_copies: int) -> None:
        """Fill the copies that a case does not use with its first output, as the checker judges them all."""
        for output in self.outputs.values() if used_copies < self.copies else ():
            output.words[used_copies:] = output.words[:1]

    def alter(self) -> None:
        """Make `a` an input that no kernel has seen. It has no reference, so the next check must load it again."""
        self._plant_outlier(self._inputs["a"], "a", f"{self._seed} {next(self._alterations)}")

    def input_damage(self) -> str | None:
        """What was written to the inputs since they were loaded or hidden."""
        for operand, copies in self._inputs.items():
            if (offset := copies.first_change(self._held[operand])) is not None:
                return describe_write(offset, copies, f"its input {self.names.get(operand, operand)}")
        for operand, held in self._held_offsets.items():
            if (self.device.to_host(self._offsets[operand].words[:, GUARD_BYTES // 8]) != held).any():
                return f"changed the device offset of {self.names[operand]}"
        return None

    def stray_output(self) -> str | None:
        """What was written around the outputs since they were poisoned."""
        if (sums := self.outputs.get("statistics")) and (offset := sums.first_stray_write()) is not None:
            return describe_write(offset, sums, "its statistics")
        if (offset := self.out.first_stray_write()) is None:
            return None
        if 0 <= offset < self.out.span_bytes:
            hint = "; is the device offset read at every launch?" if "out" in self._offsets else ""
            return f"wrote outside the view of its output {self.names['out']}, first at byte {offset:,}{hint}"
        return describe_write(offset, self.out, f"its output {self.names['out']}")

    def _move(self, operand: str, pattern: Pattern) -> None:
        if operand in self._offsets:
            offset = self._held_offsets[operand] = inputs.offset_bytes(pattern, operand)
            self._offsets[operand].words[...] = np.uint64(offset)
            self._tensors[operand].move_to(offset)

    def _plant_outlier(self, tensor: TensorCopies, operand: str, key: str) -> None:
        position = inputs.outlier_position(self.problem, operand, key)
        bits = encode(np.full(1, float(inputs.outlier(self.problem))), self.problem.dtype)[0]
        tensor.elements[(slice(None), *position)] = bits

    def _folded(self, pattern: Pattern) -> Array:
        filters, scales = (
            decode(np, self.device.to_host(self.original(pattern, name).elements[0]), self._layouts[name].dtype)
            for name in ("b", "scales")
        )
        product = filters * scales.reshape(-1, 1, 1, 1, 1)
        return encode(product.astype(numpy_dtype(self.problem.math_dtype)), self.problem.dtype)

    def _refuse_what_cannot_fit(self) -> None:
        """On the CPU an allocation succeeds anyway, and the system then kills a process of its choice."""
        originals = {operand: {inputs.source(each, operand) for each in Pattern} for operand in self._layouts}
        needed = sum(
            layout.span_bytes * (self.copies + (1 + len(originals[operand])) * (operand not in _OUTPUTS))
            for operand, layout in self._layouts.items()
        )
        if needed > (free := self.device.free_bytes()):
            raise MemoryError(f"checking needs {needed / 1e9:,.1f} GB for operands, and {free / 1e9:,.1f} GB are free")


def describe_write(offset: int, buffer: Guarded, what: str) -> str:
    if offset < 0:
        return f"wrote {-offset:,} bytes before the start of {what}"
    if offset >= buffer.span_bytes:
        return f"wrote past the end of {what}, first at byte {offset - buffer.span_bytes:,} beyond it"
    return f"changed {what}, first at byte {offset:,}"
