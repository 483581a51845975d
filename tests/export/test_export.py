"""The exported C code is compiled, and run against a stand-in for the driver. tests/gpu runs it on a GPU."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from convprof.backends.target import typical_target
from convprof.kernel.catalog import select
from convprof.kernel.loading import load
from convprof.problems.sources import load_problems
from convprof.store.tuning_table import Limits, TuningTable, Winner, save_tuning_table
from tests.faulty.expected import FAULTY
from tests.random_problems import random_problems
from tests.sample_kernels import EXAMPLES

pathfinder = pytest.importorskip("cuda.pathfinder")

BY_POINTERS = Path(__file__).with_name("by_pointers.py")
ONE_THREAD = EXAMPLES / "one_thread_per_output"
LAYER = "n=2 c=16 size=9x7 k=24 filter=3 pad=1"
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wcast-qual", "-Werror")
LANGUAGES = {"C": ("cc", "-std=c99"), "C++": ("c++", "-std=c++11", "-xc++")}
INVALID_VALUE, OUT_OF_MEMORY, NO_BINARY_FOR_GPU, MISALIGNED_ADDRESS = 1, 2, 209, 716


@pytest.fixture
def export(cli):
    def run(*arguments, folder="out"):
        result = cli("export", *arguments, "--device", "cpu", "-o", folder, "--format", "json")
        assert result.exit_code == 0, result.stderr
        return result.rows

    return run


@pytest.fixture
def compile_c(stand_in):
    def run(*arguments, language="C"):
        if not shutil.which(LANGUAGES[language][0]):
            pytest.skip(f"needs a {language} compiler")
        search = ["-isystem", pathfinder.find_nvidia_header_directory("cudart"), "-Iout"]
        driver = ["-xnone", stand_in.root / "loader" / "libcuda.so.1"]
        command = [*LANGUAGES[language], *STRICT, *search, *arguments, *driver, "-o", "built"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return Path("built").absolute()

    return run


@pytest.fixture
def numbers_from(compile_c, stand_in, write):
    """Builds a C++ program that SHOWs values, against the export as C. It gives them for each of some machines."""

    def run(body, *machines):
        head = '#include <stdio.h>\n#include "conv.h"\n#define SHOW(value) printf("%d ", (int)(value))\n'
        main = write("main.cpp", f'{head}extern "C" int stand_in_modules;\nint main() {{{body}}}')
        compile_c("-shared", "-fPIC", "out/conv.c").rename(library := Path("libconv.so").absolute())
        program = compile_c(main, "-xnone", library, language="C++")
        outputs = (subprocess.check_output(program, env=stand_in.environment(**each)) for each in machines or [{}])
        return [[*map(int, output.split())] for output in outputs]

    return run


@pytest.fixture
def table():
    def save(*winners, limits=None):
        save_tuning_table(Path("table.jsonl"), lambda _: TuningTable(limits or Limits(), winners), afresh=True)
        return "table.jsonl"

    return save


def winner(kernel=ONE_THREAD, config=None, device="H100", arch="sm_90a", created="2026-01-01", name="layer", **others):
    (problem,), traits = load_problems([f"{LAYER} name={name}"]), load(select([str(kernel)])[0], "cpu").traits
    fields = {"source_hash": traits.source_hash, "libraries": {}, "time_us": 1.5, "workspace_bytes": 0, "search": ""}
    config = {"block": 64} if config is None else config
    return Winner(problem, device, kernel=traits.name, config=config, created=created, arch=arch, **(fields | others))


@pytest.fixture
def same_launches(export, stand_in):
    """Asserts that they are the same. It gives the kernels, and how many shapes were compared."""

    def run(sources, patterns, arch):
        rows = export(*sources, *(f"--match={each}" for each in patterns), "--arch", arch)
        comparing = f"""
            import os
            os.environ["CONVPROF_CACHE"] = {os.environ["CONVPROF_CACHE"]!r}
            from tests.export.on_stand_in import launches_from_python_and_c
            result = launches_from_python_and_c(({sources}, [], {patterns}), {rows}, "out")
        """
        found = stand_in.evaluate(comparing, capability=arch[3:5])
        assert {name: from_c for name, (_, from_c) in found.items()} == {name: own for name, (own, _) in found.items()}
        assert all(from_c["launch"] for _, from_c in found.values())
        assert any(from_c["prepare"] for _, from_c in found.values())
        return {row["kernel"] for row in rows}, len(found)

    return run


EVERY_KERNEL = ["dense.scale", "many.everything", "stem.everything", "grouped.wgrad", "depthwise.dgrad"]
EVERY_KERNEL += ["causal-1d", "unaligned", "channels-first", "dgrad", "wgrad", "transposed", "volume-3d"]


@pytest.mark.parametrize(
    ("arch", "patterns", "kernels"),
    [
        ("sm_90a", EVERY_KERNEL, {"hopper", "stem", "grouped", "depthwise", "simt"}),
        ("sm_80", ["dense.scale", "wgrad"], {"mma"}),
    ],
)
def test_the_driver_gets_the_same_launches_from_c_as_from_python(same_launches, arch, patterns, kernels):
    assert same_launches(["fused"], patterns, arch)[0] == kernels


def test_dynamic_shapes_and_scalars_give_the_same_launches_too(same_launches):
    problems = [
        f"{LAYER} dynamic=all epilogue.expr=scalar.b*acc+scalar.a",
        f"{LAYER} dynamic=n+size op=wgrad",
        f"{LAYER} dynamic=all transposed=true stride=2 output_pad=1",
        "n=2 c=3 size=20 k=16 filter=3 dynamic=n+size",
        "c=8 groups=depthwise size=[50] filter=4 layout=ncw dynamic=all filter_scale=true",
        "c=8 size=5 k=4 filter=2 dtype=fp64 dynamic=n+size view.y.channels=7 view.y.channel_offset=1 layout=nchw",
    ]
    static = f"{LAYER} epilogue.expr=scalar.b*acc+scalar.a"
    assert same_launches([*problems, static], [], "sm_90a") == (
        {"hopper", "stem", "depthwise", "direct"},
        3 * len(problems) + 1,
    )


def test_a_dynamic_export_takes_its_range_and_refuses_other_shapes(export, numbers_from):
    export(
        f"{LAYER} name=p layout=nchw",
        "--dynamic",
        "N, size",
        "--dynamic=stride",
        "--arch",
        "sm_90a",
        "--config",
        "gather=false",
        "--config",
        "fold=0",
    )
    changes = {
        "n = 1000": 0,
        "size[0] = 1, s.size[1] = 999": 0,
        "stride[1] = 8": 0,
        "stride[1] = 9": INVALID_VALUE,  # beyond TMA
        "n = 0": INVALID_VALUE,
        "n = s.size[0] = s.size[1] = 2147483647": INVALID_VALUE,
        "size[1] = -5": INVALID_VALUE,
        "stride[0] = 0": INVALID_VALUE,
        "c = 32": INVALID_VALUE,
        "filter[0] = 1": INVALID_VALUE,
        "output_pad[0] = 1": INVALID_VALUE,
        "rank = 3": INVALID_VALUE,
    }
    calls = """
        conv_p_kernel* kernel; size_t bytes = 0; conv_tensors t = {}; conv_shape s;
        t.x = 16, t.w = 32, t.y = 48, t.workspace = 256, t.prepared = 512; conv_p_load(&kernel);
    """
    calls += "".join(f"s = conv_p_shape, s.{each}; SHOW(conv_p_launch(0, kernel, &s, &t));" for each in changes)
    calls += "s = conv_p_shape, s.n = 8, s.size[0] = 10; conv_p_workspace_bytes(kernel, &s, &bytes); SHOW(bytes);"
    assert numbers_from(calls) == [[*changes.values(), 8 * 16 * 10 * 7 * 2]]


def test_a_winner_made_dynamic_keeps_its_config_and_is_unchecked(export, table):
    kernel, problem = load(select(["mma"])[0], "cpu"), load_problems([LAYER])[0]
    config = kernel.configs(problem, typical_target("sm_90a"))[2]
    (row,) = export(table(winner("mma", config)), "--dynamic", "n")
    assert (row["kernel"], row["config"], row["checked_on"]) == ("mma", config, None)
    assert "may differ in n." in Path("out/conv.h").read_text()


@pytest.mark.parametrize("language", LANGUAGES)
def test_it_compiles_without_warnings_whatever_the_names(export, write, compile_c, language):
    names = ["a.b", "a-b", "*/ #error\\", "??/", "畳み込み", "x\u202e", "int", "7", "long" * 100, "long" * 101]
    problems = [{"name": name, "c": 8, "k": 8, "size": [4, 4], "filter": 1, "n": n} for n, name in enumerate(names, 1)]
    rows = export(write("odd.yaml", json.dumps({"problems": problems})), "--kernel", BY_POINTERS, "--arch", "sm_80")
    assert len({row["prefix"] for row in rows}) == len(names)
    assert all(path.read_bytes().isascii() for path in Path("out").iterdir())
    assert '// "*/ #error\\\\"' in Path("out/conv.h").read_text()
    export(f"{LAYER} dynamic=n epilogue.expr=scalar.int*acc", "--name", "Second", "--arch", "sm_90a", "--force")
    compile_c("out/conv.c", "out/Second.c", "out/conv_check.c", language=language)


def test_the_manuals_example_works_as_shown(cli, write, compile_c, stand_in):
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    ((command, output),) = re.findall(r"```console\n\$ convprof (.*?)\n(.*?)```", page, re.DOTALL)
    assert cli(*shlex.split(command)).stdout == output
    (code,) = re.findall(r"```cpp\n(.*?)```", page, re.DOTALL)
    main = write("main.cpp", code + "int main() { Body body; return body.start(0, 16, 32) || body.run(0, 48, 64); }")
    program = compile_c("-Inet", main, "net/net.c", language="C++")
    statuses = [subprocess.call(program, env=stand_in.environment(capability=each)) for each in (80, 90, 75)]
    assert statuses == [0, 0, 1]


@pytest.fixture
def self_check(export, compile_c, stand_in):
    def run(sources, patterns=(), spoil=""):
        export(*sources, *(f"--match={each}" for each in patterns), "--kernel", BY_POINTERS, "--arch", "sm_90a")
        library = compile_c("-shared", "-fPIC", "out/conv.c", "out/conv_check.c")
        checking = f"""
            from tests.export.on_stand_in import leaks, run_self_check
            print(run_self_check("{library}", ({sources}, [], {list(patterns)}), "{spoil}"), *leaks())
        """
        *lines, last = stand_in.output(checking).splitlines()
        return [line.partition(": ")[2] for line in lines], last

    return run


def test_the_self_check_passes_right_answers_and_frees_everything(self_check):
    sources = ["fused", "edge", *random_problems(seed=20, count=60)]
    sources += [f"{LAYER} out_dtype=uint8 epilogue.expr=scalar.b*acc+scalar.a*residual+120"]
    assert self_check(sources) == (["ok"] * len(load_problems(sources)), "0 0 0")


@pytest.mark.parametrize("operand", ["a", "b", "bias", "residual", "scales"])
def test_the_self_check_fails_if_any_input_is_misread(self_check, operand):
    (verdict,), status_and_leaks = self_check(["fused"], ["grouped.everything"], operand)
    assert (verdict.split()[0], status_and_leaks) == ("WRONG", "1 0 0")


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_builds_the_self_check_which_fails_if_nothing_is_computed(export, stand_in):
    export(f"{LAYER} name=layer", "--kernel", ONE_THREAD, "--arch", "sm_90a", "--name", "all")
    places = [f"-DCUDA_H_DIR={pathfinder.find_nvidia_header_directory('cudart')}"]
    places += [f"-DCUDA_DRIVER={stand_in.root / 'loader' / 'libcuda.so.1'}"]
    for command in (["-S", "out", "-B", "build", *places], ["--build", "build"]):
        subprocess.run(["cmake", *command], check=True)
    done = subprocess.run("build/all_check", env=stand_in.environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "all_layer: WRONG in 32 of 32 sampled outputs\n")


def test_a_wrong_call_returns_an_error_code(export, numbers_from):
    sliced = f"{LAYER} name=p op=dgrad view.y.channels=25 view.y.channel_offset=1"
    export(sliced, "--arch", "sm_90a", "--kernel", "hopper", "--config", "gather=false")
    calls = """
        conv_p_kernel* kernel; size_t bytes; conv_tensors good = {}, bad; conv_shape other = conv_p_shape;
        good.x = 16, good.w = 32, good.y = 50, good.workspace = 256, good.prepared = 512;
        SHOW(conv_p_load(&kernel));
        SHOW(conv_p_launch(0, kernel, &other, &good));
        other.size[2] = 99; SHOW(conv_p_launch(0, kernel, &other, &good));
        bad = good, bad.x = bad.y = bad.workspace = 0; SHOW(conv_p_prepare(0, kernel, &other, &bad));

        bad = good, bad.x += 8; SHOW(conv_p_launch(0, kernel, &other, &bad));
        bad = good, bad.y = 48; SHOW(conv_p_launch(0, kernel, &other, &bad));
        bad = good, bad.workspace += 16; SHOW(conv_p_launch(0, kernel, &other, &bad));
        bad = good, bad.w += 2; SHOW(conv_p_prepare(0, kernel, &other, &bad));

        bad = good, bad.x = 0; SHOW(conv_p_launch(0, kernel, &other, &bad));
        bad = good, bad.prepared = 0; SHOW(conv_p_prepare(0, kernel, &other, &bad));
        SHOW(conv_p_launch(0, 0, &other, &good)); SHOW(conv_p_launch(0, kernel, 0, &good));
        SHOW(conv_p_launch(0, kernel, &other, 0)); SHOW(conv_p_prepared_bytes(kernel, &other, 0)); SHOW(conv_p_load(0));
        other.pad_after[1] = 0; SHOW(conv_p_launch(0, kernel, &other, &good));
        other = conv_p_shape, other.n = 3; SHOW(conv_p_workspace_bytes(kernel, &other, &bytes));

        SHOW(conv_p_unload(kernel)); SHOW(conv_p_unload(0)); SHOW(stand_in_modules);
    """
    assert numbers_from(calls) == [[0] * 4 + [MISALIGNED_ADDRESS] * 4 + [INVALID_VALUE] * 9 + [0] * 3]


SIZED = """
    from ctypes import c_int, c_uint64, c_void_p
    from convprof.kernel import *
    DEVICE = "cuda"
    def configs(problem, target): return [{{"mark": 0}}, {{"mark": 1}}]
    def build(problem, config, target):
        binary = compile_cuda('extern "C" __global__ void conv(void*) {{}}', target)
        return Built(target, [binary], workspace_bytes=10 * target.capability + config["mark"])
    def bind(built, operands):
        binary, a = built.binaries[0], operands.a.pointer
        launch = launcher(binary, "conv", 1, 1, [c_void_p(a)], built.state.shared_bytes)
        return {}
"""
WHICH_VARIANT = """
    conv_layer_kernel* kernel; size_t bytes = 0;
    SHOW(conv_layer_load(&kernel)); conv_layer_workspace_bytes(kernel, &conv_layer_shape, &bytes);
    SHOW(bytes); SHOW(stand_in_modules);
"""


def test_loading_takes_the_newest_code_that_runs_on_the_gpu(export, write, numbers_from):
    kernel = write("sized.py", SIZED.format("Bound(in_order([launch, launch]))"))
    export(f"{LAYER} name=layer", "--kernel", kernel, *(f"--arch=sm_{each}" for each in ("80", "89", "90", "100a")))
    gpus = [(80, 163), (87, 163), (89, 163), (90, 227), (86, 99), (75, 227), (103, 227), (120, 227)]
    machines = [{"capability": capability, "shared_bytes": kib * 1024} for capability, kib in gpus]
    assert numbers_from(WHICH_VARIANT, *machines, {"most_modules": 1}) == [
        *([0, mark, 2] for mark in (800, 800, 890, 900)),
        *[[NO_BINARY_FOR_GPU, 0, 0]] * 4,
        [OUT_OF_MEMORY, 0, 0],
    ]


def test_each_model_of_gpu_gets_its_own_winner(export, write, table, numbers_from):
    kernel, odd = write("sized.py", SIZED.format("Bound(launch)")), 'H200 "??/\\\n'
    winners = (winner(kernel, {"mark": mark}, device) for mark, device in enumerate(["H100", odd]))
    assert [row["checked_on"] for row in export(table(*winners), "--kernel", kernel)] == ["H100", odd]
    found = numbers_from(WHICH_VARIANT, {"model": "H100"}, {"model": odd}, {"model": "GH200"})
    assert [mark for _, mark, _ in found] == [900, 901, 900]


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_examples_compile(export):
    export(
        EXAMPLES / "cpp" / "layers.yaml", "--functions", EXAMPLES / "functions.py", "--name", "net", "--arch", "sm_75"
    )
    search = ["-isystem", pathfinder.find_nvidia_header_directory("cudart"), "-Iout"]
    command = ["c++", "-std=c++17", "-Wall", "-Wextra", "-fsyntax-only", *search, *EXAMPLES.glob("cpp/*.cpp")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_table_gives_its_newest_winners_and_first_choices_fill_other_architectures(export, table):
    older = winner(config={"block": 256}, created="2025-01-01")
    source = table(winner(), older, winner("numpy", {}, "a CPU", "x86_64"))
    rows = export(source, "--kernel", ONE_THREAD, "--arch", "sm_90", "--arch", "sm_80")
    assert [(row["arch"], row["config"], row["checked_on"]) for row in rows] == [
        ("sm_90a", {"block": 64}, "H100"),
        ("sm_80", {"block": 128}, None),
    ]
    assert '128", UNCHECKED' in Path("out/conv.h").read_text()
    assert [row["arch"] for row in export(source, "--kernel", ONE_THREAD, "--force")] == ["sm_90a"]
    assert "UNCHECKED" not in Path("out/conv.h").read_text()


def test_a_winner_is_built_for_the_sms_of_its_gpu(export, write, table):
    kernel = write("sized.py", SIZED.format("Bound(launch)").replace("10 * target.capability", "target.sm_count"))
    (row,) = export(table(winner(kernel, {"mark": 0}, sm_count=114)), "--kernel", kernel)
    assert row["workspace_bytes"] == 114


def test_tune_records_the_architecture_and_a_table_without_it_needs_arch(cli, export, table):
    assert cli("tune", LAYER, "--device", "cpu", "--kernel", "numpy", "-o", "cpu.jsonl").exit_code == 0
    assert "no winner on a GPU" in cli("export", "cpu.jsonl", "-o", "out").stderr
    arguments = (table(winner(arch=None)), "--kernel", ONE_THREAD)
    assert "does not name the architecture of H100" in cli("export", *arguments, "-o", "out").stderr
    assert [row["config"] for row in export(*arguments, "--arch", "sm_90a")] == [{"block": 64}]


def test_a_kernel_that_depends_on_alignment_asks_for_more(export, write):
    kernel = write("sized.py", SIZED.format('Bound(launcher(binary, "conv", 1 + a % 64, 1, [c_void_p(a)]))'))
    export(LAYER, "--kernel", kernel, "--arch", "sm_80")
    assert Path("out/conv.h").read_text().count("at a multiple of 256 bytes") == 3


def assert_refused(result, message):
    assert (result.exit_code, result.stdout, Path("out").exists()) == (2, "", False)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("bound", "message"),
    [
        ("Bound(lambda stream: launch(stream))", "not made of launcher and in_order"),
        ("Bound(launch, prepare=print)", "not made of launcher and in_order"),
        ("Bound(launch, collect=print)", "not made of launcher and in_order"),
        ('Bound(launcher(binary, "conv", 1, 1, [c_uint64(a)]))', "not passed as a ctypes.c_void_p"),
        ('Bound(launch, launcher(binary, "conv", 1, 1, [c_uint64(a)]))', "not passed as a ctypes.c_void_p"),
        ('Bound(launcher(binary, "conv", 1, 1, [c_void_p(id(binary))]))', "neither an operand nor"),
        ('Bound(launcher(binary, "cnov", 1, 1, [c_void_p(a)]))', "has no function cnov"),
    ],
)
def test_a_launch_that_c_cannot_repeat_is_refused_in_one_line(cli, write, bound, message):
    kernel = write("sized.py", SIZED.format(bound))
    result = cli("export", LAYER, "--kernel", kernel, "--arch", "sm_80", "--device", "cpu", "-o", "out")
    assert_refused(result, message)
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --arch"),
        (["--arch", "hopper"], "expected a name such as sm_80"),
        (["--arch", "sm_80", "--name", "my-conv"], "it starts every C identifier"),
        (["--arch", "sm_80", "--name", "cuda"], "would hide the system's header"),
        (["--arch", "sm_80", "--kernel", "cudnn"], "it is a peer"),
        (["--arch", "sm_80", "--kernel", "peers"], "none of those kernels can be exported"),
        (["--arch", "sm_80", "--kernel", "numpy"], "it runs on the CPU"),
        (["--arch", "sm_80", "--kernel", FAULTY / "right_with_temporaries.py"], "it needs configs, build and bind"),
        (["--arch", "sm_80", "--kernel", "hopper"], "on sm_80\n  hopper: "),
        (["--arch", "sm_80", "--kernel", ONE_THREAD, "--config", "blok=64"], "did you mean block?"),
        (["--arch", "sm_80", "--set", "n=2000000000"], "export's limit is 1 TB"),
        (["--arch", "sm_80", "--set", "statistics=batch"], "with statistics cannot be exported"),
        (["--arch", "sm_80", "--dynamic", "n,sizes"], "--dynamic: got 'sizes'; did you mean size?"),
        (["--arch", "sm_80", "--dynamic", "n", "--kernel", ONE_THREAD], "does not take dynamic"),
        (["--arch", "sm_11", "--kernel", ONE_THREAD], "cannot compile for sm_11"),
    ],
)
def test_bad_options_are_refused(cli, arguments, message):
    assert_refused(cli("export", LAYER, *arguments, "--device", "cpu", "-o", "out"), message)


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({}, [], "is not built in; give its path"),
        ({"kernel": "cudnn"}, [], "tune with --kernel own"),
        ({"source_hash": "0"}, ["--kernel", ONE_THREAD], "has changed since it was checked"),
        ({"config": {"block": 7}}, ["--kernel", ONE_THREAD], "does not offer its config"),
        ({}, ["--set", "n=4"], "do not apply"),
        ({}, ["smoke"], "must be the only SOURCE"),
        ({}, ["--match", "other"], "has no winner to export"),
    ],
)
def test_a_table_that_cannot_be_exported_is_refused(cli, table, fields, arguments, message):
    assert_refused(cli("export", table(winner(**fields)), *arguments, "-o", "out"), message)


def test_existing_files_are_kept_unless_forced(cli, export, write):
    own, arguments = write("out/CMakeLists.txt", "mine"), (LAYER, "--kernel", ONE_THREAD, "--arch", "sm_80")
    refused = cli("export", *arguments, "-o", "out")
    assert (refused.exit_code, "pass --force" in refused.stderr, own.read_text()) == (2, True, "mine")
    assert export(*arguments, "--force", "--config", "block=256")[0]["config"] == {"block": 256}
    first = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    export(*arguments, "--force", "--config", "block=256")
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == first
