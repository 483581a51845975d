"""A profiler for convolution kernels: is it right, how fast is it, and did it get slower?"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convprof.api.capturing import capture

__all__ = ["__version__", "capture"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """The Python interface loads on first use, so that importing convprof costs nothing."""
    if name == "capture":
        from convprof.api.capturing import capture

        return capture
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
