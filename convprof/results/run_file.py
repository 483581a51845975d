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
from io import BufferedReader, FileIO, TextIOWrapper
from pathlib import Path
from typing import Any, Self

from convprof import __version__
from convprof.errors import InputError
from convprof.results.case import Case
from convprof.results.codec import Malformed, expected
from convprof.results.header import Header
from convprof.results.imported import read_imported
from convprof.results.records import FORMAT, VERSION, CaseDecoder, decode_header, encode_case, encode_header
from convprof.text import notice

_LONGEST_HEADER = 2**24  # characters; a foreign file may have no line ends at all
_BATCH = 2**15  # characters
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_loads = json.JSONDecoder().decode


@dataclass(frozen=True, slots=True)
class Run:
    path: Path
    header: Header
    cases: tuple[Case, ...]  # every record, in file order


def read_run(path: Path | str, skipped: Collection[str] = ()) -> Run:
    """The fields of a case that are named in `skipped` keep their defaults, which saves time on a long run."""
    path = Path(path)
    with _open(path) as file, collector_paused():
        if not file.peek().startswith(b'{"format"') and (foreign := read_imported(path, file)):
            return Run(path, *foreign)
        header, lines, first_number = _read_header(path, file)
        return Run(path, header, tuple(_read_cases(path, lines, first_number, CaseDecoder(skipped))))


@contextmanager
def streamed_run(path: Path) -> Iterator[tuple[Header, Iterator[Case]]]:
    """The header, and the cases one by one, in bounded memory."""
    with _open(path) as file:
        header, lines, first_number = _read_header(path, file)
        yield header, _read_cases(path, lines, first_number, CaseDecoder(most_problems=256))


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


def _open(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path}: no such file; convprof run -o FILE writes a run") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a directory; name the run files in it, as in {path / '*.jsonl'}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read_header(path: Path, file: BufferedReader) -> tuple[Header, TextIOWrapper, int]:
    """The header, the lines after it, and the number of the first of those."""
    start = file.peek()
    lines = TextIOWrapper(file, json.detect_encoding(start), errors="replace")
    number = 1
    while (line := lines.readline(_LONGEST_HEADER)).isspace():
        number += 1
    record = _parse(line)
    if type(record) is not dict or record.get("format") != FORMAT:
        raise InputError(f"{path} {_why_no_header(start, line, record)}")
    version = record.get("version")
    if type(version) is int and version > VERSION:
        raise InputError(
            f"{path} is a version {version} run, and convprof {__version__} reads up to version {VERSION}; "
            "upgrade convprof"
        )
    try:
        if type(version) is not int or version < 1:
            raise expected("a whole number from 1", version, "version")
        return decode_header(record), lines, number + 1
    except Malformed as error:
        raise InputError(f"{path}:{number}: damaged header: {error}") from None


def _why_no_header(start: bytes, line: str, record: Any) -> str:
    opening = _dumps({"format": FORMAT})[:-1]
    if not line:
        return "is empty"
    if line == "{\n":
        return "is not a convprof run, which has one record to a line (jq -c restores a pretty-printed one)"
    if record is None and (line.startswith(opening) or opening.startswith(line)):
        return "has a header that is cut off or damaged"
    if start.startswith(b"\x1f\x8b"):
        return "is a binary file (gzip), not a convprof run; unpack it first"
    if "\0" in line or "\ufffd" in line or (b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff"))):
        return "is a binary file, not a convprof run"
    return f'is not a convprof run: its first line lacks "format": "{FORMAT}"; convprof run -o FILE writes one'


def _read_cases(path: Path, lines: TextIOWrapper, first_number: int, decode: CaseDecoder) -> Iterator[Case]:
    parsed = _parse_lines(lines)
    for number, (line, record) in enumerate(parsed, first_number):
        if record is None:
            if line.isspace():
                continue
            if any(not later.isspace() for later, _ in parsed):
                raise InputError(f"{path}:{number}: damaged record: not JSON; delete that line to read the rest")
            notice(f"{path}:{number}: skipped a torn last line")
            return
        try:
            yield decode(record)
        except (Malformed, RecursionError) as error:
            if type(record) is dict and record.get("format") == FORMAT:
                raise InputError(f"{path}:{number}: a second run starts here; keep each in a file of its own") from None
            raise InputError(f"{path}:{number}: damaged record: {error}; delete that line to read the rest") from None


def _parse_lines(lines: TextIOWrapper) -> Iterator[tuple[str, Any]]:
    """Many lines to a call where all are sound: records then share their keys, which saves time and memory."""
    while batch := lines.readlines(_BATCH):
        records = _parse(f"[{','.join(batch)}]")
        sound = records is not None and len(records) == len(batch)
        yield from zip(batch, records if sound else map(_parse, batch), strict=True)


def _parse(line: str) -> Any:
    """None when the line is not JSON."""
    try:
        return _loads(line)
    except (ValueError, RecursionError):
        return None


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
            writer._append(_dumps(record) + "\n", "free some space or choose another place with -o")
            on_failure.pop_all()
        return writer

    @classmethod
    def append_to(cls, path: Path | str) -> Self:
        """Continue a run, less its torn last line if it has one."""
        path = Path(path)
        with ExitStack() as on_failure:
            with _open(path) as reader:
                writer = cls(path, on_failure.enter_context(_open_locked(path, 0)))
                _read_header(path, reader)
            writer._end_with_a_whole_line()
            on_failure.pop_all()
        return writer

    def write(self, case: Case) -> None:
        line = _dumps(encode_case(case))
        # One record that the reader refuses would cost the whole run.
        CaseDecoder()(_loads(line))
        self._append(line + "\n")

    def remove_times(self, device: str, problem_id: str) -> None:
        """Take out a problem's timed cases. The file is replaced in one step, and stays locked throughout."""
        target = self.path.resolve()
        partial, mark = target.with_name(f".{target.name}.partial"), problem_id.encode()

        def is_kept(line: bytes) -> bool:
            record = _parse(line.decode(errors="replace")) if mark in line else None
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
                start = file.seek(max(0, start - len(data) - _BATCH))
                data = file.read()
        end = len(data.rstrip())
        last = max(data.rfind(b"\n", 0, end), data.rfind(b"\r", 0, end)) + 1
        if _parse(data[last:end].decode("utf-8-sig", "replace")) is None:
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
