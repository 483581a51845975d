"""Remembers which configs a kernel offered, and which were clearly slower than its best, so that a later search need
not ask for them or build those.

Nothing else is remembered: a winner, a near tie and a failure are all built, checked and timed afresh.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from convprof.backends.cuda.cache import cache_dir
from convprof.backends.cuda.compilers import cache_key
from convprof.errors import InputError
from convprof.files import write_whole
from convprof.kernel.contract import Choice, KernelTraits
from convprof.measure.messages import Job
from convprof.store.case import config_key
from convprof.store.header import Machine


class _Entry(msgspec.Struct):
    offered: Sequence[Choice]
    slower_us: Mapping[str, float]  # rough times, by `config_key`


class SearchMemory:
    """Of one kernel on one problem. It is only a cache, so a file that cannot be read or written is no error."""

    def __init__(self, machine: Machine, kernel: KernelTraits, job: Job) -> None:
        key = cache_key(
            [machine.device, machine.sm_count, machine.max_sm_clock_mhz, machine.power_limit_w, machine.driver],
            [kernel.source_hash, sorted({**machine.libraries, **kernel.versions}.items())],
            [
                job.problem.id,
                job.settings.tune,
                job.settings.cache,
                sorted(job.settings.pinned.items()),
                job.most_workspace_bytes,
            ],
        )
        self._path = cache_dir() / "searches" / f"{key}.json"
        try:
            entry = msgspec.json.decode(self._path.read_bytes(), type=_Entry)
        except (OSError, ValueError, msgspec.MsgspecError):
            entry = _Entry([], {})
        self.offered, self.slower_us = entry.offered, entry.slower_us

    def skips(self, choice: Choice) -> bool:
        return not choice.default and config_key(choice.config) in self.slower_us

    def keep(self, slower_us: Mapping[str, float]) -> None:
        with suppress(InputError):
            write_whole(self._path, [msgspec.json.encode(_Entry(self.offered, slower_us)).decode()])

    def forget(self) -> None:
        with suppress(OSError):
            self._path.unlink()
