"""Sets PyTorch's process-wide flags for one call, and leaves them exactly as they were.

Precision is set through `fp32_precision` alone, because that is what convolutions read. The legacy `allow_tf32` flag
does not override it, and reading the legacy flag raises once a user has mixed the two.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from convprof.kernel import torch_flags

# One list is enough, because convprof never calls a peer kernel from two threads at once.
_undo: list[Callable[[], None]] = []


def with_flags(device: str, dtype: str, search: bool, convolve: Callable[..., Any], *tensors: Any) -> Any:
    import torch

    try:
        if device == "cuda":
            benchmark = torch_flags()["cudnn", "benchmark"]
            _set(benchmark.read, benchmark.write, search)
        if torch.is_autocast_enabled(device):
            _set(partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device), False)
        backend = "cuda" if device == "cuda" else "mkldnn"
        accepted = ("tf32",) if (device, dtype) == ("cuda", "tf32") else ("ieee", "none")
        if dtype in ("fp32", "tf32"):
            for op in ("conv", "matmul"):  # compiled, or without cuDNN or oneDNN, a convolution may be a matrix product
                _require_precision(backend, op, accepted)
        return convolve(*tensors)
    finally:
        _restore()


def _require_precision(backend: str, op: str, accepted: tuple[str, ...]) -> None:
    """A level that was never set reads as the one above it, and writing that value back would pin it.

    So this works from the top down: a level that still differs from those above it holds a value of its own.
    """
    flags = torch_flags()
    for level in (("generic", "all"), (backend, "all"), (backend, op)):
        if flags[backend, op].read() in accepted:
            return
        _set(flags[level].read, flags[level].write, accepted[0])


def _set(read: Callable[[], object], write: Callable[[object], None], value: object) -> None:
    if (old := read()) != value:
        _undo.append(partial(write, old))
        write(value)


def _restore() -> None:
    while _undo:
        _undo[-1]()
        del _undo[-1:]


os.register_at_fork(after_in_child=_restore)  # the thread that was in a call does not exist in the child
