"""Remembers which of a kernel's configs were clearly slower than its best, so that a later search can skip them.

Nothing else is remembered: a winner, a near tie and a failure are all built, checked and timed afresh.
"""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from convprof.backends.cuda.cache import cache_dir
from convprof.backends.cuda.compilers import cache_key
from convprof.errors import InputError
from convprof.files import write_whole
from convprof.kernel.contract import KernelTraits
from convprof.measure.messages import Job
from convprof.store.header import Machine


class SearchMemory:
    """Of one kernel on one problem. It is only a cache, so a file that cannot be read or written is no error."""

    def __init__(self, machine: Machine, kernel: KernelTraits, job: Job) -> None:
        key = cache_key(
            [machine.device, machine.sm_count, machine.max_sm_clock_mhz, machine.power_limit_w, machine.driver],
            [kernel.source_hash, sorted({**machine.libraries, **kernel.versions}.items())],
            [job.problem.id, job.settings.cache, sorted(job.settings.pinned.items()), job.most_workspace_bytes],
        )
        self._path = cache_dir() / "searches" / f"{key}.json"

    def recall(self) -> dict[str, float]:
        """The rough times in µs, by `config_key`."""
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=dict[str, float])
        except (OSError, ValueError, msgspec.MsgspecError):
            return {}

    def keep(self, slower_us: Mapping[str, float]) -> None:
        with suppress(InputError):
            write_whole(self._path, [msgspec.json.encode(slower_us).decode()])
