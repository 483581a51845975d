"""conv, conv_transpose and ConvPlan."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convprof
from convprof import ConvPlan, MismatchError
from convprof.check.reference import Reference, shape_5d
from convprof.kernel import numpy_dtype
from convprof.problems.sources import load_problems
from tests.random_problems import random_problems
from tests.sample_kernels import full_form, short_form

RNG = np.random.default_rng(0)


def tensor(*shape, last=False, dtype="float32"):
    """Small whole numbers, so that every sum is exact."""
    values = RNG.integers(-1, 2, shape).astype(dtype)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(values, 1, -1)), -1, 1) if last else values


def pointwise(x, w):
    return np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0])


def as_5d(array):
    return np.moveaxis(array.astype("float64"), 1, -1).reshape(shape_5d(array.shape))


class OnlyDLPack:
    def __init__(self, array, device=(1, 0)):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: device


@pytest.mark.parametrize("source", random_problems(7, 40), ids=lambda source: source.split()[0][5:])
def test_seeded_problems_agree_with_the_reference(source):
    (p,) = load_problems([source], ["op=fprop"])
    plain, dtype = p.lowered(), numpy_dtype(p.dtype)
    x, w = (tensor(*shape, last=p.channels_last, dtype=dtype) for shape in ((p.n, p.c, *p.size), plain.shape("w")))
    reference = Reference(np, plain, 1 << 24)
    (whole,) = reference.blocks()
    expected = reference.compute(*(as_5d(each).__getitem__ for each in (x, w)), whole)
    steps = {"stride": p.stride, "padding": p.pad, "dilation": p.dilation, "groups": p.groups}
    plan = ConvPlan(x, w, **steps, transposed=p.transposed, output_padding=p.output_pad)
    if p.transposed:
        once = convprof.conv_transpose(x, w, **steps, output_padding=p.output_pad)
    else:
        once = convprof.conv(x, w, **steps)
    for y in (once, plan(x)):
        assert y.dtype == numpy_dtype(plan.problem.out_dtype)
        np.testing.assert_array_equal(as_5d(y), expected)


@pytest.mark.parametrize("last", [False, True])
def test_a_kernel_gets_the_callers_memory_with_the_profilers_strides(write, last):
    seen = "open(__file__ + '.seen', 'w').write(repr([x.ctypes.data, w.ctypes.data, y.ctypes.data, w.strides]))"
    kernel = write("mine.py", short_form(seen))
    x, w, out = tensor(2, 4, 3, 5, last=last), tensor(6, 4, 1, 1), tensor(2, 6, 3, 5, last=last)
    strides = (16, 4, 16, 16) if last else (16, 4, 4, 4)
    for wrap in (np.asarray, OnlyDLPack):
        out[...] = 7
        given = wrap(out)
        assert convprof.conv(wrap(x), wrap(w), out=given, kernels=kernel) is given
        np.testing.assert_array_equal(out, pointwise(x, w))
        assert kernel.with_suffix(".py.seen").read_text() == repr([*(a.ctypes.data for a in (x, w, out)), strides])


def test_the_result_has_the_layout_of_the_input():
    for last in (False, True):
        y = convprof.conv(tensor(2, 4, 6, 5, last=last), tensor(3, 4, 3, 3, last=not last))
        assert (np.moveaxis(y, 1, -1) if last else y).flags.c_contiguous


def test_one_call_takes_any_strides_and_no_batch():
    x, w, bias = tensor(2, 8, 6, 5), tensor(3, 4, 1, 1), tensor(6)[::2]
    unaligned = np.ndarray((2, 4, 6, 5), "float32", np.zeros(961, "uint8")[1:])
    unaligned[...] = x[:, :4]
    for view in (x[:, ::2], x[::-1, :4, ::-1], np.broadcast_to(x[:1, :4], (3, 4, 6, 5)), unaligned):
        np.testing.assert_array_equal(convprof.conv(view, w, bias), pointwise(view, w) + bias[:, None, None])
    single = x[0, :4]
    for y in (convprof.conv(single, w), ConvPlan(single, w)(single)):
        np.testing.assert_array_equal(y, pointwise(x[:1, :4], w)[0])


def test_same_padding_puts_the_odd_unit_after():
    plan = ConvPlan(tensor(1, 2, 9, 9), tensor(2, 2, 4, 3), padding="same", dilation=(1, 2))
    assert (plan.problem.pad, plan.problem.out_size) == (((1, 2), (2, 2)), (9, 9))


def test_a_plan_keeps_its_filters_until_it_is_given_others():
    x, w, bias = tensor(2, 4, 3, 3), np.ones((5, 4, 1, 1), "float32"), np.ones(5, "float32")
    plan, before = ConvPlan(x, w, bias), pointwise(x, w) + 1
    w *= 2
    bias *= 3
    np.testing.assert_array_equal(plan(x), before)
    plan.prepare(w)
    np.testing.assert_array_equal(plan(x), pointwise(x, w) + 1)
    with pytest.raises(MismatchError, match="bias is"):
        plan.prepare(w * 5, bias[1:])
    np.testing.assert_array_equal(plan(x), pointwise(x, w) + 1)
    plan.prepare(w, bias)
    np.testing.assert_array_equal(plan(x), pointwise(x, w) + 3)


PREPARING = """
from dataclasses import replace

def note(step):
    open(__file__ + ".steps", "a").write(step + " ")

def build(problem, config, target):
    note("build")
    return Built(prepared_bytes=problem.k * problem.c * 4, workspace_bytes=problem.n * problem.k * 36)

def bind(built, operands):
    x, w, y = map(as_array, (operands.a, operands.b, operands.out))
    doubled = as_array(replace(operands.b, pointer=operands.prepared))
    sums = as_array(replace(operands.out, pointer=operands.workspace))
    def prepare(stream):
        note("prepare")
        doubled[...] = 2 * w
    def launch(stream):
        sums[...] = pointwise(x, doubled)
        time.sleep(0.001)
        y[...] = sums / 2
    return Bound(launch, prepare)
"""


def test_a_plan_builds_and_prepares_once_and_serves_any_addresses_and_threads(write):
    kernel, w = write("mine.py", full_form(top=PREPARING)), tensor(5, 4, 1, 1)
    inputs = [tensor(2, 4, 3, 3) for _ in range(16)]
    plan = ConvPlan(inputs[0], w, kernels=[kernel])
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(plan, inputs), strict=True):
            np.testing.assert_array_equal(y, pointwise(x, w))
    assert (plan.kernel, kernel.with_suffix(".py.steps").read_text()) == ("mine", "build prepare ")


X, W = tensor(2, 4, 6, 6), tensor(4, 4, 1, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": tensor(2, 6, 6, 4)}, r"input needs 4 channels. Tensors are indexed \[n, c"),
        ({"input": tensor(4, 6)}, "as many axes"),
        ({"input": X[:0]}, "empty"),
        ({"input": X.astype("float64")}, "input is float64 and weight is float32"),
        ({"input": X.astype(">f4")}, "input has the type >f4"),
        ({"input": X.astype("int32"), "weight": W.astype("int32")}, "int32"),
        ({"input": X.tolist()}, "input is a list"),
        ({"input": OnlyDLPack(X, device=(8, 0))}, "only tensors on the CPU or a CUDA GPU"),
        ({"input": OnlyDLPack(X, device=(2, 99))}, "on cuda:99, and there is no such GPU"),
        ({"stream": 0}, "the tensors are on the CPU"),
        ({"weight": None}, "weight is a NoneType"),
        ({"weight": tensor(4, 4)}, "two channel axes"),
        ({"weight": tensor(4, 4, 7, 7)}, "no output"),
        ({"weight": tensor(3, 2, 1, 1), "groups": 2}, "does not divide k=3"),
        ({"bias": tensor(3)}, r"bias is float32 \[3\], and must be float32 \[4\]"),
        ({"stride": 0}, "stride takes whole numbers from 1"),
        ({"stride": 1.5}, "stride takes whole numbers"),
        ({"dilation": (1, 1, 1)}, "3 values"),
        ({"padding": -1}, "padding takes whole numbers from 0"),
        ({"padding": "full"}, '"same", "valid"'),
        ({"padding": "same", "stride": 2}, "stride 1"),
        ({"out": tensor(2, 4, 5, 6)}, r"out is float32 \[2, 4, 5, 6\]"),
        ({"out": tensor(2, 4, 6, 6, last=True)}, "channels first"),
        ({"out": np.frombuffer(X.tobytes(), "float32").reshape(X.shape)}, "read-only"),
        ({"out": X}, "in place"),
    ],
)
def test_a_mismatch_is_named(changes, message):
    with pytest.raises(MismatchError, match=message):
        convprof.conv(**{"input": X, "weight": W} | changes)


def test_a_plan_refuses_another_shape_type_or_layout():
    plan = ConvPlan(X, W)
    for x, message in [(X[:1], r"must be float32 \[2, 4"), (X.astype("float16"), "float16"), (X[..., ::-1], "dense")]:
        with pytest.raises(MismatchError, match=message):
            plan(x)
    with pytest.raises(MismatchError, match="without a bias"):
        plan.prepare(W, tensor(4))


def test_numpy_calls_and_a_star_import_need_no_pytorch():
    script = """
import sys; sys.modules["torch"] = None
import numpy as np
from convprof import *
print(conv(np.ones((1, 2, 3)), np.ones((1, 2, 3))))
try: swap(None, "table.jsonl")
except InputError as error: print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.startswith("[[[6.]]]\nconvprof.swap needs PyTorch"), result.stderr
