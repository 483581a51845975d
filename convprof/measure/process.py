"""The parent's handle on one worker process."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol

import convprof

# The parent's own convprof, also from an uninstalled checkout, and never a module of the working directory.
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); import convprof; del sys.path[0]; "
    "from convprof.measure.worker import main; main(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])"
)
_POLL_S = 0.25


class WorkerEnded(Exception):
    """The message says how."""


class Worker(Protocol):
    """A worker process, here or on another machine."""

    def send(self, message: object) -> None: ...
    def receive(self, deadline: float) -> object: ...
    def stop(self) -> None: ...


class WorkerProcess:
    """The system ends it along with the thread that started it."""

    def __init__(self, device: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [Path(convprof.__file__).parent.parent, theirs.fileno(), os.getpid(), device]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # whatever a kernel prints is not data
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle, and `stop` reaches its children too
            )
        self._connection = Connection(ours.detach())

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # `receive` tells how it ended
            self._connection.send(message)

    def receive(self, deadline: float) -> object:
        """The next message. Raises TimeoutError at `deadline`, a reading of time.monotonic."""
        try:
            while not self._connection.poll(min(_POLL_S, max(0.0, deadline - time.monotonic()))):
                if self._process.poll() is not None and not self._connection.poll():
                    raise EOFError  # a child of its own may keep the pipe open
                if time.monotonic() >= deadline:
                    raise TimeoutError
            return self._connection.recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            raise WorkerEnded(_describe_exit(self._process.returncode)) from None

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()


def _describe_exit(status: int | None) -> str:
    if status is None or status >= 0:
        return f"the worker exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"the worker was killed by {name}{', perhaps for lack of memory' if name == 'SIGKILL' else ''}"
