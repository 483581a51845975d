"""Launches or records a function of a cubin, and points such launches at other addresses without binding again."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Self

from convprof.backends.cuda.compilers import Binary
from convprof.backends.cuda.driver import CudaError, checked
from convprof.backends.device import Launch
from convprof.forks import released_at_fork


def launcher(
    binary: Binary,
    function: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    arguments: Sequence[Any],
    shared_bytes: int = 0,
    early: bool = False,
) -> Launch:
    """A `launch(stream)` for an `extern "C" __global__` function.

    Each argument is a ctypes value or structure, a NumPy scalar, or `bytes`, and is passed by value. From sm_90, an
    `early` kernel may start before the last one's writes can be seen, and must first call `wait_for_last_kernel`.
    """
    shape = (*_three(grid), *_three(block), shared_bytes)
    if current_recording():
        return PackedLaunch((binary, function), shape, arguments, early)
    from cuda.bindings import driver as cu

    handle = _function(int(checked(cu.cuCtxGetCurrent())), binary.path, function, shared_bytes)
    return KernelLaunch(handle, shape, arguments, early)


@dataclass(frozen=True, slots=True)
class Recording:
    tensor_maps: dict[Any, int] = field(default_factory=dict)  # the layouts that were asked for, numbered in order


_RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)
current_recording = _RECORDING.get


@contextmanager
def recorded() -> Iterator[Recording]:
    """In this scope `launcher` and `tensor_map` need no GPU, and what they give can be read but not launched."""
    token = _RECORDING.set(recording := Recording())
    try:
        yield recording
    finally:
        _RECORDING.reset(token)


class Gap(NamedTuple):
    """A number in an argument that is filled in for each shape or call."""

    offset: int
    size: int  # in bytes
    value: int


class PackedStruct(bytes):
    """The bytes of an argument, with the offsets at which it holds pointers."""

    pointer_offsets: Sequence[int]
    gaps: Sequence[Gap]

    def __new__(cls, content: bytes, pointer_offsets: Sequence[int] = (), gaps: Sequence[Gap] = ()) -> Self:
        packed = super().__new__(cls, content)
        packed.pointer_offsets, packed.gaps = pointer_offsets, gaps
        return packed


class PackedLaunch:
    """`words` holds the arguments, each from a whole word. `shape` is the grid, the block and the shared bytes."""

    def __init__(self, function: Any, shape: tuple[int, ...], arguments: Sequence[Any], early: bool) -> None:
        self.function, self.shape, self.early = function, shape, early
        padded = [argument + bytes(-len(argument) % 8) for argument in map(_as_bytes, arguments)]
        *starts, size = accumulate(map(len, padded), initial=0)
        self.pointer_words = [
            (start + offset) // 8
            for start, each in zip(starts, arguments, strict=True)
            for offset in (each.pointer_offsets if isinstance(each, PackedStruct) else pointer_offsets(each.__class__))
        ]
        self.gaps = [
            gap._replace(offset=start + gap.offset)
            for start, each in zip(starts, arguments, strict=True)
            for gap in (each.gaps if isinstance(each, PackedStruct) else ())
        ]
        self.words = (ctypes.c_uint64 * (size // 8)).from_buffer_copy(b"".join(padded))
        self.argument_words = [start // 8 for start in starts]

    def __call__(self, stream: int) -> None:
        raise RuntimeError("a launch that was only recorded cannot run")


class KernelLaunch(PackedLaunch):
    """The driver reads `words` at every launch."""

    def __init__(self, handle: Any, shape: tuple[int, ...], arguments: Sequence[Any], early: bool) -> None:
        from cuda.bindings import driver as cu

        super().__init__(int(handle), shape, arguments, early)
        addresses = [ctypes.addressof(self.words) + 8 * word for word in self.argument_words]
        self._pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._handle, self._address, self._launch = handle, ctypes.addressof(self._pointers), cu.cuLaunchKernelEx
        config = self._config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = shape[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = shape[3:]
        self._stream = 0
        if early:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1

    def __call__(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        result = self._launch(self._config, self._handle, self._address, 0)
        if result[0]:
            checked(result)


@dataclass(frozen=True, slots=True)
class InOrder:
    launches: tuple[Launch, ...]

    def __call__(self, stream: int) -> None:
        for launch in self.launches:
            launch(stream)


def in_order(launches: Sequence[Launch]) -> Launch:
    return launches[0] if len(launches) == 1 else InOrder(tuple(launches))


def _three(extent: int | Sequence[int]) -> tuple[int, ...]:
    return ((*extent, 1, 1) if isinstance(extent, Sequence) else (extent, 1, 1))[:3]


def _as_bytes(argument: Any) -> bytes:
    try:
        return memoryview(argument).tobytes()
    except TypeError:
        raise TypeError(f"argument {argument!r} has no C type: pass a ctypes value, such as c_int(...)") from None


def members_at(ctype: Any) -> list[tuple[int, Any]] | None:
    """The offset and the type of each member of a ctypes struct or array. None for any other type."""
    if issubclass(ctype, ctypes.Structure):
        return [(getattr(ctype, name).offset, member) for name, member, *_ in ctype._fields_]
    if issubclass(ctype, ctypes.Array):
        return [(index * ctypes.sizeof(ctype._type_), ctype._type_) for index in range(ctype._length_)]
    return None


@cache
def pointer_offsets(ctype: Any) -> tuple[int, ...]:
    """Of each c_void_p in a ctypes type."""
    if (members := members_at(ctype)) is None:
        return (0,) * (ctype is ctypes.c_void_p)
    return tuple(start + offset for start, member in members for offset in pointer_offsets(member))


@cache
def _module(_context: int, path: Path) -> Any:
    from cuda.bindings import driver as cu

    return checked(cu.cuModuleLoadData(path.read_bytes()))


@cache
def _function(context: int, path: Path, name: str, shared_bytes: int) -> Any:
    from cuda.bindings import driver as cu

    status, handle = cu.cuModuleGetFunction(_module(context, path), name.encode())
    if int(status):
        raise CudaError(f'{status.name} for function {name}: is it declared extern "C" __global__?')
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if shared_bytes > checked(cu.cuFuncGetAttribute(limit, handle)):
        checked(cu.cuFuncSetAttribute(handle, limit, shared_bytes))
    return handle


Addresses = Sequence[int]

# Probes start from a multiple of this, and go at most this far beyond it.
PROBE_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class Patched:
    launches: Sequence[PackedLaunch]
    slots: Sequence[tuple[Any, int, int, int]]  # a launch's words, one of them, whose address it holds, and plus what
    lock: Lock = field(default_factory=lambda: released_at_fork(Lock()))

    def __call__(self, addresses: Addresses, stream: int) -> None:
        with self.lock:
            for words, index, operand, offset in self.slots:
                words[index] = addresses[operand] + offset
            for launch in self.launches:
                launch(stream)

    def stands_for(self, launch: Launch | None, addresses: Addresses) -> bool:
        """Whether, at these addresses, it launches just what `launch` does."""
        for words, index, operand, offset in self.slots:
            words[index] = addresses[operand] + offset
        return launch is not None and list(map(_content, _flat(launch))) == list(map(_content, self.launches))


def _content(launch: Launch) -> object:
    if not isinstance(launch, PackedLaunch):
        return None
    return launch.function, launch.shape, launch.early, bytes(launch.words)


def _probe_shifts(alignments: Sequence[int]) -> Iterator[Addresses]:
    """First one that keeps 256 bytes, then every lesser alignment that a call may have, together and one by one."""
    odds = range(3, 3 + 2 * len(alignments), 2)  # so that each address moves by another amount
    step = 256
    while step >= min(alignments):
        yield [max(step, alignment) * odd for alignment, odd in zip(alignments, odds, strict=True)]
        step //= 2
    for operand, alignment in enumerate(alignments):
        if alignment < 256:
            yield [alignment * (index == operand) for index in range(len(alignments))]


def patched(
    first: Sequence[Launch | None],
    bind: Callable[[Addresses], Sequence[Launch | None]],
    buffers: Sequence[range],
    alignments: Sequence[int],
    probes: bool = True,
) -> list[Patched | None]:
    """Each launch of `first`, which is bound to the starts of `buffers`, with its declared pointers ready to rewrite.

    It is None if anything else in it depends on an address, which binding at other addresses shows. `probes` is
    false only if that has been ruled out already.
    """
    found = [_with_slots(each, buffers) if each else None for each in first]
    for shifts in _probe_shifts(alignments) if probes else ():
        if not any(found):
            break
        moved = [buffer.start + shift for buffer, shift in zip(buffers, shifts, strict=True)]
        try:
            others = bind(moved)
        except Exception:  # it refuses some addresses, and so must see those of every call
            return [None] * len(first)
        found = [
            each if each and each.stands_for(other, moved) else None for each, other in zip(found, others, strict=True)
        ]
    return found


def _with_slots(launch: Launch, buffers: Sequence[range]) -> Patched | None:
    """None unless it is made of `launcher`'s launches alone. A pointer belongs to the buffer at or near it."""
    if (launches := packed_launches(launch)) is None:
        return None
    slots = [
        (each.words, index, operand, each.words[index] - buffer.start)
        for each in launches
        for index in each.pointer_words
        for operand, buffer in enumerate(buffers)
        if buffer.start - PROBE_BYTES // 2 <= each.words[index] < buffer.stop + PROBE_BYTES // 2
    ]
    return Patched(launches, slots)


def packed_launches(launch: Launch) -> list[PackedLaunch] | None:
    """None unless it is made of `launcher` and `in_order` alone."""
    launches = [each for each in _flat(launch) if isinstance(each, PackedLaunch)]
    return launches if len(launches) == len([*_flat(launch)]) else None


def _flat(launch: Launch) -> Iterator[Launch]:
    if isinstance(launch, InOrder):
        for each in launch.launches:
            yield from _flat(each)
    else:
        yield launch
