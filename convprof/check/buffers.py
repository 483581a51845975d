"""Device memory between guard bands."""

from math import prod

import numpy as np

from convprof.check.numbers import bits_dtype
from convprof.check.reference import shape_5d
from convprof.devices.device import Array, Device
from convprof.kernel.contract import Tensor, dense_strides
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import Axes

GUARD_BYTES = 4096
_ALIGNMENT = 256
NAN_BYTE = 0xFF  # a NaN in every float type
GUARD_BYTE = 0xA5


def repeated(byte: int, dtype: np.dtype[np.generic]) -> np.generic:
    value: np.generic = np.frombuffer(bytes([byte]) * dtype.itemsize, dtype)[0]
    return value


class Guarded:
    """Copies of a span of bytes, one in each row, with a guard band before and after each."""

    def __init__(self, device: Device, span_bytes: int, copies: int) -> None:
        self._device, self.span_bytes = device, span_bytes
        pitch = -(-span_bytes // _ALIGNMENT) * _ALIGNMENT + 2 * GUARD_BYTES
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


class TensorCopies(Guarded):
    def __init__(self, device: Device, shape: Axes, dtype: str, channels_last: bool, copies: int) -> None:
        super().__init__(device, prod(shape) * ELEMENTS[dtype].bytes, copies)
        self.shape, self.dtype, self._channels_last = shape, dtype, channels_last

    def tensor(self, copy: int) -> Tensor:
        strides = dense_strides(self.shape, self._channels_last)
        return Tensor(self.address(copy), self.shape, strides, self.dtype, self._device.target.kind)

    @property
    def elements(self) -> Array:
        """A view of the bits, as [copy, n, d, h, w, c]."""
        first = GUARD_BYTES // ELEMENTS[self.dtype].bytes
        flat = self.rows.view(bits_dtype(self.dtype))[:, first : first + prod(self.shape)]
        outer, *spatial, channels = shape_5d(self.shape)
        if self._channels_last:
            return flat.reshape(-1, outer, *spatial, channels)
        return flat.reshape(-1, outer, channels, *spatial).transpose(0, 1, 3, 4, 5, 2)

    def _fill_payload(self, byte: int) -> None:
        self.elements[...] = repeated(byte, bits_dtype(self.dtype))
