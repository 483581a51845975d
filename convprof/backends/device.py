"""The interface that the CPU and CUDA back ends implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from convprof.backends.target import Target
from convprof.store.case import Conditions, LaunchInfo
from convprof.store.header import Machine

Array = Any  # NumPy's or CuPy's
Launch = Callable[[int], object]  # queues work on the stream with this handle


class Replay:
    """A fixed series of calls that can be run again."""

    def __init__(self, calls: Sequence[Launch], stream: int, timer: str) -> None:
        self.calls = calls
        self.stream = stream
        self.timer = timer
        self.is_empty = False  # whether it is known to launch nothing
        self.nodes = 0  # how many launches, copies and waits it holds, if that is known

    def __call__(self) -> None:
        for call in self.calls:
            call(self.stream)

    def launches(self) -> tuple[LaunchInfo, ...]:
        """The GPU launches that it contains, if they are known."""
        return ()


class Device(ABC):
    xp: Any  # the array module
    target: Target
    machine: Machine
    stream: int
    slice_elements: int  # how many fp64 values the checker works on at a time

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def to_host(self, array: Array) -> Array: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for work on every stream. Raises if any of it faulted."""

    @abstractmethod
    def record(self, calls: Sequence[Launch]) -> Replay: ...

    @abstractmethod
    def time_us(self, replays: Sequence[Replay], lead: Replay | None) -> list[float]:
        """Run the replays in order and time each. `lead` may run first, untimed, so that they queue behind it."""

    @abstractmethod
    def worst_share(self, table: Array, codes: Array, expected: Array, bound: Array | float) -> float:
        """The largest |table[codes] − expected| / bound, or NaN if there is one."""

    @abstractmethod
    def differs(self, found: Array, expected: Array) -> bool:
        """Whether any element of an unsigned array differs from `expected`, which is broadcast to it."""

    def enter_thread(self) -> None:  # noqa: B027 (most devices need nothing)
        """Make this the device, with its stream, of a thread other than the one that opened it."""

    def private_memory(self) -> Callable[[], AbstractContextManager[object]]:
        """A scope whose temporary arrays stay reserved for as long as the returned object lives."""
        return nullcontext

    def conditions(self) -> Conditions | None:
        return None
