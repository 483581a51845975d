"""Reads the GPU's own timestamps of each launch through CUPTI, which needs no permission for counters."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

from convprof.backends.cuda.driver import CudaError
from convprof.backends.cuda.graphs import readable

_KINDS = {1: "memcpy", 2: "memset", 10: "kernel"}  # CUpti_ActivityKind; 10 leaves launches free to overlap
# Every version of these three records starts with its kind, and has its start and end in ns at byte 16.
_HEAD = struct.Struct("I12xQQ")
_NAME_OFFSET = 104  # in a kernel's record
_BUFFER_BYTES = 1 << 20
_FLUSH_FORCED = 1


class Activity(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


_buffers: dict[int, Any] = {}
_activities: list[Activity] = []


def _lend_buffer(address: Any, size: Any, most_records: Any) -> None:
    buffer = (c_uint64 * (_BUFFER_BYTES // 8))()
    _buffers[ctypes.addressof(buffer)] = buffer
    address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0


def _read_buffer(_context: int, _stream: int, address: int, _size: int, filled: int) -> None:
    record = c_void_p()
    while not _library().cuptiActivityGetNextRecord(c_void_p(address), c_size_t(filled), byref(record)):
        assert record.value
        kind, start_ns, end_ns = _HEAD.unpack(ctypes.string_at(record, _HEAD.size))
        if (name := _KINDS.get(kind)) == "kernel":
            name = readable(c_char_p.from_address(record.value + _NAME_OFFSET).value or b"kernel")
        if name:
            _activities.append(Activity(start_ns, end_ns, name))
    del _buffers[address]


_CALLBACKS = (
    CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))(_lend_buffer),
    CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)(_read_buffer),
)


@cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := _library()[name](*arguments):
        text = c_char_p()
        _library().cuptiGetResultString(status, byref(text))
        raise CudaError((text.value or b"").decode() or f"{name} gave status {status}")


def start() -> None:
    """Traces every launch from now on. It raises RuntimeError, ValueError or OSError if CUPTI cannot be used."""
    _call("cuptiActivityRegisterCallbacks", *_CALLBACKS)
    for kind in _KINDS:
        _call("cuptiActivityEnable", kind)


def activities_of(work: Callable[[], None]) -> list[Activity]:
    """What the GPU did for `work`, in the order in which it started. `work` must wait for the GPU."""
    _call("cuptiActivityFlushAll", _FLUSH_FORCED)
    _activities.clear()
    work()
    _call("cuptiActivityFlushAll", _FLUSH_FORCED)
    return sorted(_activities)
