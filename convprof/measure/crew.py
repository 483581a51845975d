"""Several workers on one device, for work that is checked and never timed."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from queue import PriorityQueue
from threading import Thread
from typing import Any, Self, TypeVar

from convprof.errors import InputError
from convprof.measure.supervisor import BudgetSpent, Supervisor
from convprof.text import notice

_Result = TypeVar("_Result")
_STOP, _URGENT, _ORDINARY = range(3)


class Crew:
    """Each worker has a supervisor and a thread. One that has crashed takes no work until it has been replaced."""

    def __init__(self, first: Supervisor, size: int) -> None:
        self._supervisors = [first, *(first.twin() for _ in range(size - 1))]
        self._threads = [Thread(target=self._serve, args=[each], daemon=True) for each in self._supervisors]
        self._queue: PriorityQueue[tuple[int, int, Any, Any]] = PriorityQueue()
        self._tickets = count()
        self.size = size

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        """Work that is unfinished is dropped, and every worker is stopped."""
        for supervisor in self._supervisors:
            supervisor.cancel()
            self._queue.put((_STOP, next(self._tickets), None, None))
        for thread in self._threads:
            thread.join()

    def submit(self, work: Callable[[Supervisor], _Result], is_urgent: bool = False) -> Future[_Result]:
        future: Future[_Result] = Future()
        self._queue.put((_URGENT if is_urgent else _ORDINARY, next(self._tickets), work, future))
        return future

    def _serve(self, supervisor: Supervisor) -> None:
        while self._is_ready(supervisor):
            rank, _, work, future = self._queue.get()
            if rank == _STOP:
                break
            try:
                future.set_result(work(supervisor))
            except Exception as error:
                future.set_exception(error)
        supervisor.close()

    def _is_ready(self, supervisor: Supervisor) -> bool:
        """A GPU may have no room for another process, or allow only one. The first goes on, to report its error."""
        try:
            with suppress(BudgetSpent):
                supervisor.start_worker()
        except (InputError, RuntimeError) as error:
            supervisor.retire_worker()
            if supervisor is not self._supervisors[0]:
                notice(f"going on with one worker fewer (--jobs): {error}")
                return False
        return True
