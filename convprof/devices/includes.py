"""Hashes C++ source together with the headers that it includes."""

import hashlib
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def hash_with_includes(text: bytes, folder: Path, include_dirs: Sequence[Path] = ()) -> str:
    """The same wherever the files lie. Headers that are not found here, the toolkit's, count by name only."""
    digest = hashlib.sha256(text)
    pending = [(folder, name) for name in included_names(text)]
    looked_up, seen = set(), set()
    while pending:
        place = pending.pop()
        if place in looked_up:
            continue
        looked_up.add(place)
        includer, name = place
        path = next((path for base in (includer, *include_dirs) if (path := base / name).is_file()), None)
        if not path:
            continue
        status = path.stat()
        if (file := (os.path.normpath(path), status.st_ino)) not in seen:  # resolve() takes a system call a folder
            seen.add(file)
            content_hash, names = _scan(path, status.st_ino, status.st_ctime_ns, status.st_size)
            digest.update(content_hash)
            pending.extend((path.parent, name) for name in names)
    return digest.hexdigest()


def included_names(text: bytes) -> list[str]:
    return [name.decode(errors="surrogateescape") for name in _INCLUDE.findall(text)]


@lru_cache(maxsize=8192)
def _scan(path: Path, _inode: int, _changed_ns: int, _size: int) -> tuple[bytes, list[str]]:
    text = path.read_bytes()
    return hashlib.sha256(text).digest(), included_names(text)
