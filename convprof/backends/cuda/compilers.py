"""Compiles CUDA C++ with NVRTC, or with nvcc if it has host code. Neither needs a GPU."""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from convprof.backends.cuda.cache import CompileError, cached, hash_with_includes, scratch_folder
from convprof.backends.cuda.driver import checked
from convprof.backends.discovery import install_hint
from convprof.backends.target import Target

_FUNCTION_REPORT = re.compile(
    r"Compiling entry function '(?P<name>[^']+)'.*?(?P<stack>\d+) bytes stack frame, (?P<spills>\d+) bytes spill stores"
    r".*?Used (?P<registers>\d+) registers(?:[^\n]*?(?P<shared>\d+) bytes smem)?",
    re.DOTALL,
)


# The library must share no symbol with CuPy's or PyTorch's CUDA runtime, or with other builds of the same templates.
_SELF_CONTAINED = (
    "--cudart=static",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-gnu-unique",
    "-Xlinker=--exclude-libs=ALL,-Bsymbolic,--strip-all",
)


@dataclass(frozen=True, slots=True)
class Resources:
    function: str
    registers: int
    spill_bytes: int
    stack_bytes: int
    static_shared_bytes: int


@dataclass(frozen=True, slots=True)
class Recipe:
    """What a binary is compiled from."""

    compiler: str  # "NVRTC" or "nvcc"
    path: Path
    text: bytes
    generated: Mapping[str, str]  # headers, by name
    include_dirs: Sequence[Path]
    library_dirs: Sequence[Path]
    flags: Sequence[str]  # for the device code

    def compile(self, form: str) -> tuple[bytes | None, str]:
        """The "PTX" or the "CUBIN" (None if it failed), and the log."""
        folders = (*self.include_dirs, *self.library_dirs)
        if self.compiler == "nvcc":
            return _run_nvcc(self.path, [f"--{form.lower()}", *self.flags], folders, cache_key(form, self.flags))
        search = [f"-I{folder}" for folder in (self.path.parent, *folders, *_toolkit_include_dirs())]
        return _run_nvrtc(self.text, self.path, self.generated, [*self.flags, *search], form)


@dataclass(frozen=True, slots=True)
class Binary:
    key: str
    path: Path
    resources: tuple[Resources, ...]
    recipe: Recipe | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_log(cls, key: str, path: Path, log: str, recipe: Recipe | None = None) -> "Binary":
        resources = tuple(
            Resources(found["name"], *(int(found[name] or 0) for name in ("registers", "spills", "stack", "shared")))
            for found in _FUNCTION_REPORT.finditer(log)
        )
        return cls(key, path, resources, recipe)


@dataclass(frozen=True, slots=True)
class HeaderLibrary:
    """A released header library. The cache key has its name and version, so that no build hashes its files."""

    name: str
    version: str
    folders: tuple[Path, ...]

    @property
    def identity(self) -> str:
        return f"{self.name} {self.version}"


def _macro_flags(defines: Mapping[str, int | str] | None) -> list[str]:
    return [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in (defines or {}).items()]


def _virtual(target: Target) -> str:
    return target.arch.replace("sm_", "compute_")


def cache_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def compile_cuda(
    source: Path | str,
    target: Target,
    *,
    defines: Mapping[str, int | str] | None = None,
    headers: Mapping[str, str] | None = None,
    include_dirs: Sequence[Path] = (),
    library: HeaderLibrary | None = None,
    options: Sequence[str] = (),
) -> Binary:
    """Compile a `.cu` file (a Path) or source text (a str) to a cubin or to PTX, or find it in the cache.

    `headers` gives the text of generated headers by the names under which the source includes them.
    """
    path, text = (source, source.read_bytes()) if isinstance(source, Path) else (Path("source.cu"), source.encode())
    generated = dict(headers or {})
    form, arch = ("PTX", _virtual(target)) if target.through_ptx else ("CUBIN", target.arch)
    flags = [f"-arch={arch}", "--ptxas-options=-v", *options]
    if not any(flag.startswith(("-std", "--std")) for flag in flags):
        flags.append("-std=c++17")
    flags += _macro_flags(defines)
    texts = [text, *(header.encode() for header in generated.values())]
    hashes = [hash_with_includes(each, path.parent, include_dirs) for each in texts]
    key = cache_key(hashes, list(generated), flags, library and library.identity, nvrtc_version())
    recipe = Recipe("NVRTC", path, text, generated, include_dirs, library.folders if library else (), flags)

    def compile_it() -> tuple[bytes | None, str]:
        _require_supported(target)
        return recipe.compile(form)

    return Binary.from_log(key, *cached(key, f".{form.lower()}", compile_it), recipe)


def compile_library(
    source: Path,
    target: Target,
    *,
    defines: Mapping[str, int | str] | None = None,
    include_dirs: Sequence[Path] = (),
    library: HeaderLibrary | None = None,
    options: Sequence[str] = (),
) -> Binary:
    """Compile a `.cu` file to a shared library for ctypes, or find it in the cache.

    It exports only the functions that are marked `__attribute__((visibility("default")))`.
    """
    if not (version := nvcc_version()):
        raise CompileError("nvcc was not found; install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME")
    code = f"-gencode=arch={_virtual(target)},code={_virtual(target) if target.through_ptx else target.arch}"
    common, own = ["-O2", "-std=c++17", code, "-Xptxas=-v"], [*options, *_macro_flags(defines)]
    flags, text = ["--shared", *common, *_SELF_CONTAINED, *own], source.read_bytes()
    content = hash_with_includes(text, source.parent, include_dirs)
    key = cache_key(content, flags, library and library.identity, "nvcc", version, platform.machine())
    recipe = Recipe("nvcc", source, text, {}, include_dirs, library.folders if library else (), common + own)
    compile_it = partial(_run_nvcc, source, flags, (*include_dirs, *recipe.library_dirs), key)
    return Binary.from_log(key, *cached(key, ".so", compile_it), recipe)


def _run_nvcc(source: Path, flags: Sequence[str], folders: Sequence[Path], key: str) -> tuple[bytes | None, str]:
    with scratch_folder(key) as scratch:
        output = scratch / "output"
        done = subprocess.run(
            [_in_toolkit("nvcc") or "nvcc", *flags, *(f"-I{folder}" for folder in folders), "-o", output, source],
            env=os.environ | {"TMPDIR": str(scratch)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        return None if done.returncode else output.read_bytes(), done.stdout.decode(errors="replace")


def _require_supported(target: Target) -> None:
    supported = checked(_nvrtc().nvrtcGetSupportedArchs())
    if target.capability not in supported:
        fix = f"it knows {', '.join(f'sm_{each}' for each in supported)}"
        if 50 <= target.capability < min(supported):
            fix = f"that needs CUDA 12: {install_hint('cu12')}"
        raise CompileError(f"NVRTC {nvrtc_version()} cannot compile for {target.arch}; {fix}")


def _run_nvrtc(
    text: bytes, path: Path, headers: Mapping[str, str], flags: list[str], form: str
) -> tuple[bytes | None, str]:
    nvrtc = _nvrtc()
    if tuple(checked(nvrtc.nvrtcVersion())) >= (12, 9):
        flags = [*flags, "--no-cache"]  # a hit in NVRTC's own cache would leave the register report out
    names, texts = [name.encode() for name in headers], [header.encode() for header in headers.values()]
    program = checked(nvrtc.nvrtcCreateProgram(text, os.fsencode(path), len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [os.fsencode(flag) for flag in flags])
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        return None if int(status) else _fetch(program, form), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, what: str) -> bytes:
    # A bytearray: Python shares one-byte `bytes` objects, and NVRTC would write into the shared one.
    buffer = bytearray(checked(getattr(_nvrtc(), f"nvrtcGet{what}Size")(program)))
    checked(getattr(_nvrtc(), f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        cause = str(error).strip().split("\n")[0][:200]
        raise CompileError(f"NVRTC did not load ({cause}); {install_hint('nvrtc')}") from error
    return nvrtc


@cache
def nvrtc_version() -> str:
    """The version with its patch level, which NVRTC states only at the top of the PTX that it writes."""
    nvrtc = _nvrtc()
    program = checked(nvrtc.nvrtcCreateProgram(b"", b"empty.cu", 0, [], []))
    checked(nvrtc.nvrtcCompileProgram(program, 0, []))
    found = re.search(rb", V([0-9.]+)", _fetch(program, "PTX"))
    nvrtc.nvrtcDestroyProgram(program)
    return found[1].decode() if found else ".".join(map(str, checked(nvrtc.nvrtcVersion())))


@cache
def _toolkit_include_dirs() -> tuple[str, ...]:
    from cuda.pathfinder import find_nvidia_header_directory

    found = (find_nvidia_header_directory(package) for package in ("cudart", "cccl", "nvcc"))
    return tuple(dict.fromkeys(folder for folder in found if folder))


@cache
def nvcc_version() -> str | None:
    """None where there is no nvcc that runs."""
    if not (nvcc := _in_toolkit("nvcc")):
        return None
    try:
        found = re.search(rb", V([0-9.]+)", subprocess.run([nvcc, "--version"], capture_output=True).stdout)
    except OSError:
        return None
    return found[1].decode() if found else None


def _in_toolkit(name: str) -> str | None:
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    candidates = (*(f"{home}/bin/{name}" for home in homes), name, f"/usr/local/cuda/bin/{name}")
    return next(filter(None, map(shutil.which, candidates)), None)


def find_tool(name: str) -> str | None:
    """A program of the CUDA toolkit, which may also have come from pip or conda."""
    from cuda.pathfinder import find_nvidia_binary_utility

    found: str | None = _in_toolkit(name) or find_nvidia_binary_utility(name)
    return found
