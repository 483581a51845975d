"""The worker process: the only place where kernels run."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Client, Connection

from convprof.backends.device import Device
from convprof.backends.discovery import has_driver, open_device
from convprof.errors import InputError
from convprof.kernel.contract import Kernel
from convprof.kernel.loading import load
from convprof.measure.building import build_all, compile_uncached, compiler_threads, must_compile, with_known_failures
from convprof.measure.messages import Deferred, Done, Job, Open, Opened, Prebuild, Step
from convprof.measure.probes import Probe
from convprof.measure.process import WorkerEnded
from convprof.measure.search import DeviceLost, Search

_PR_SET_PDEATHSIG = 1
_SWITCH_S = 2e-4  # Python's own 5 ms would starve the compiling threads while a library is imported
_SPARE_CORES = 2  # for the measuring worker and the parent


def _end_with_parent(parent_pid: int) -> None:
    """A worker that is stuck in a kernel never reads its pipe, so the operating system must end it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(0)


def _open(request: Open, connection: Connection) -> tuple[Device, dict[str, Kernel]]:
    device = open_device(request.device)
    kernels = {}
    for ref in request.refs:
        connection.send(Step("loading", ref.name))
        kernel = kernels[ref.name] = load(ref, device.target.kind)
        if device.target.through_ptx and kernel.traits.peer:
            traits = replace(kernel.traits, missing="is a peer, and --arch does not apply to those")
            kernels[ref.name] = replace(kernel, traits=traits)
    connection.send(Opened(device.machine, device.target, tuple(kernel.traits for kernel in kernels.values())))
    return device, kernels


def _prebuild(request: Prebuild, connection: Connection) -> None:
    """This only fills the cache. The measuring worker builds again, and reports any error."""
    os.nice(10)
    if not request.slow:
        for _ in build_all(request.refs, request.problems, request.target, request.settings, _SPARE_CORES):
            pass
        return
    kernels, threads = [load(ref, "cpu") for ref in request.refs], compiler_threads(_SPARE_CORES)
    connection.send(compile_uncached(kernels, request.problems, request.target, request.settings, threads))


def _without_deferred(job: Job, kernels: dict[str, Kernel], device: Device, connection: Connection) -> Job:
    for name in job.kernels if job.defers else ():
        if kernels[name].traits.slow_builds:
            connection.send(Step("looking in the cache", name))
            if must_compile(kernels[name], job, device.target):
                connection.send(Deferred(name))
                job = replace(job, kernels=tuple(other for other in job.kernels if other != name))
    return job


def _serve(connection: Connection) -> None:
    request = connection.recv()
    if isinstance(request, Prebuild):
        _prebuild(request, connection)
        return
    device, kernels = _open(request, connection)
    if not request.traces_faults:
        faulthandler.disable()
    gc.freeze()  # keeps the collections below from walking every library
    while isinstance(job := connection.recv(), Job):
        informed = {name: with_known_failures(kernel, job.failed_builds) for name, kernel in kernels.items()}
        work = Probe if job.probe else Search
        work(device, informed, _without_deferred(job, kernels, device, connection), connection.send).run()
        connection.send(Done())
        gc.collect()  # frees the job's device memory, even where a reference cycle holds it


def _connect(channel: str, parent_pid: int) -> Connection:
    """`channel` is a descriptor, or the path of a socket if a tool stands between this process and its parent."""
    _end_with_parent(parent_pid if channel.isdigit() else os.getppid())
    return Connection(int(channel)) if channel.isdigit() else Client(channel, "AF_UNIX")


def main(channel: str, parent_pid: int, device: str) -> None:
    connection = _connect(channel, parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # as an exception, it could be taken for a kernel's own
    faulthandler.enable()
    sys.setswitchinterval(_SWITCH_S)
    if device != "cpu" and has_driver():
        with suppress(Exception):  # opening the device reports it
            # These are slow, and a spare worker can import them while it waits. CuPy imports cupyx at its first
            # ufunc and PyTorch's import does so too, which two threads must not do at once.
            import cupyx  # noqa: F401

            import convprof.backends.cuda.device  # noqa: F401
    try:
        _serve(connection)
    except (EOFError, ConnectionError):
        pass
    except InputError as error:
        connection.send(InputError(str(error)))  # a new one, as the parent may not know a kernel's subclass
    except DeviceLost as error:
        connection.send(WorkerEnded(str(error)))  # the device can no longer be used
    except Exception:
        connection.send(RuntimeError(f"in the worker:\n{traceback.format_exc()}"))
    sys.stdout.flush()
    os._exit(0)  # after a fault, libraries can hang as they shut down
