import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest

from convprof.backends.target import typical_target
from convprof.kernel import compile_cuda
from convprof.kernel.catalog import built_in_names
from convprof.shipped import KERNELS_DIR
from tests.faulty.expected import FAULTY, PROBLEM
from tests.sample_kernels import EXAMPLES, full_form

SOME_OF_EDGE = [
    "edge",
    "--match",
    "dense.tails*",
    "--match",
    "primes*",
    "--match",
    "fp8*",
    "--match",
    "int8*",
    "--match",
    "stem",
    "--match",
    "multiplier*",
    "--match",
    "fp64",
]
NARROW_GROUPS = "name=primes-grouped c=12 k=24 groups=3 size=9 filter=3 op=all"


def compiled_built_ins():
    for name in built_in_names():
        if any((KERNELS_DIR / name).glob("*.cu")):
            module = import_module(f"kernels.{name}")
            if not getattr(module, "PEER", False):  # a peer's own tests compile a sample
                yield from ((name, arch) for arch in module.ARCHS)


@pytest.mark.parametrize(("kernel", "arch"), list(compiled_built_ins()))
def test_every_built_in_compiles_for_each_architecture_that_it_claims(cli, kernel, arch):
    result = cli(
        "build", NARROW_GROUPS, *SOME_OF_EDGE, "--kernel", kernel, "--arch", arch, "--tune", "off", "--format", "json"
    )
    assert result.exit_code == 0, result.stderr
    assert {row["kernel"] for row in result.rows} == {kernel}


def test_the_cuda_example_compiles_and_its_resources_are_shown(cli):
    arguments = ("build", PROBLEM, "--kernel", EXAMPLES / "one_thread_per_output")
    rows = cli(*arguments, "--format", "json").rows
    assert [row["config"] for row in rows] == [{"block": 128}, {"block": 256}, {"block": 64}]
    assert all(row["registers"] > 0 and row["spill_bytes"] == row["shared_bytes"] == 0 for row in rows)
    assert "block=256" in cli(*arguments).stdout


def test_a_compile_error_is_a_few_lines_and_the_path_of_the_log(cli):
    result = cli("build", PROBLEM, "--kernel", FAULTY / "does_not_compile.py")
    first, *rest = result.stderr.splitlines()
    assert result.exit_code == 1
    assert "build_failed: naive.cu" in first
    assert len(rest) <= 4
    assert "undeclared_bias" in Path(rest[-1].partition("full log: ")[2]).read_text()


@pytest.mark.parametrize(
    ("options", "exit_code", "message"),
    [("--kernel numpy", 3, "nothing was compiled for numpy"), ("--arch hopper", 2, "such as sm_80")],
)
def test_building_nothing_is_not_success(cli, options, exit_code, message):
    result = cli("build", PROBLEM, *options.split())
    assert result.exit_code == exit_code
    assert message in result.stderr


def recompiled(folder):
    """The emitted source, compiled with the emitted arguments and nothing else."""
    compiler, *flags, source = shlex.split((folder / "command.txt").read_text())
    search = [folder / flag[2:] for flag in flags if flag.startswith("-I")]
    options = [flag for flag in flags if not flag.startswith(("-I", "-arch", "--ptxas-options"))]
    assert compiler == "NVRTC"
    return compile_cuda(folder / source, typical_target("sm_90a"), include_dirs=search, options=options)


@pytest.mark.parametrize("kernel", ["direct", EXAMPLES / "one_thread_per_output"])
def test_emit_writes_a_source_that_stands_alone_with_its_ptx_and_sass(cli, kernel):
    result = cli("build", PROBLEM, "--kernel", kernel, "--tune", "off", "--emit", "out", "--format", "json")
    row = result.rows[0]
    folder = Path("out", row["folder"]).absolute()
    (ptx,), (sass,) = folder.glob("*.ptx"), folder.glob("*.sass")
    assert f".entry {row['function']}" in ptx.read_text()
    assert row["function"] in sass.read_text() and "EXIT" in sass.read_text()
    assert (row["function"], row["registers"]) in [
        (each.function, each.registers) for each in recompiled(folder).resources
    ]


def test_a_users_function_compiles_to_the_same_instructions_as_its_built_in_equal(cli):
    problem = "n=8 c=64 size=28 k=64 filter=3 pad=1 epilogue.expr=silu(acc+bias),user.silu(acc+bias)"
    options = ["--functions", EXAMPLES.with_name("benchmarks") / "silu.py", "--kernel", "hopper", "--tune", "off"]
    assert cli("build", problem, *options, "--emit", "out").exit_code == 0
    built_in, users = (re.findall(r"/\*[0-9a-f]{4}\*/.*;", path.read_text()) for path in Path("out").glob("*/*.sass"))
    assert built_in == users != []


def test_emit_keeps_headers_from_elsewhere_and_a_kernels_name_inside_its_folder(cli, write):
    write("far/away/value.cuh", "constexpr int value = SCALE * GENERATED;")
    write("mine/beside.cuh", '#include "made.cuh"\n#include <value.cuh>')
    write("mine/cuda/k.cu", '#include "../beside.cuh"\nextern "C" __global__ void k(int* out) { *out = value; }')
    options = "defines={'SCALE': 6}, headers={'made.cuh': '#define GENERATED 7'}, include_dirs=[Path('far/away')]"
    top = f"""
    from pathlib import Path
    DEVICE = "cuda"
    def build(problem, config, target):
        return Built(None, [compile_cuda(Path(__file__).parent / "cuda/k.cu", target, {options})])
    """
    write("mine/k.py", full_form(top=top))
    assert cli("build", PROBLEM, "--kernel", "../up=mine/k.py", "--emit", "out").exit_code == 0
    (folder,) = Path("out").absolute().iterdir()
    shutil.rmtree("far"), shutil.rmtree("mine")
    assert "42" in (folder / "k.ptx").read_text()
    assert [each.function for each in recompiled(folder).resources] == ["k"]
