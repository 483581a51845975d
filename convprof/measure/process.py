"""The parent's handle on one worker process."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol
from uuid import uuid4

import convprof
from convprof.errors import InputError

# The parent's own convprof, also from an uninstalled checkout, and never a module of the working directory.
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); import convprof; del sys.path[0]; "
    "from convprof.measure.worker import main; main(sys.argv[2], int(sys.argv[3]), sys.argv[4])"
)
_WATCHDOG = Path(__file__).with_name("watchdog.py")
_POLL_S = 0.25
_LAST_WORDS_S = 3.0
_TOOL_S = 60.0  # for a tool to start its worker, or to write its report
# A process raises these signals by its own faults. Any other signal may have been sent from outside.
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS)
_PARENTS_TURN_S = 0.5  # a scheduler signals a job's processes one after another


class WorkerEnded(Exception):
    """The worker process has ended. The message says how."""


class WorkerKilled(WorkerEnded):
    """The worker was ended by a signal that may have come from a job scheduler, a user or the system."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.perhaps_for_memory = number == signal.SIGKILL

    def __str__(self) -> str:
        return _describe_exit(-self.args[0]) + ", perhaps for lack of memory" * self.perhaps_for_memory


class Worker(Protocol):
    """A worker process, here or on another machine."""

    def send(self, message: object) -> None: ...
    def receive(self, deadline: float) -> object: ...
    def stop(self) -> None: ...


class WorkerProcess:
    """A local worker. It ends with the thread that started it, and its watchdog then kills its child processes."""

    def __init__(self, device: str) -> None:
        ours, theirs = (_above_standard_streams(end.detach()) for end in socket.socketpair())
        self._connection = Connection(ours)
        try:
            self._start(device, str(theirs), [theirs])
        finally:
            os.close(theirs)

    def _start(self, device: str, channel: str, descriptors: Sequence[int] = (), tool: Sequence[str] = ()) -> None:
        mark = f"CONVPROF_WORKER_{uuid4().hex}"
        self._output, printed = map(_above_standard_streams, os.pipe())
        try:
            arguments = [Path(convprof.__file__).parent.parent, channel, os.getpid(), device]
            self._process = subprocess.Popen(
                [*tool, sys.executable, "-P", "-u", "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=printed,  # whatever a kernel prints is not data
                stderr=printed,
                pass_fds=descriptors,
                env=os.environ | {mark: "1"},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        finally:
            os.close(printed)
        arguments = [_WATCHDOG, os.getpid(), self._process.pid, self._output, mark]
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[self._output],
            start_new_session=True,  # it must outlive a kill of the parent's whole process group
        )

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
        except TimeoutError:
            raise
        except (EOFError, OSError):  # the second for a message that was cut short
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
        status = self._process.returncode
        if status is None or status >= 0 or -status in _FAULTS:
            raise WorkerEnded(_describe_exit(status))
        time.sleep(_PARENTS_TURN_S)  # if the whole job is being stopped, nothing is recorded
        raise WorkerKilled(-status)

    def stop(self) -> None:
        if not self._connection.closed:
            self._kill()
            self._connection.close()

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._watchdog.communicate(b"stop")
        self._process.wait()
        os.close(self._output)


class WorkerUnderTool(WorkerProcess):
    """A worker that ncu or compute-sanitizer starts. They pass no descriptor on, so it connects to a named socket."""

    def __init__(self, tool: Sequence[str], device: str) -> None:
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(channel := f"{folder}/s")
            listener.listen()
            listener.settimeout(_POLL_S)
            self._start(device, channel, tool=tool)
            try:
                self._connection = Connection(_above_standard_streams(self._accept(listener, Path(tool[0]).name)))
            except BaseException:
                self._kill()
                raise

    def _accept(self, listener: socket.socket, tool: str) -> int:
        deadline = time.monotonic() + _TOOL_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(TimeoutError):
                return listener.accept()[0].detach()
        raise InputError(f"{tool} did not start the worker")

    def finish(self) -> None:
        """Ends the worker, and waits until the tool has written all that it found."""
        if not self._connection.closed:
            self.send(None)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_TOOL_S)
            super().stop()

    def stop(self) -> None:
        """After a fault, the worker ends by itself, and the tool needs a moment to write its finding."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_LAST_WORDS_S)
        super().stop()


def _above_standard_streams(descriptor: int) -> int:
    """If the caller has closed a standard stream, a new descriptor takes its number, and a child would lose it."""
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(descriptor)
    return moved


def _describe_exit(status: int | None) -> str:
    if status is None or status >= 0:
        return f"the worker exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"the worker was killed by {name}"
