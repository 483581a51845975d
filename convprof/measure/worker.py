"""The worker process: the only place where kernels run."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from convprof.devices.device import Device
from convprof.devices.discovery import has_driver, open_device
from convprof.errors import InputError
from convprof.kernel.contract import Kernel
from convprof.kernel.loading import load
from convprof.measure.building import build_all
from convprof.measure.messages import Bug, Done, Faulted, Job, Open, Opened, Prebuild, Refused, Step
from convprof.measure.search import DeviceLost, Search

_PR_SET_PDEATHSIG = 1


def _end_with_parent(parent_pid: int) -> None:
    """A worker stuck in a kernel never reads its pipe, so the system must be the one to end it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(0)


def _open(request: Open, connection: Connection) -> tuple[Device, dict[str, Kernel]]:
    device = open_device(request.device)
    kernels = {}
    for ref in request.refs:
        connection.send(Step("loading", ref.name))
        kernels[ref.name] = load(ref, device.target.kind)
    connection.send(Opened(device.machine, device.target, tuple(kernel.traits for kernel in kernels.values())))
    return device, kernels


def _serve(connection: Connection) -> None:
    request = connection.recv()
    if isinstance(request, Prebuild):
        # This only fills the cache. The measuring worker builds again, and reports any error.
        os.nice(10)
        for _ in build_all(request.refs, request.problems, request.target, request.settings, spare_cores=2):
            pass
        return
    device, kernels = _open(request, connection)
    gc.freeze()  # keeps the collections below from walking every library
    while isinstance(job := connection.recv(), Job):
        Search(device, kernels, job, connection.send).run()
        connection.send(Done())
        gc.collect()  # the job's device memory, wherever a cycle holds it


def main(descriptor: int, parent_pid: int, device: str) -> None:
    _end_with_parent(parent_pid)
    faulthandler.enable()
    connection = Connection(descriptor)
    if device != "cpu" and has_driver():
        with suppress(Exception):  # opening the device reports it
            import convprof.devices.cuda  # noqa: F401 (slow, and a spare worker can do it while it waits)
    try:
        _serve(connection)
    except (EOFError, ConnectionError):
        pass
    except InputError as error:
        connection.send(Refused(str(error)))
    except DeviceLost as error:
        connection.send(Faulted(str(error)))
    except Exception:
        connection.send(Bug(traceback.format_exc()))
    sys.stdout.flush()
    os._exit(0)  # after a fault, libraries can hang as they shut down
