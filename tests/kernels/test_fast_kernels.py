"""What can be known of the fast CUDA kernels without a GPU. tests/gpu checks their answers."""

import random
import shutil
import struct
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod

import numpy as np
import pytest

from convprof.backends.target import typical_target
from convprof.kernel import CompileError, DynamicBuild, Target, compile_cuda
from convprof.kernel.catalog import select
from convprof.kernel.loading import load
from convprof.problems.sources import load_problems
from kernels import mma, simt
from kernels.shared.gemm import Gemm
from kernels.shared.patches import with_patches_as_channels
from kernels.shared.structs import Divisor, Strides, structs_header
from tests.kernels.pins import H100, recording
from tests.random_problems import depthwise_problems, grouped_problems, random_problems, wide_problems
from tests.sample_kernels import ROOT


def build(cli, *arguments, arch="sm_90a"):
    return cli("build", *arguments, "--arch", arch, "--tune", "off", "--format", "json")


@pytest.mark.parametrize(
    ("kernel", "problems"),
    [
        ("hopper", wide_problems),
        ("hopper", partial(wide_problems, layout="channels_first", dtype=["tf32", "bf16"], images=(40,))),
        ("mma", wide_problems),
        ("depthwise", depthwise_problems),
        ("grouped", grouped_problems),
        ("grouped", partial(grouped_problems, dtype=["tf32", "fp32"])),
        ("simt", partial(wide_problems, dtype=["fp32", "fp64"])),
    ],
)
def test_problems_of_every_kind_compile_within_shared_memory(cli, kernel, problems):
    result = build(cli, *problems(9, 8), "--kernel", kernel)
    assert result.exit_code == 0, result.stderr
    assert max(row["shared_bytes"] for row in result.rows) <= 227 * 1024


def test_a_tiling_that_ranks_low_can_be_pinned(cli):
    pins = [f"--config={pin}" for pin in ("tile_m=128", "tile_n=64", "pingpong=false", "reuse=false")]
    result = build(cli, "n=128 c=64 size=56 k=40 filter=3 pad=1", "--kernel", "hopper", *pins)
    assert [(row["config"]["tile_m"], row["config"]["tile_n"]) for row in result.rows] == [(128, 64)]


@pytest.mark.parametrize(("kernel", "c"), [("hopper", 64), ("stem", 3)])
def test_a_search_has_configs_that_claim_tiles_and_one_that_needs_no_workspace(cli, kernel, c):
    result = cli("build", f"n=128 c={c} size=112 k=64 filter=1", "--kernel", kernel, "--arch=sm_90a", "--format=json")
    assert result.exit_code == 0, result.stderr
    assert result.rows[0]["config"]["dynamic"]
    assert not all(row["config"]["dynamic"] for row in result.rows)


@pytest.mark.parametrize(
    ("fields", "arch", "uses_wgmma"),
    [("", "sm_90a", True), ("", "sm_80", False)]
    + [(each, "sm_90a", False) for each in ("layout=nchw", "dtype=tf32", "dilation=2", "epilogue.beta=1")],
)
def test_stem_starts_with_wgmma_where_it_can(cli, fields, arch, uses_wgmma):
    result = build(cli, f"n=8 c=3 size=64 k=64 filter=7 stride=2 {fields}", "--kernel", "stem", arch=arch)
    assert {row["config"]["wgmma"] for row in result.rows} == {uses_wgmma}


def test_run_time_shapes_need_one_binary(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVPROF_CACHE", str(tmp_path / "cache"))
    problems = ["n=2 c=64 size=9x7 k=72 filter=3 pad=1", "n=5 c=16 size=[900] k=200 filter=5 stride=3 dilation=2"]
    pins = [f"--config={pin}" for pin in ("shapes=runtime", "tile_m=64", "tile_n=64")]
    result = build(cli, *problems, "--kernel", "mma", *pins, arch="sm_80")
    assert (len(result.rows), len(list(tmp_path.rglob("*.cubin")))) == (2, 1)


@pytest.mark.parametrize(
    ("kernel", "problem", "arch", "reason"),
    [
        ("hopper", "dtype=fp64", "sm_90a", "simt takes this problem"),
        ("hopper", "dtype=int8 op=wgrad", "sm_90a", "mma takes this problem"),
        ("mma", "dtype=bf16", "sm_75", "sm_80 or later for bf16"),
        ("mma", "groups=16 n=1000000", "sm_80", "too large a copy"),
        ("mma", "dtype=fp32", "sm_80", "simt takes this problem"),
        ("grouped", "groups=4 dtype=int8", "sm_80", "mma takes this problem"),
        ("grouped", "groups=4 dtype=fp64", "sm_80", "simt takes this problem"),
        ("simt", "dtype=fp16", "sm_80", "mma takes this problem"),
        ("simt", "dtype=fp32 n=100000000", "sm_80", "direct takes this problem"),
        ("stem", "dtype=fp16", "sm_80", "up to 8 input channels"),
    ],
)
def test_a_declined_problem_gets_its_reason(cli, kernel, problem, arch, reason):
    assert reason in build(cli, f"c=16 size=8 k=16 filter=3 {problem}", "--kernel", kernel, arch=arch).stderr


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_no_ordinary_problem_is_left_to_direct(arch):
    target = typical_target(arch)
    sources = ["edge", *random_problems(seed=12, count=40), "c=16 size=8 k=16 filter=3 groups=16 n=1000000"]
    for problem in load_problems(sources):
        declined = [isinstance(kernel.configs(problem.lowered(), target), str) for kernel in (mma, simt)]
        assert sorted(declined) == [False, True], problem.name


@pytest.mark.parametrize(
    "problem", load_problems(random_problems(seed=11, count=30), ["op=dgrad"]), ids=lambda p: p.name
)
def test_the_phases_of_a_dgrad_hold_each_product_once(problem):
    plain = problem.lowered()
    window = Gemm(plain, plain.dtype).window[-plain.rank :]
    for index, axis in enumerate(window):
        wanted = np.zeros((plain.size[index], plain.out_size[index], plain.filter[index]), int)
        for y, tap in product(range(plain.out_size[index]), range(plain.filter[index])):
            if 0 <= (x := y * plain.stride[index] + tap * plain.dilation[index] - plain.pad[index][0]) < len(wanted):
                wanted[x, y, tap] = 1
        if plain.op == "fprop":
            wanted = wanted.transpose(1, 0, 2)
        found = np.zeros_like(wanted)
        for row, phase, u in product(range(axis.rows), range(axis.phases), range(axis.taps)):
            tap, rest = divmod(phase + axis.lead + u * axis.slope, axis.dilation)
            place = (row * axis.phases + phase, row * axis.stride + axis.origin + u * axis.step, tap)
            if not rest and all(0 <= at < extent for at, extent in zip(place, found.shape, strict=True)):
                found[place] += 1
        assert (found == wanted).all()
    assert prod(axis.phases for axis in window) == (prod(plain.stride) if plain.op == "dgrad" else 1)


def products_of(problem):
    """The places in x, w and y of each product."""
    per_group, filters = problem.c // problem.groups, problem.k // problem.groups
    found = set()
    for n, k, c, pixel, tap in product(
        *map(range, (problem.n, problem.k, per_group)), np.ndindex(problem.out_size), np.ndindex(problem.filter)
    ):
        at = np.multiply(pixel, problem.stride) + np.multiply(tap, problem.dilation) - np.array(problem.pad)[:, 0]
        if ((at >= 0) & (at < problem.size)).all():
            indices = {"x": (n, k // filters * per_group + c, *at), "w": (k, c, *tap), "y": (n, k, *pixel)}
            found.add(tuple(np.dot(index, problem.strides(name)) for name, index in indices.items()))
    return found


def test_a_restated_patch_embedding_has_the_same_products():
    rng, restated = random.Random(0), 0
    for _ in range(150):
        taps = [rng.randint(1, 3), rng.randint(1, 3)]
        size = [each * rng.choice([1, 1, 2]) + rng.choice([0] * 5 + [2]) for each in taps]
        stride = [rng.choice([each, each, 1]) for each in taps]
        fields = f"size={size[0]}x{size[1]} filter={taps[0]}x{taps[1]} stride={stride[0]}x{stride[1]}"
        fields += f" groups={rng.choice([1, 1, 2])} layout={rng.choice(['nhwc', 'nchw'])} pad={rng.choice('00001')}x0"
        (problem,) = load_problems([f"n=2 c=2 k=2 {fields}"])
        easier = with_patches_as_channels(problem)
        restated += easier.taps < problem.taps
        assert products_of(easier) == products_of(problem), fields
    assert restated > 30


@pytest.mark.parametrize("fields", ["dtype=fp32", "dtype=fp32 layout=nchw", "dtype=tf32 layout=nchw"])
def test_hopper_can_read_wide_types_with_no_copy(cli, fields):
    result = build(cli, f"n=64 c=256 size=28 k=64 filter=1 op=all {fields}", "--kernel=hopper", "--config=gather=true")
    assert {row["function"] for row in result.rows} >= {"hopper_fprop", "hopper_dgrad", "hopper_wgrad"}
    assert "pack_rows" not in {row["function"] for row in result.rows}


@pytest.mark.parametrize(
    "problem",
    [
        "n=64 c=256 size=56 k=64 filter=1 op=all dtype=tf32 layout=nchw",
        "n=64 c=128 size=56 k=128 filter=3 stride=2 pad=1 op=all dtype=tf32 layout=nchw",
        "n=32 c=3 size=224 k=64 filter=7 stride=2 pad=3 op=wgrad",
    ],
)
def test_the_first_choice_for_a_large_channels_first_layer_or_a_stems_gradient_copies_nothing(cli, problem):
    rows = build(cli, problem, "--kernel", "hopper").rows
    assert all(row["config"]["planes"] and row["function"] not in ("pack_rows", "pack_planes") for row in rows)


@pytest.mark.parametrize("problem", ["c=128 size=512 k=3 filter=3 pad=1", "c=1 size=1024 k=1 filter=31 dtype=tf32"])
def test_the_first_choice_for_few_output_channels_blocks_them(cli, problem):
    assert build(cli, problem, "--kernel", "hopper").rows[0]["config"]["block"] > 1


@pytest.mark.parametrize(("extra", "compiles"), [("", True), ("int stray;", False)])
def test_a_struct_that_differs_from_its_python_definition_does_not_compile(extra, compiles):
    source = f'#include "structs.cuh"\nusing i64 = long long;\nstruct Strides {{ {extra} FIELDS(Strides) }};'
    with nullcontext() if compiles else pytest.raises(CompileError, match="static assertion failed"):
        compile_cuda(source, Target("cuda", "sm_80"), headers={"structs.cuh": structs_header([Strides])})


def test_a_value_too_large_for_its_field_is_refused():
    assert bytes(Divisor.of(7).packed()) == struct.pack("iIi", 7, 613566757, 3)
    with pytest.raises(OverflowError, match="does not fit a field of type int"):
        Divisor(2**31, 1, 1).packed()


def test_the_source_hash_covers_the_shared_folder(tmp_path):
    kernels = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")

    def source_hash():
        return load(select([str(kernels / "mma")])[0], "cpu").traits.source_hash

    hashes = [source_hash()]
    for name in ("shared/hardware.py", "shared/pack_rows.cu", "shared/split_k.cuh", "include/epilogue.cuh"):
        (kernels / name).write_text((kernels / name).read_text() + "\n")
        hashes.append(source_hash())
    assert len(set(hashes)) == 5


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("mma", "c=16 k=16 filter=1 dynamic=n+size+channels"),
        ("mma", "c=3 k=16 filter=1 dynamic=n+size+channels view.x.channels=5"),
        ("hopper", "c=32 k=16 filter=3 op=dgrad dynamic=all"),
        ("depthwise", "c=8 groups=depthwise filter=3 pad=1 dynamic=all"),
    ],
)
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_another_batch_or_size_needs_no_other_preparation(name, layer, layout):
    def preparation(problem):
        built = DynamicBuild.built(programs, problem)
        return built.prepared_bytes, [step.function for step in built.state.chosen.prepare]

    (stated,) = load_problems([f"{layer} n=2 size=16 layout={layout}"])
    with recording():
        kernel = load(select([name])[0], "cpu")
        programs = kernel.build(stated, kernel.configs(stated, H100)[0], H100).state.programs
    wider = [replace(stated, filter=(taps, taps), pad=((taps // 2,) * 2,) * 2) for taps in (4, 5)]
    for problem in [stated, *wider * ("filter" in stated.dynamic)]:
        others = [replace(problem, n=n, size=size) for n, size in ((1, (7, 7)), (50, (6, 12)), (3, (9, 64)))]
        assert [*map(preparation, others)] == [preparation(problem)] * 3
