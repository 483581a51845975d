"""Reading and writing a run: JSON Lines, with a header and then one record per case."""

import errno
import fcntl
import gc
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Self

from convprof.errors import InputError
from convprof.results.case import Case
from convprof.results.header import Header
from convprof.results.imported import read_imported
from convprof.results.json_lines import BATCH, RUN, dumps, open_stored, parse, read_header, read_records
from convprof.results.records import CaseDecoder, decode_header, encode_case, encode_header

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True, slots=True)
class Run:
    path: Path
    header: Header
    cases: tuple[Case, ...]  # every record, in file order


def read_run(path: Path | str, skipped: Collection[str] = ()) -> Run:
    """The fields of a case that are named in `skipped` keep their defaults, which saves time on a long run."""
    path = Path(path)
    with open_stored(path, RUN) as file, collector_paused():
        if not file.peek().startswith(b'{"format"') and (foreign := read_imported(path, file)):
            return Run(path, *foreign)
        header, lines, first_number = read_header(path, file, RUN, decode_header)
        return Run(path, header, tuple(read_records(path, lines, first_number, RUN, CaseDecoder(skipped))))


@contextmanager
def streamed_run(path: Path) -> Iterator[tuple[Header, Iterator[Case]]]:
    """The header, and the cases one by one, in bounded memory."""
    with open_stored(path, RUN) as file:
        header, lines, first_number = read_header(path, file, RUN, decode_header)
        yield header, read_records(path, lines, first_number, RUN, CaseDecoder(most_problems=256))


@contextmanager
def collector_paused() -> Iterator[None]:
    """Cases hold no cycles, yet the garbage collector would walk all of them again and again as they pile up."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            # This moves everything to the oldest generation, unwalked.
            gc.freeze()
            gc.unfreeze()
            gc.enable()


class RunWriter:
    """The only writer of its file, which ends in a whole record whatever interrupts it."""

    def __init__(self, path: Path, file: FileIO) -> None:
        self.path = path
        self._file = file

    @classmethod
    def create(cls, path: Path | str, header: Header, overwrite: bool = False) -> Self:
        path, record = Path(path), encode_header(header)
        with ExitStack() as on_failure:
            file = on_failure.enter_context(_open_locked(path, os.O_CREAT | (0 if overwrite else os.O_EXCL)))
            if not overwrite:
                # A file with no header could be neither read nor resumed, and would be in the way of the next try.
                on_failure.callback(path.unlink)
            elif path.is_file():
                file.truncate(0)
            writer = cls(path, file)
            writer._append(dumps(record) + "\n", "free some space or choose another place with -o")
            on_failure.pop_all()
        return writer

    @classmethod
    def append_to(cls, path: Path | str) -> Self:
        """Continue a run, less its torn last line if it has one."""
        path = Path(path)
        with ExitStack() as on_failure:
            with open_stored(path, RUN) as reader:
                writer = cls(path, on_failure.enter_context(_open_locked(path, 0)))
                read_header(path, reader, RUN, decode_header)
            writer._end_with_a_whole_line()
            on_failure.pop_all()
        return writer

    def write(self, case: Case) -> None:
        line = dumps(encode_case(case))
        # One record that the reader refuses would cost the whole run.
        CaseDecoder()(parse(line))
        self._append(line + "\n")

    def remove_times(self, device: str, problem_id: str) -> None:
        """Take out a problem's timed cases. The file is replaced in one step, and stays locked throughout."""
        target = self.path.resolve()
        partial, mark = target.with_name(f".{target.name}.partial"), problem_id.encode()

        def is_kept(line: bytes) -> bool:
            record = parse(line.decode(errors="replace")) if mark in line else None
            return not (
                record and record.get("samples_us") and (record["device"], record["id"]) == (device, problem_id)
            )

        with ExitStack() as on_failure:
            file = on_failure.enter_context(_open_locked(partial, os.O_CREAT | os.O_TRUNC))
            on_failure.callback(partial.unlink, missing_ok=True)
            with target.open("rb") as old, partial.open("ab") as new:
                new.writelines(line for line in old if is_kept(line))
            os.fsync(file.fileno())
            shutil.copymode(target, partial)
            partial.replace(target)
            on_failure.pop_all()
        self._file.close()
        self._file = file

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _end_with_a_whole_line(self) -> None:
        with self.path.open("rb") as file:
            if not (encoding := json.detect_encoding(file.read(4))).startswith("utf-8"):
                raise InputError(f"{self.path} was saved as {encoding.upper()}; save it as UTF-8 to resume it")
            start, data = file.seek(0, os.SEEK_END), b""
            while start and b"\n" not in data.rstrip():
                start = file.seek(max(0, start - len(data) - BATCH))
                data = file.read()
        end = len(data.rstrip())
        last = max(data.rfind(b"\n", 0, end), data.rfind(b"\r", 0, end)) + 1
        if parse(data[last:end].decode("utf-8-sig", "replace")) is None:
            self._file.truncate(start + last)
        elif not data.endswith(b"\n"):
            self._append("\n")

    def _append(self, text: str, remedy: str = "free some space, then continue with --resume") -> None:
        size = os.fstat(self._file.fileno()).st_size
        unwritten = text.encode()
        try:
            while unwritten:
                unwritten = unwritten[os.write(self._file.fileno(), unwritten) :]
        except BaseException as error:
            # If this fails too, readers skip the torn line.
            with suppress(OSError):
                self._file.truncate(size)
            if not isinstance(error, OSError):
                raise
            cause = f"the disk is full ({error.strerror}); {remedy}" if error.errno in _NO_ROOM else error.strerror
            raise InputError(f"cannot write {self.path}: {cause}") from None


def _open_locked(path: Path, flags: int) -> FileIO:
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        file = FileIO(os.open(path, os.O_WRONLY | os.O_APPEND | flags, 0o666), "w")
    except OSError as error:
        if path.is_dir():
            raise InputError(f"{path} is a directory; name a file, as in {path / 'run.jsonl'}") from None
        if isinstance(error, FileExistsError):
            raise InputError(f"{path} exists; continue it with --resume or replace it with --force") from None
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InputError(f"another convprof is writing {path}; wait for it or choose another file with -o") from None
    except OSError:
        pass  # Some network file systems have no locks, and a run there is better than none.
    return file
