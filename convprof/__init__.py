"""A profiler for convolution kernels: is it right, how fast is it, and did it get slower?"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convprof.api.conv import conv, conv_transpose
    from convprof.api.models import capture, optimize, swap
    from convprof.api.plan import ConvPlan
    from convprof.api.runs import load_run, run
    from convprof.errors import InputError, MismatchError, TableWarning

__all__ = [
    "ConvPlan",
    "InputError",
    "MismatchError",
    "TableWarning",
    "__version__",
    "capture",
    "conv",
    "conv_transpose",
    "load_run",
    "optimize",
    "run",
    "swap",
]
__version__ = "0.1.0"

_NAMES = {
    "api.conv": ("conv", "conv_transpose"),
    "api.plan": ("ConvPlan",),
    "api.models": ("capture", "optimize", "swap"),
    "api.runs": ("load_run", "run"),
    "errors": ("InputError", "MismatchError", "TableWarning"),
}
_DOCUMENTED_MODULES = {"errors": ("errors",), "results": ("results.frame", "results.run_file")}


def __getattr__(name: str) -> object:
    """The Python interface loads on first use, so that importing convprof costs nothing."""
    if name in _DOCUMENTED_MODULES:
        for module in _DOCUMENTED_MODULES[name]:
            import_module(f"convprof.{module}")
        return globals()[name]
    for module, names in _NAMES.items():
        if name in names:
            import_module("convprof.forks")  # first, as a fork may come during the imports that follow
            return globals().setdefault(name, getattr(import_module(f"convprof.{module}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
