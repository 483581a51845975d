"""The cuDNN frontend and its one handle."""

import sys
from functools import cache
from typing import Any


@cache
def frontend() -> Any:
    # The frontend imports PyTorch if it can, which takes seconds, for a wrapper that is not used here.
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import cudnn
    finally:
        if hide_torch:
            del sys.modules["torch"]
    return cudnn


@cache
def handle() -> Any:
    return frontend().create_handle()


def handle_on(stream: int) -> Any:
    if frontend().get_stream(handle()) != stream:
        frontend().set_stream(handle=handle(), stream=stream)
    return handle()
