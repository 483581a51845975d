"""The cache of compiled code. It holds no absolute paths, so it can be moved or shared."""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

_may_compile = ContextVar("may_compile", default=True)


class CompileError(Exception):
    """The message is the first cause; `detail` has the lines around it and the path of the whole log."""

    def __init__(self, message: str, detail: str | None = None) -> None:
        super().__init__(message)
        self.detail = detail


class NotCached(BaseException):
    """Ends a build under `without_compiling`. Not an Exception, so that a kernel's fallbacks let it pass."""

    def __init__(self, key: str, compile_it: Callable[[], object]) -> None:
        super().__init__(key)
        self.key, self.compile = key, compile_it


@contextmanager
def without_compiling() -> Iterator[None]:
    """In this scope and thread, what is not in the cache raises NotCached."""
    token = _may_compile.set(False)
    try:
        yield
    finally:
        _may_compile.reset(token)


def cache_dir() -> Path:
    if chosen := os.environ.get("CONVPROF_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "convprof"


def cached(key: str, suffix: str, compile_it: Callable[[], tuple[bytes | None, str]]) -> tuple[Path, str]:
    """The file of this key and its compiler's log. `compile_it` gives the code (None if it failed) and the log."""
    path = cache_dir() / key[:2] / f"{key}{suffix}"
    log_path = path.with_suffix(".log")
    if not (path.exists() and log_path.exists()):
        if not _may_compile.get():
            raise NotCached(key, partial(cached, key, suffix, compile_it))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = path.with_suffix(".lock").open("w")
        except OSError as error:
            raise CompileError(f"cannot write to {cache_dir()} ({error.strerror}); set CONVPROF_CACHE") from error
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # whoever comes second waits, and then finds the file
            if not (path.exists() and log_path.exists()):
                code, log = compile_it()
                _write_whole(log_path, log.encode())
                if code is None:
                    raise _first_cause(log, log_path)
                _write_whole(path, code)
    return path, log_path.read_text(errors="replace")


def _write_whole(path: Path, content: bytes) -> None:
    unfinished = path.with_suffix(".partial")
    unfinished.write_bytes(content)
    unfinished.replace(path)


def _first_cause(log: str, log_path: Path) -> CompileError:
    lines = [line.rstrip()[:240] for line in log.splitlines() if line.strip()] or ["the compiler gave no message"]
    errors = [index for index, line in enumerate(lines) if re.search(r"\b(error|fatal)\s*(#\S+\s*)?:", line)] or [0]
    context = lines[errors[0] + 1 : min([errors[0] + 4, *errors[1:2]])]
    return CompileError(re.sub(r"^/[^:(]*/", "", lines[errors[0]]), "\n".join([*context, f"full log: {log_path}"]))
