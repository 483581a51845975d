"""Device memory between guard bands."""

from dataclasses import dataclass, field

import numpy as np

from convprof.check.inputs import LARGEST_OFFSET_BYTES
from convprof.check.numbers import bits_dtype
from convprof.check.reference import shape_5d
from convprof.devices.device import Array, Device
from convprof.kernel.contract import Tensor, aligned
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import Axes, strides_of
from convprof.problems.view import View

GUARD_BYTES = 4096
NAN_BYTE = 0xFF  # a NaN in every float type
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

    def address(self, copy: int) -> int:
        return self._device.address(self.rows) + copy * int(self.rows.shape[1]) + GUARD_BYTES

    @property
    def words(self) -> Array:
        return self.rows.view("uint64")

    @property
    def payload(self) -> Array:
        return self.rows[:, GUARD_BYTES : GUARD_BYTES + self.span_bytes]

    def fill(self, byte: int) -> None:
        self.words[...] = repeated(byte, np.dtype("uint64"))

    def poison(self, byte: int) -> None:
        self.fill(GUARD_BYTE)
        self._fill_payload(byte)

    def _fill_payload(self, byte: int) -> None:
        self.payload[...] = np.uint8(byte)

    def first_change(self, original: "Guarded") -> int | None:
        """The first byte that differs from the one row of `original`, counted from the start of the span."""
        return self._first_difference(original.words)

    def first_stray_write(self) -> int | None:
        """The first byte outside the payload that was written since `poison`. This wipes the payload."""
        self._fill_payload(GUARD_BYTE)
        return self._first_difference(self._device.xp.full((1, 1), repeated(GUARD_BYTE, np.dtype("uint64"))))

    def _first_difference(self, expected: Array) -> int | None:
        differs = (self.words != expected).view("uint8")
        if not int(differs.max()):
            return None
        copy, word = divmod(int(self._device.to_host(differs).argmax()), int(differs.shape[1]))
        found = self._device.to_host(self.words[copy, word : word + 1])
        wanted = self._device.to_host(expected[0, word % expected.shape[1] :][:1])
        return 8 * word + int((found.view("uint8") != wanted.view("uint8")).argmax()) - GUARD_BYTES


@dataclass(frozen=True, slots=True)
class Layout:
    shape: Axes
    dtype: str
    channels_last: bool
    view: View = field(default_factory=View)

    @property
    def strides(self) -> Axes:
        return strides_of(self.shape, self.channels_last, self.view)

    @property
    def span_bytes(self) -> int:
        room_to_move = LARGEST_OFFSET_BYTES if self.view.device_offset else 0
        return self.shape[0] * self.strides[0] * ELEMENTS[self.dtype].bytes + room_to_move


class TensorCopies(Guarded):
    """The gaps of a view, and the places that its device offset does not point to, are guards too."""

    def __init__(self, device: Device, layout: Layout, copies: int) -> None:
        super().__init__(device, layout.span_bytes, copies)
        self.layout, self._offset_bytes = layout, 0

    def move_to(self, offset_bytes: int) -> None:
        self._offset_bytes = offset_bytes if self.layout.view.device_offset else 0

    def tensor(self, copy: int) -> Tensor:
        layout, strides = self.layout, self.layout.strides
        first = layout.view.channel_offset * strides[1] * ELEMENTS[layout.dtype].bytes
        return Tensor(self.address(copy) + first, layout.shape, strides, layout.dtype, self._device.target.kind)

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

    def _fill_payload(self, byte: int) -> None:
        self.elements[...] = repeated(byte, bits_dtype(self.layout.dtype))
