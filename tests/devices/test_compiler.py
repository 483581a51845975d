import shutil
from pathlib import Path

import pytest

from convprof.devices import compiler
from convprof.devices.target import typical_target
from convprof.kernel import CompileError, compile_cuda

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
