"""Points launches at other addresses by rewriting their arguments, which is far quicker than binding them again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from convprof.devices.device import Launch
from convprof.devices.launcher import InOrder, KernelLaunch

Addresses = Sequence[int]


@dataclass(frozen=True, slots=True)
class Patched:
    launches: Sequence[KernelLaunch]
    slots: Sequence[tuple[Any, int, int, int]]  # a launch's words, one of them, whose address it holds, and plus what
    lock: Lock = field(default_factory=Lock)

    def __call__(self, addresses: Addresses, stream: int) -> None:
        with self.lock:
            for words, index, operand, offset in self.slots:
                words[index] = addresses[operand] + offset
            for launch in self.launches:
                launch(stream)


def patched(one: Launch, addresses: Addresses, other: Launch, shifts: Addresses) -> Patched | None:
    """From two bindings, the second with each address moved by a shift of its own.

    None unless both are made of `launcher`'s launches alone, and differ only in words that moved with an address.
    """
    firsts, seconds = list(_flat(one)), list(_flat(other))
    launches, slots = [], []
    if len(firsts) != len(seconds):
        return None
    for first, second in zip(firsts, seconds, strict=True):
        if not (isinstance(first, KernelLaunch) and isinstance(second, KernelLaunch)):
            return None
        if (first.identity, len(first.words)) != (second.identity, len(second.words)):
            return None
        launches.append(first)
        for index, (word, moved) in enumerate(zip(first.words, second.words, strict=True)):
            if moved - word in shifts:
                operand = shifts.index(moved - word)
                slots.append((first.words, index, operand, word - addresses[operand]))
            elif moved != word:
                return None
    return Patched(launches, slots)


def _flat(launch: Launch) -> Iterator[Launch]:
    if isinstance(launch, InOrder):
        for each in launch.launches:
            yield from _flat(each)
    else:
        yield launch
