"""What a call needs of the array library that a tensor comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

from convprof.api.geometry import is_dense
from convprof.api.places import Place
from convprof.errors import MismatchError
from convprof.kernel.arrays import numpy_dtype
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import Axes, strides_of


class Library(ABC):
    """On one device."""

    def __init__(self, place: Place) -> None:
        self.place = place

    @abstractmethod
    def hold(self, name: str, tensor: Any) -> "Held": ...

    @abstractmethod
    def empty(self, shape: Axes, strides: Axes, dtype: str) -> Any: ...

    @abstractmethod
    def address(self, array: Any) -> int: ...

    def copy(self, to: Any, source: Any) -> None:
        to[...] = source

    def scratch(self, size_bytes: int) -> Any:
        """Which stays valid for the work that is queued on the current stream before it is dropped."""
        return self.empty((size_bytes,), (1,), "int8")

    def with_scratch(self, size_bytes: int, stream: int, call: Callable[..., None], *arguments: Any) -> None:
        """Calls `call` with the address of such memory, and `arguments`. `stream` is the current one."""
        memory = self.scratch(size_bytes)
        call(self.address(memory), *arguments)

    def signature(self, tensor: Any) -> Hashable:
        """Quickly, all that the checks of a call look at but the address. None if they must be made every time."""
        return None

    def mark_written(self, array: Any) -> None:
        """For libraries that track changes."""
        return

    def current_stream(self) -> int:
        return 0

    def on(self, stream: int) -> AbstractContextManager[object]:
        """Makes it the current one."""
        return nullcontext()


class Held(NamedTuple):
    """A caller's tensor, or one over the same memory."""

    library: Library
    array: Any
    shape: Axes
    strides: Axes  # in elements
    dtype: str  # float32 is "fp32"
    is_writable: bool = True

    @property
    def address(self) -> int:
        return self.library.address(self.array)

    def is_packed(self, channels_last: bool) -> bool:
        """Whether a kernel can be pointed at it."""
        if self.address % max(self.library.place.alignment, ELEMENTS[self.dtype].bytes):
            return False
        if len(self.shape) == 1:
            return self.shape == (1,) or self.strides == (1,)
        return is_dense(self.shape, self.strides, channels_last)

    def batched(self) -> "Held":
        return self.library.hold("", self.array[None])

    def packed_copy(self, channels_last: bool, stream: int) -> "Held":
        strides = packed_strides(self.shape, channels_last)
        with self.library.on(stream):
            copy = self.library.empty(self.shape, strides, self.dtype)
            self.library.copy(copy, self.array)
        return Held(self.library, copy, self.shape, strides, self.dtype)


def packed_strides(shape: Axes, channels_last: bool) -> Axes:
    return (1,) if len(shape) == 1 else strides_of(shape, channels_last)


@cache
def _names() -> dict[str, str]:
    return {str(numpy_dtype(name)): name for name in ELEMENTS if name != "tf32"}


def dtype_named(name: str, dtype: object) -> str:
    """Ours, for a type of NumPy's or PyTorch's."""
    try:
        return _names()[str(dtype).removeprefix("torch.")]
    except KeyError:
        raise MismatchError(f"{name} has the type {dtype}; convprof knows {', '.join(_names())}") from None
