"""Captures calls in a CUDA graph, lists its launches, and times its replays between events."""

import ctypes
import gc
import weakref
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, pairwise
from typing import Any

from cuda.bindings import driver as cu

from convprof.backends.cuda.driver import checked
from convprof.backends.device import Launch, Replay
from convprof.store.case import LaunchInfo

_LONGEST_NAME = 200
_MOST_LAUNCHES = 64
# cuDNN can launch once for each group, and the driver takes a minute to instantiate a very large graph.
_MOST_NODES = 20_000


def launches_of(graph: Any) -> tuple[LaunchInfo, ...]:
    return tuple(islice(_walk(graph), _MOST_LAUNCHES))


def _walk(graph: Any) -> Iterator[LaunchInfo]:
    _, count = checked(cu.cuGraphGetNodes(graph, 0))
    for node in checked(cu.cuGraphGetNodes(graph, count))[0] if count else ():
        kind = checked(cu.cuGraphNodeGetType(node)).name.removeprefix("CU_GRAPH_NODE_TYPE_").lower()
        if kind == "kernel":
            try:
                yield _kernel_launch(node)
            except RuntimeError:  # a driver that cannot describe a launch is no fault of the kernel
                yield LaunchInfo(kind)
        elif kind == "graph":
            yield from _walk(checked(cu.cuGraphChildGraphNodeGetGraph(node)))
        elif kind in ("memset", "memcpy", "host"):
            yield LaunchInfo(kind)


def _kernel_launch(node: Any) -> LaunchInfo:
    parameters = checked(cu.cuGraphKernelNodeGetParams(node))
    function = parameters.func if int(parameters.func) else checked(cu.cuKernelGetFunction(parameters.kern))

    def attribute(name: str) -> int:
        return int(
            checked(cu.cuFuncGetAttribute(getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), function))
        )

    return LaunchInfo(
        name=_name(function),
        grid=(parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ),
        block=(parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ),
        registers=attribute("NUM_REGS"),
        shared_bytes=attribute("SHARED_SIZE_BYTES") + parameters.sharedMemBytes,
        local_bytes=attribute("LOCAL_SIZE_BYTES"),
    )


def _name(function: Any) -> str:
    try:
        return readable(checked(cu.cuFuncGetName(function)))
    except RuntimeError:  # cuda-bindings raises one for an entry point that the driver lacks, as before R545
        return "kernel"


@cache
def readable(symbol: bytes) -> str:
    if symbol.startswith(b"_Z"):
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        demangle.restype = ctypes.c_char_p
        symbol = demangle(symbol, None, None, None) or symbol
    return symbol.decode(errors="replace").removeprefix("void ")[:_LONGEST_NAME]


_events: list[Any] = []


class GraphReplay(Replay):
    def __init__(self, calls: Sequence[Launch], stream: int, graph: Any, nodes: int) -> None:
        super().__init__(calls, stream, "graph")
        self._graph, self._executable = graph, None
        self.nodes, self.is_empty = nodes, nodes == 0
        weakref.finalize(self, cu.cuGraphDestroy, graph).atexit = False

    def instantiate(self) -> None:
        if self._executable is None:
            self._executable = checked(cu.cuGraphInstantiate(self._graph, 0))
            weakref.finalize(self, cu.cuGraphExecDestroy, self._executable).atexit = False
            checked(cu.cuGraphUpload(self._executable, self.stream))

    def __call__(self) -> None:
        self.instantiate()
        checked(cu.cuGraphLaunch(self._executable, self.stream))

    def launches(self) -> tuple[LaunchInfo, ...]:
        return launches_of(self._graph)


class EagerReplay(Replay):
    """For calls that cannot be captured. It waits for every stream, so that no work escapes its time."""

    def __call__(self) -> None:
        super().__call__()
        checked(cu.cuCtxSynchronize())


def record(calls: Sequence[Launch], stream: int) -> Replay:
    """Capture calls that have already run once: an error now means only that they cannot be captured."""
    checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    collects = gc.isenabled()
    gc.disable()  # a collection could free device memory, which would end the capture
    try:
        for call in calls:
            call(stream)
        completed = True
    except Exception:
        completed = False
    finally:
        status, graph = cu.cuStreamEndCapture(stream)
        if collects:
            gc.enable()
    eager = EagerReplay(calls, stream, "events")
    if not int(status):
        eager.nodes = checked(cu.cuGraphGetNodes(graph, 0))[1]
        if completed and eager.nodes <= _MOST_NODES:
            return GraphReplay(calls, stream, graph, eager.nodes)
        checked(cu.cuGraphDestroy(graph))
    return eager


def time_us(replays: Sequence[Replay], lead: Replay | None, stream: int) -> list[float]:
    while len(_events) <= len(replays):
        _events.append(checked(cu.cuEventCreate(0)))
    events = _events[: len(replays) + 1]
    for replay in replays:
        if isinstance(replay, GraphReplay):
            replay.instantiate()
    if lead:
        lead()  # the GPU is busy with this while the rest is queued, so no sample waits for the host
    checked(cu.cuEventRecord(events[0], stream))
    for replay, event in zip(replays, events[1:], strict=True):
        replay()
        checked(cu.cuEventRecord(event, stream))
    checked(cu.cuStreamSynchronize(stream))
    return [checked(cu.cuEventElapsedTime(start, end)) * 1e3 for start, end in pairwise(events)]
