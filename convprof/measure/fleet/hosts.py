"""What the scheduler needs of a device, wherever it is."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from threading import Event

from convprof.measure.process import Worker

POLL_S = 0.25  # the longest that a thread waits without looking whether the run has stopped


class Stopped(Exception):
    """The run is over, and this thread is to end."""


class HostLost(Exception):
    """The device can no longer be reached. The message says which and how."""

    def __init__(self, message: str, at_work: bool = False) -> None:
        super().__init__(message)
        self.at_work = at_work  # it had accepted its job, which may therefore be the cause


@dataclass(frozen=True, slots=True)
class Host:
    """One device, held for this run."""

    name: str  # for people
    device: str  # as a worker opens it
    gpu: str  # as cases record it
    node: str  # hosts of one node share its cores and its cache of builds
    spawn: Callable[[str], Worker]


# Takes hold of a device, and may be called again once it is lost. Its waits raise Stopped when the event is set.
Seat = Callable[[Event], AbstractContextManager[Host]]
