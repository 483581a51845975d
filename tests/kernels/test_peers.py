"""What the peers decide without a GPU: cuDNN's settings and forms, and the products that cuBLAS is given."""

from math import prod

import pytest

from convprof.backends.target import typical_target
from convprof.kernel import ROLES, Built
from convprof.problems.sources import load_problems
from kernels.cudnn.graphs import has_precompiled_form
from kernels.cudnn.knobs import MOST_KERNELS, sweep
from kernels.cudnn.padding import Padding, is_worth_padding, padded
from kernels.matmul import finishing
from kernels.matmul.product import as_product

TILE, STAGES, SLICES = 2, 14, 17


def problem_of(text):
    return load_problems([text])[0].lowered()


def test_a_sweep_finds_each_kernel_and_varies_the_counts_of_the_suggested_one():
    kernels = {(3, 1), (17, 6), (20, 2)}

    def takes(knobs):
        return (dict(knobs)[TILE], dict(knobs)[STAGES]) in kernels and dict(knobs)[SLICES] < 10

    ranges = {TILE: range(24), STAGES: range(8), SLICES: range(1, 2049)}
    found = sweep(ranges, [((TILE, 17), (STAGES, 6), (SLICES, 5))], takes)
    values = {tuple(value for _, value in knobs) for knobs in found}
    assert values == {(*kernel, 5) for kernel in kernels} | {(17, 6, slices) for slices in (1, 2, 4, 8)}
    assert len({knobs[:2] for knobs in sweep(ranges, [], takes)}) == len(kernels)


def test_a_sweep_is_limited_and_takes_an_engine_without_knobs():
    tiles = [knobs[0][1] for knobs in sweep({TILE: range(264)}, [], lambda knobs: True)]
    assert len(tiles) <= MOST_KERNELS and max(tiles) > 250
    assert (sweep({}, [], lambda knobs: True), sweep({}, [], lambda knobs: False)) == ([()], [])


@pytest.mark.parametrize(
    ("fields", "channels"),
    [
        ("c=3 k=64", (8, 64)),
        ("c=3 k=5 dtype=tf32", (4, 8)),
        ("c=8 k=24 dtype=int8", (16, 32)),
        ("c=8 k=8 layout=nchw epilogue.activation=silu", (8, 8)),
        ("c=8 k=8 layout=nchw", None),
        ("c=3 k=3 dtype=fp32", None),
        ("c=6 k=6 groups=2", None),
    ],
)
def test_cudnn_pads_channels_where_tensor_cores_need_it(fields, channels):
    problem = problem_of(f"size=8 filter=3 {fields}")
    assert ((padded(problem).c, padded(problem).k) if is_worth_padding(problem) else None) == channels


def test_the_padding_compiles():
    pytest.importorskip("cuda.bindings")

    problem = problem_of("n=2 c=3 size=8 k=5 filter=3 layout=nchw epilogue={bias:true,beta:1}")
    built = Padding(problem, typical_target("sm_90a")).around(Built(workspace_bytes=100))
    # x, y, the residual and the bias each start at a multiple of 256 bytes.
    assert (built.workspace_bytes, built.prepared_bytes) == (2048 + 2 * 1280 + 256 + 100, 8 * 8 * 9 * 2)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("dtype=int8 epilogue.bias=true", True),
        ("epilogue={expr:relu((acc+residual)/64+bias)}", True),
        ("epilogue.alpha=2", True),
        ("epilogue.bias=true", False),  # the literal form is that one already
        ("epilogue={expr:(acc+bias)*2}", False),
        ("epilogue={expr:2/acc}", False),
        ("epilogue={expr:acc/0}", False),
        ("epilogue={alpha:2,bias:true,activation:gelu}", False),
    ],
)
def test_only_linear_epilogues_have_a_precompiled_form(fields, expected):
    assert has_precompiled_form(problem_of(f"c=16 k=16 size=8 filter=3 {fields}")) == expected


@pytest.mark.parametrize("op", ROLES)
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("window", ["size=4x2 filter=1", "size=1x1 filter=1", "size=4x2 filter=4x2 stride=3"])
def test_the_product_is_the_convolution(op, layout, window):
    torch = pytest.importorskip("torch")
    problem = problem_of(f"n=3 c=5 k=7 {window} op={op} layout={layout} dtype=fp64")
    product, (a, b, out) = as_product(problem), ROLES[op]
    memory = {role: torch.randint(-9, 9, [prod(problem.shape(role))]).double() for role in "xwy"}
    x, w, y = (memory[role].as_strided(problem.shape(role), problem.strides(role)) for role in "xwy")
    if op == "fprop":
        expected = torch.conv2d(x, w, stride=problem.stride)
    elif op == "dgrad":
        expected = torch.nn.grad.conv2d_input(x.shape, w, y, problem.stride)
    else:
        expected = torch.nn.grad.conv2d_weight(x, w.shape, y, problem.stride)

    def read(matrix):
        stored = memory[{"a": a, "b": b}[matrix.operand]].view(-1, matrix.columns, matrix.rows).mT
        assert len(stored) == (product.batch if matrix.is_batched else 1)
        return stored.mT if matrix.is_transposed else stored

    products = read(product.left) @ read(product.right)
    assert products.shape == (product.batch, product.out.rows, product.out.columns)
    found = products.mT.reshape(product.parts, -1).sum(0)
    assert torch.equal(found.as_strided(problem.shape(out), problem.strides(out)), expected)


@pytest.mark.parametrize(
    "fields", ["filter=3", "filter=1 stride=2", "filter=1 pad=1", "filter=1 groups=2", "filter=4 pad=1"]
)
def test_other_convolutions_are_no_product(fields):
    assert as_product(problem_of(f"c=4 k=4 size=4 {fields}")) is None


@pytest.mark.parametrize(
    ("fields", "parts", "blocks"),
    [("op=wgrad dtype=fp64", 20, 8), ("dtype=int8 out_dtype=int8 epilogue={bias:true,beta:1,activation:silu}", 1, 20)],
)
def test_the_launch_that_finishes_a_product_compiles(fields, parts, blocks):
    pytest.importorskip("cuda.bindings")
    problem = problem_of(f"n=20 c=16 k=16 size=4 filter=1 layout=nchw {fields}")
    assert finishing(problem, parts, typical_target("sm_80"))[1] == blocks
