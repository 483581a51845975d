"""Epilogues, output types, filter scales, views, offsets and pinned configs in Python calls, with each library."""

import logging
import tracemalloc
from functools import partial

import numpy as np
import pytest

import convprof
from convprof import ConvPlan, MismatchError
from convprof.api import arrays, devices
from convprof.api.views import view_around
from convprof.problems.problem import View
from tests.api.test_conv import PREPARING, pointwise, tensor
from tests.sample_kernels import full_form, short_form

ON_GPU = pytest.mark.gpu
equal = np.testing.assert_array_equal


def by_channel(vector):
    return vector[:, None, None]


half = partial(tensor, dtype="float16")
EPILOGUES = {
    "none": (None, lambda acc, bias, residual: acc + bias + residual),
    "name": (" ReLU", lambda acc, bias, residual: np.maximum(acc + bias + residual, 0)),
    "keys": (
        {"alpha": 0.5, "beta": -2, "activation": "relu6"},
        lambda acc, bias, residual: np.clip(acc / 2 + bias - 2 * residual, 0, 6),
    ),
    "expression": (
        "(acc > 0) * residual +\n where(bias == 0, acc, min(acc, 1))",
        lambda acc, bias, residual: (acc > 0) * residual + np.where(bias == 0, acc, np.minimum(acc, 1)),
    ),
}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("kind", EPILOGUES)
def test_an_epilogue_follows_scaled_filters(library, kind, last):
    epilogue, expected = EPILOGUES[kind]
    x, w, bias, scale = half(2, 16, 5, 6, last=last), half(8, 16, 1, 1), half(8), tensor(8) * 2 + 4
    first, second = half(2, 8, 5, 6, last=not last), half(2, 8, 5, 6, last=last)
    acc, put = pointwise(x, w) * by_channel(scale), library.put
    fused = {"epilogue": epilogue, "residual": put(first), "filter_scale": put(scale)}
    equal(library.get(convprof.conv(put(x), put(w), put(bias), **fused)), expected(acc, by_channel(bias), first))
    plan = ConvPlan(put(x), put(w), put(bias), **fused)
    for _ in range(2):
        equal(library.get(plan(put(x), residual=put(second))), expected(acc, by_channel(bias), second))
    with pytest.raises(MismatchError, match="made with a residual"):
        plan(put(x))


def test_a_transposed_convolution_with_no_batch_takes_them_too(library):
    x, w, residual, put = half(16, 3, 4), half(16, 8, 2, 2), tensor(8, 6, 8), library.put
    exact = np.einsum("chw,ckrs->khrws", x, w).reshape(8, 6, 8)
    fused = {"stride": 2, "epilogue": "relu", "residual": put(residual), "out_dtype": "fp32"}
    plan = ConvPlan(put(x), put(w), transposed=True, **fused)
    for call in (
        partial(convprof.conv_transpose, put(x), put(w), **fused),
        partial(plan, put(x), residual=put(residual)),
    ):
        wide = put(np.zeros((8, 6, 12), "float32"))
        call(out=wide[..., :8])
        equal(library.get(wide), np.pad(np.maximum(exact + residual, 0), [(0, 0), (0, 0), (0, 4)]))


def test_an_integer_output_rounds_and_saturates(library):
    x, w, bias = tensor(2, 32, 4, 4, dtype="int8") * 100, tensor(16, 32, 1, 1, dtype="int8") * 3, tensor(16)
    expected = np.rint(pointwise(x.astype(int), w.astype(int)) / 8 + by_channel(bias)).clip(-128, 127)
    assert {-128, 127} < set(expected.flat)
    x, w, bias = map(library.put, (x, w, bias))
    for out_dtype in ("int8", "i8", "S8", np.int8, x.dtype):
        y = convprof.conv(x, w, bias, epilogue="acc / 8 + bias", out_dtype=out_dtype)
        assert y.dtype == x.dtype
        equal(library.get(y), expected)


def test_a_plan_keeps_its_scales_until_it_is_given_others(library):
    x, w, put = half(2, 16, 3, 4), half(8, 16, 1, 1), library.put
    scale, wide = put(np.full(8, 2, "float32")), put(half(2, 16, 3, 4))
    plan = ConvPlan(put(x), put(w), filter_scale=scale)

    def assert_gives(factor):
        for out in (None, None, wide[:, 8:]):
            equal(library.get(plan(put(x), out)), factor * pointwise(x, w))

    scale *= 2
    assert_gives(2)
    plan.prepare(put(-w))
    assert_gives(-2)
    plan.prepare(put(w), filter_scale=scale)
    assert_gives(4)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("start", [0, 3, 16])
def test_one_slice_of_a_tensor_is_convolved_into_another(library, last, start):
    whole, w = half(2, 48, 5, 8, last=last), half(8, 16, 1, 1)
    source, target = np.s_[:, start : start + 16, :, :7], np.s_[:, 40:, :, :7]
    expected = whole.copy()
    expected[target] = pointwise(whole[source], w)
    for call in (partial(convprof.conv, weight=library.put(w)), ConvPlan(library.put(whole)[source], library.put(w))):
        array = library.put(whole)
        call(array[source], out=array[target])
        equal(library.get(array), expected)
        with pytest.raises(MismatchError, match="out shares memory with input"):
            call(array[source], out=array[:, start + 15 : start + 23, :, :7])


@pytest.mark.parametrize("last", [False, True])
def test_offsets_are_read_at_each_call(library, last):
    frames, w, put = half(6, 16, 4, 4, last=last), half(16, 16, 1, 1), library.put
    for call in (partial(convprof.conv, weight=put(w)), ConvPlan(put(frames)[:2], put(w))):
        ring, expected, offsets = put(frames), frames.copy(), put(np.zeros(2, "int64"))
        for read, written in ((0, 4), (2, 0)):
            offsets[0], offsets[1] = read * frames[0].nbytes, written * frames[0].nbytes
            call(ring[:2], out=ring[:2], input_offset=offsets[:1], out_offset=offsets[1:])
            expected[written : written + 2] = pointwise(expected[read : read + 2], w)
            equal(library.get(ring), expected)


@pytest.mark.gpu
def test_a_graph_writes_where_the_offset_says_at_each_replay():
    torch = pytest.importorskip("torch")
    x, w = half(1, 32, 8, 8, last=True), half(32, 32, 1, 1)
    on_gpu, frames = torch.from_numpy(x).cuda(), torch.from_numpy(0 * half(3, 32, 8, 8, last=True)).cuda()
    plan, offset = ConvPlan(on_gpu, torch.from_numpy(w).cuda()), torch.zeros(1, dtype=torch.int64, device="cuda")
    plan(on_gpu, frames[:1], out_offset=offset)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        offset += x.nbytes
        plan(on_gpu, frames[:1], out_offset=offset)
    graph.replay(), graph.replay()
    equal(frames.cpu().numpy(), pointwise(x, w).repeat(3, 0))


def test_out_decides_the_layout_when_the_input_has_one_channel():
    rgb, w, out = tensor(2, 3, 4, 5, last=True), tensor(4, 1, 1, 1), tensor(2, 8, 4, 5, last=True)[:, :4]
    equal(convprof.conv(rgb[:, 1:2], w, out=out), pointwise(rgb[:, 1:2], w))


def test_a_thin_slice_needs_no_memory_for_its_gaps():
    whole, w = np.zeros((2, 4096, 32, 32), "float32"), tensor(2, 2, 1, 1)
    convprof.conv(whole[:, :2].copy(), w)
    tracemalloc.start()
    try:
        convprof.conv(whole[:, :2], w)
        assert tracemalloc.get_traced_memory()[1] < whole.nbytes / 8
    finally:
        tracemalloc.stop()


def random_slice(rng, whole):
    cuts = [sorted(rng.choice(extent + 1, 2, replace=False)) if rng.random() < 0.4 else (0, extent) for extent in whole]
    return tuple(slice(start, stop, rng.choice([1] * 6 + [2])) for start, stop in cuts)


@pytest.mark.parametrize("seed", range(4))
def test_any_slice_is_read_rightly_and_is_written_rightly_or_refused(seed):
    rng, written = np.random.default_rng(seed), 0
    for _ in range(25):
        shape, last = rng.integers(1, 6, rng.integers(3, 6)), rng.random() < 0.5
        source, target, part = tensor(*shape, last=last), tensor(*shape, last=last), random_slice(rng, shape)
        channels = source[part].shape[1]
        w, expected = tensor(channels, channels, *[1] * (len(shape) - 2)), target.copy()
        exact = np.einsum("nc...,kc->nk...", source[part], w.reshape(channels, channels))
        equal(convprof.conv(source[part], w), exact)
        try:
            convprof.conv(source[part], w, out=target[part])
            expected[part], written = exact, written + 1
        except MismatchError as error:
            assert "out must be dense" in str(error)
        equal(target, expected)
    assert written > 10


@pytest.mark.parametrize(
    ("last", "part", "view"),
    [
        (True, np.s_[:, 16:24], View(32)),
        (True, np.s_[:, 19:27], View(32, 3)),
        (True, np.s_[:, :8, :, 1:], View(32, 0, 5 * 32)),
        (True, np.s_[:, :, 1:], None),
        (False, np.s_[:, 8:16], View(32)),
        (False, np.s_[:, 9:17], View(32, 1)),
        (False, np.s_[..., :4], View(row_pitch=5)),
        (False, np.s_[..., 1:], None),
    ],
)
def test_a_view_states_the_alignment_that_a_gpu_needs(last, part, view):
    device = devices.TensorDevice()
    device.alignment = devices.Gpu.alignment
    library = arrays.NumPy()
    library.device, shape = device, (2, 32, 3, 5)
    whole = library.empty(shape, arrays.packed_strides(shape, last), "fp16")
    assert view_around(library.view_of("x", whole[part]), last) == view


SEEN = "open(__file__ + '.seen', 'w').write(repr([x.ctypes.data, y.ctypes.data]))"


@pytest.mark.parametrize("takes_views", [False, True])
def test_a_slice_is_copied_only_for_a_kernel_that_takes_no_views(write, takes_views):
    kernel = write("mine.py", short_form(SEEN, top="FEATURES = ('view',)" * takes_views))
    x, w, out = tensor(2, 8, 3, 5)[:, 2:6], tensor(6, 4, 1, 1), tensor(2, 6, 3, 5)
    equal(convprof.conv(x, w, out=out, kernels=kernel), pointwise(x, w))
    assert (kernel.with_suffix(".py.seen").read_text() == repr([x.ctypes.data, out.ctypes.data])) == takes_views


def test_a_plan_builds_and_prepares_once_for_each_kind_of_view(write):
    kernel = write("mine.py", full_form(top=PREPARING + "FEATURES = ('view',)"))
    whole, w = tensor(2, 12, 3, 3), tensor(5, 4, 1, 1)
    plan = ConvPlan(whole[:, :4], w, kernels=kernel)
    for x in (whole[:, :4], whole[:, 4:8], whole[:, :4].copy(), whole[:, 8:]):
        equal(plan(x), pointwise(x, w))
    assert kernel.with_suffix(".py.steps").read_text() == "build prepare " * 2


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ("epilogue={beta:1,activation:silu}", {"epilogue": "swish", "residual": tensor(1, 2, 3, 3)}),
        ("epilogue.expr=min(acc,2) out_dtype=fp16", {"epilogue": "MIN( acc, 2.0 )", "out_dtype": np.float16}),
        ("filter_scale=true", {"filter_scale": tensor(2), "out_dtype": "float32"}),
        ("view.y={channels:7,channel_offset:3}", {"out": tensor(2, 7, 3, 3)[:, 5:], "input": tensor(2, 4, 3, 3)}),
        ("", {"input": tensor(2, 7, 3, 3)[:, 1:5]}),
    ],
)
def test_a_call_finds_the_winner_of_the_problem_that_a_file_would_state(tuned, caplog, fields, arguments):
    n = len(arguments.get("input", "1"))
    table = tuned(f"n={n} c=4 size=3 k=2 filter=1 dtype=fp32 layout=nchw {fields}", "--kernel", "numpy")
    caplog.set_level(logging.INFO, "convprof")
    convprof.conv(**{"input": tensor(1, 4, 3, 3), "weight": tensor(2, 4, 1, 1), "table": table} | arguments)
    assert caplog.messages[-1].endswith("numpy, the winner")


X, W = tensor(2, 4, 6, 6), tensor(4, 4, 1, 1)


def test_config_pins_keys_and_sets_aside_a_winner_that_differs(write, tuned):
    kernel = write("mine.py", full_form('[{"tile": [t, 8], "fast": f} for t in (1, 2) for f in (True, False)]'))
    table = tuned("n=2 c=4 size=6 k=4 filter=1 dtype=fp32 layout=nchw", "--kernel", kernel, "--config", "tile=[2,8]")
    winner = ConvPlan(X, W, kernels=kernel, table=table).config
    for pins, config, is_tuned in [
        ({"tile": (2, 8)}, winner, True),
        ({"tile": [1, 8]}, {"tile": [1, 8], "fast": True}, False),
        ({"fast": False, "tile": [1, 8]}, {"tile": [1, 8], "fast": False}, False),
    ]:
        plan = ConvPlan(X, W, kernels=kernel, table=table, config=pins)
        assert (plan.config, plan.tuned) == (config, is_tuned)
    with pytest.raises(MismatchError, match=r"with the config tiles=1; mine offers tile=\[1,8\] fast=true$"):
        convprof.conv(X, W, kernels=kernel, config={"tiles": 1})


RING = tensor(3, 4, 6, 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epilogue": "rleu"}, "did you mean relu"),
        ({"epilogue": "acc ** 2"}, "epilogue: .* there are no powers"),
        ({"epilogue": "acc, acc"}, "epilogue: expected an operator"),
        ({"epilogue": np.tanh}, "epilogue is a ufunc"),
        ({"epilogue": {"alpah": 2}}, "did you mean .*alpha"),
        ({"epilogue": {"alpha": [1, 2]}}, "alpha|cannot sweep"),
        ({"epilogue": {"alpha": "1,2"}}, "cannot sweep"),
        ({"epilogue": {"alpha": 2, "expr": "acc + 1"}}, "excludes alpha"),
        ({"epilogue": "acc + bias"}, "uses bias, and none was given"),
        ({"epilogue": {"beta": 2}}, "uses residual, and none was given"),
        ({"epilogue": "acc", "bias": tensor(4)}, "bias was given, and the epilogue does not use it"),
        ({"residual": X[:1]}, r"residual is float32 \[1, 4, 6, 6\], and must be float32 \[2,"),
        ({"residual": RING[:2], "out": RING[:2]}, "out shares memory with residual"),
        ({"out_dtype": "complex64"}, "out_dtype is complex64; pass one of"),
        ({"out_dtype": "fp64"}, "fp64 needs fp64 inputs"),
        ({"out_dtype": "fp16", "bias": tensor(4)}, r"bias is float32 \[4\], and must be float16"),
        ({"filter_scale": half(4)}, r"filter_scale is float16 \[4\], and must be float32 \[4\]"),
        ({"config": "tile=1"}, "pass a dict"),
        ({"out": tensor(2, 4, 8, 6)[:, :, :6]}, "out must be dense .* or a slice"),
        ({"out_offset": np.zeros(1, "int64")}, "no out was given"),
        ({"out": RING[:2], "out_offset": 16}, "out_offset is a number; pass a tensor"),
        ({"out": RING[:2], "out_offset": np.zeros(1, "int32")}, "must hold one aligned int64"),
        ({"out": RING[:2], "out_offset": np.array(8)}, "out_offset is 8, and must be a multiple of 16 from 0 to 576"),
        ({"out": RING[:2], "out_offset": np.array(592)}, "from 0 to 576"),
        ({"input": RING[1:], "input_offset": np.array(-16)}, "input_offset is -16"),
        ({"input": X[..., ::-1], "input_offset": np.array(0)}, "input must be dense"),
        ({"input": RING[2:], "out": RING[:1], "out_offset": np.array(592)}, "out shares memory with input"),
    ],
)
def test_a_mismatch_is_named(changes, message):
    with pytest.raises(MismatchError, match=message):
        convprof.conv(**{"input": X, "weight": W} | changes)


def test_a_plan_refuses_what_it_was_made_without():
    plan = ConvPlan(X, W)
    with pytest.raises(MismatchError, match="made without a residual"):
        plan(X, residual=X)
    with pytest.raises(MismatchError, match="made without filter_scale"):
        plan.prepare(W, filter_scale=tensor(4))


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_fused_call_refuses_gradients_and_runs_inside_a_compiled_function():
    torch = pytest.importorskip("torch")
    x, w = torch.from_numpy(X), torch.from_numpy(W).requires_grad_()
    with pytest.raises(MismatchError, match="gradients are recorded only with no epilogue="):
        convprof.conv(x, w, epilogue="relu")
    compiled = torch.compile(lambda x: convprof.conv(x + 1, w, epilogue="relu") * 2, backend="eager")
    with torch.no_grad():
        equal(compiled(x).numpy(), np.maximum(pointwise(X + 1, W), 0) * 2)
