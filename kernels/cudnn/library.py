"""Loads cuDNN and the libraries that it needs, calls its functions, and keeps the one handle."""

import ctypes
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from convprof.kernel import cuda_extra, install_hint

_PARTS = ("heuristic", "engines_precompiled", "engines_runtime_compiled")
_LOAD_FAILURES = ("SUBLIBRARY_", "PREREQUISITE")  # in the name of a status that blames a library, and not the graph


class CudnnError(RuntimeError):
    """Its text is the name of cuDNN's status."""

    @property
    def is_load_failure(self) -> bool:
        return any(word in str(self) for word in _LOAD_FAILURES)


def cannot_load(cause: object) -> str:
    first_line = str(cause).strip().split("\n")[0]
    return f"cuDNN or a library that it needs did not load ({first_line[:200]}); {install_hint(cuda_extra())}"


@cache
def backend() -> ctypes.CDLL:
    """cuDNN opens its sublibraries, NVRTC and cuBLASLt by name when it first needs them. If one fails to load then, it
    silently drops engines or aborts the process. Loading them here lets cuDNN find them, wherever they are installed.
    """
    from cuda.pathfinder import load_nvidia_dynamic_lib

    folder = _pip_folder()
    library = ctypes.CDLL(str(folder / "libcudnn.so.9") if folder else "libcudnn.so.9")
    if folder:
        ctypes.CDLL(str(folder / "libcudnn_graph.so.9"))
        for path in filter(Path.exists, (folder / f"libcudnn_{part}.so.9" for part in _PARTS)):
            ctypes.CDLL(str(path))
    load_nvidia_dynamic_lib("nvrtc")
    load_nvidia_dynamic_lib("cublasLt")
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _pip_folder() -> Path | None:
    with suppress(ImportError):
        folders = (Path(folder, "lib") for folder in import_module("nvidia.cudnn").__path__)
        return next((folder for folder in folders if (folder / "libcudnn.so.9").exists()), None)
    return None


def call(function: str, *arguments: Any) -> None:
    if status := getattr(backend(), function)(*arguments):
        raise CudnnError(backend().cudnnGetErrorString(status).decode())


def version() -> tuple[int, int, int]:
    number = backend().cudnnGetVersion()
    return number // 10000, number // 100 % 100, number % 100


@cache
def handle() -> ctypes.c_void_p:
    made = ctypes.c_void_p()
    call("cudnnCreate", ctypes.byref(made))
    return made


def handle_on(stream: int) -> ctypes.c_void_p:
    current = ctypes.c_void_p()
    call("cudnnGetStream", handle(), ctypes.byref(current))
    if (current.value or 0) != stream:
        call("cudnnSetStream", handle(), ctypes.c_void_p(stream))
    return handle()
