import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from convprof.backends.cuda import cache
from convprof.backends.cuda import compilers as compiler
from convprof.backends.target import older_target, typical_target
from convprof.errors import InputError
from convprof.kernel import CompileError, compile_cuda, compile_library, nvcc_version

SM_80 = typical_target("sm_80")


@pytest.fixture
def source(write, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVPROF_CACHE", str(tmp_path / "cache"))
    write("k/outer.cuh", '#include "inner.cuh"')
    write("k/inner.cuh", "constexpr int kValue = 1;")
    return write("k/k.cu", '#include "outer.cuh"\nextern "C" __global__ void fill(int* out) { *out = kValue; }')


def test_a_change_to_a_nested_header_is_compiled(source, write):
    before = compile_cuda(source, SM_80)
    write("k/inner.cuh", "constexpr int kValue = 2;")
    assert compile_cuda(source, SM_80).path.read_bytes() != before.path.read_bytes()


def test_every_input_of_the_compiler_is_in_the_key(source):
    variants = [{}, {"defines": {"A": 1}}, {"defines": {"A": 2}}, {"options": ["-lineinfo"]}]
    variants += [{"headers": {"made.h": text}} for text in ("// one", "// two")]
    keys = {compile_cuda(source, SM_80, **variant).key for variant in variants}
    assert len(keys | {compile_cuda(source, typical_target("sm_90a")).key}) == len(variants) + 1


def test_an_older_architecture_gets_ptx_and_its_own_shared_memory(source):
    card = typical_target("sm_90a")
    older = older_target(card, "sm_75")
    assert (older.sm_count, older.shared_bytes, older_target(card, "sm_90")) == (132, 64 * 1024, card)
    assert b".target sm_75" in compile_cuda(source, older).path.read_bytes()
    with pytest.raises(InputError, match="this GPU is sm_90a"):
        older_target(card, "sm_100")


def test_the_cache_and_the_source_can_both_be_moved(source, tmp_path, monkeypatch):
    before = compile_cuda(source, SM_80)
    monkeypatch.setenv("CONVPROF_CACHE", str(shutil.move(tmp_path / "cache", tmp_path / "moved")))
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *_: pytest.fail("compiled again"))
    after = compile_cuda(source.parent.rename(tmp_path / "elsewhere") / "k.cu", SM_80)
    assert (after.key, after.resources) == (before.key, before.resources)
    assert after.path.is_relative_to(tmp_path / "moved")


def test_an_error_gives_its_first_cause_and_the_log_every_time(source, write):
    write("k/inner.cuh", "constexpr int kValue = first_cause;\nconstexpr int kOther = second_cause;")
    for _ in range(2):
        with pytest.raises(CompileError, match=r"^inner.cuh\(1\).*first_cause") as raised:
            compile_cuda(source, SM_80)
        assert "second_cause" not in raised.value.detail
        assert "second_cause" in Path(raised.value.detail.rpartition("full log: ")[2]).read_text()


def test_a_cache_that_cannot_be_written_names_the_fix(source, monkeypatch):
    monkeypatch.setenv("CONVPROF_CACHE", str(source))
    with pytest.raises(CompileError, match="set CONVPROF_CACHE"):
        compile_cuda(source, SM_80)


DAMAGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("suffix", [".cubin", ".log", ".sha256"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(source, suffix, damage):
    before = compile_cuda(source, SM_80)
    code = before.path.read_bytes()
    DAMAGES[damage](before.path.with_suffix(suffix))
    with pytest.raises(cache.NotCached), cache.without_compiling():
        compile_cuda(source, SM_80)
    assert compile_cuda(source, SM_80) == before
    assert before.path.read_bytes() == code


@pytest.mark.skipif(not nvcc_version(), reason="needs nvcc")
def test_a_truncated_shared_library_is_rebuilt_and_abandoned_builds_are_cleared(source):
    path = compile_library(source, SM_80).path
    size = path.stat().st_size
    DAMAGES["truncated"](path)
    abandoned, in_use = path.with_name("old.building"), path.with_name("new.building")
    abandoned.mkdir()
    in_use.mkdir()
    os.utime(abandoned, (0, 0))
    assert compile_library(source, SM_80).path.stat().st_size == size
    assert list(path.parent.glob("*.building")) == [in_use]


def failing_with(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_several_compile_at_once_on_a_file_system_without_locks(source, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", failing_with(code))
    with ThreadPoolExecutor(4) as pool:
        (binary,) = set(pool.map(lambda _: compile_cuda(source, SM_80), range(4)))
    with cache.without_compiling():
        assert compile_cuda(source, SM_80) == binary


def test_a_full_disk_names_the_cache_and_leaves_nothing_half_written(source, monkeypatch):
    monkeypatch.setattr(Path, "replace", failing_with(errno.ENOSPC))
    with pytest.raises(CompileError, match=r"No space left.*set CONVPROF_CACHE"):
        compile_cuda(source, SM_80)
    assert [path.suffix for path in cache.cache_dir().glob("*/*")] == [".lock"]


@pytest.mark.parametrize(("arch", "fix"), [("sm_70", "'.[cu12]'"), ("sm_999", "it knows")])
def test_an_architecture_that_nvrtc_lacks_is_explained(source, arch, fix):
    if arch == "sm_70" and compiler.nvrtc_version().startswith("12."):
        pytest.skip("CUDA 12 has sm_70")
    with pytest.raises(CompileError, match=f"cannot compile for {arch}") as raised:
        compile_cuda(source, typical_target(arch))
    assert fix in str(raised.value)


@pytest.mark.parametrize(
    ("own", "xdg", "folder"),
    [("", "", "/home/me/.cache/convprof"), ("", "/xdg", "/xdg/convprof"), ("/own", "/xdg", "/own")],
)
def test_the_cache_folder_follows_the_environment(monkeypatch, own, xdg, folder):
    for name, value in {"HOME": "/home/me", "CONVPROF_CACHE": own, "XDG_CACHE_HOME": xdg}.items():
        monkeypatch.setenv(name, value)
    assert cache.cache_dir() == Path(folder)
