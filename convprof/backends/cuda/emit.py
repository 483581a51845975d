"""Writes a binary out for reading: its source as it was compiled, its PTX and its SASS."""

import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from convprof.backends.cuda.cache import included_files
from convprof.backends.cuda.compilers import Binary, Recipe, find_tool
from convprof.backends.discovery import install_hint
from convprof.files import file_stem, write_errors
from convprof.text import notice


def emit_all(binaries: Iterable[tuple[str, Binary]], root: Path) -> dict[str, str]:
    """Takes binaries with their kernels' names, and gives each distinct one's folder in `root`, by its key."""
    distinct = {binary.key: (kernel, binary) for kernel, binary in binaries if binary.recipe}
    if not distinct:
        return {}
    disassembler = find_tool("nvdisasm")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        folders = list(pool.map(partial(_emit, root, disassembler), distinct.values()))
    if not disassembler:
        notice(f"there is no SASS, as nvdisasm was not found; {install_hint('sass')}")
    return dict(zip(distinct, folders, strict=True))


def _emit(root: Path, disassembler: str | None, named: tuple[str, Binary]) -> str:
    kernel, binary = named
    recipe = binary.recipe
    assert recipe
    stem = file_stem(recipe.path.stem)
    folder = root / f"{file_stem(kernel, stem)}-{binary.key[:12]}"
    files, cubin = _sources(recipe), folder / f"{stem}.cubin"
    files[Path(f"{stem}.ptx")] = _compiled(recipe, "PTX").rstrip(b"\0")
    files[Path(cubin.name)] = binary.path.read_bytes() if recipe.compiler == "NVRTC" else _compiled(recipe, "CUBIN")
    with write_errors(folder):
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        if disassembler:
            done = subprocess.run([disassembler, "--print-code", cubin.absolute()], capture_output=True)
            if done.returncode:
                notice(f"{folder} has no SASS: {done.stderr.decode(errors='replace').strip()[:300]}")
            else:
                cubin.with_suffix(".sass").write_bytes(done.stdout)
    return folder.name


def _compiled(recipe: Recipe, form: str) -> bytes:
    code, log = recipe.compile(form)
    if code is None:
        raise OSError(f"{recipe.path} compiled before, but gives no {form} now: {log.strip()[:300]}")
    return code


def _sources(recipe: Recipe) -> dict[Path, bytes]:
    """The source, its headers and the compiler's arguments, by their places in the binary's folder.

    The files keep their places relative to one another, so that every `#include` still finds its header.
    """
    main, roots = _absolute(recipe.path), [_absolute(folder) for folder in recipe.include_dirs]
    generated = {main.parent / name.lstrip("/"): text.encode() for name, text in recipe.generated.items()}
    contents = {main: recipe.text}
    for text in (recipe.text, *generated.values()):
        contents |= {_absolute(path): path.read_bytes() for path, _ in included_files(text, main.parent, roots)}
    contents |= {_absolute(path): text for path, text in generated.items()}
    elsewhere = [root for root in roots if not main.is_relative_to(root) and not root.is_relative_to(main.parent)]
    near = [path.parent for path in contents if not any(map(path.is_relative_to, elsewhere))]
    place = partial(_place, Path(os.path.commonpath([*near, *set(roots) - set(elsewhere)])), elsewhere)
    search = [f"-I{folder}" for folder in (place(main.parent), *map(place, roots), *recipe.library_dirs)]
    command = shlex.join([recipe.compiler, *recipe.flags, *search, str(place(main))])
    return {place(path): text for path, text in contents.items()} | {Path("command.txt"): os.fsencode(f"{command}\n")}


def _place(base: Path, elsewhere: Sequence[Path], path: Path) -> Path:
    for index, root in enumerate(elsewhere):
        if path.is_relative_to(root):
            return Path(f"include{index or ''}", path.relative_to(root))
    return Path("src", path.relative_to(base))


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve() would follow links, and move a header)
