"""Dynamic shapes, and scalars that are set at each call, with each library."""

import numpy as np
import pytest

import convprof
from convprof import ConvPlan, MismatchError
from tests.api.test_conv import pointwise, tensor
from tests.api.test_fusion import equal, half
from tests.sample_kernels import full_form

SCALED = "scalar.Gain * acc + scalar.shift"


def test_a_plan_takes_any_batch_and_size_and_new_filters_reach_them_all(library):
    inputs = [half(*shape) for shape in ((2, 8, 5, 6), (7, 8, 1, 3), (1, 8, 16, 16), (7, 8, 1, 3))]
    w, scales = half(4, 8, 1, 1), np.array([1, 2, -1, 4], "float32")
    plan = ConvPlan(library.put(inputs[0]), library.put(w), filter_scale=library.put(scales), dynamic="n,size")
    for filters in (w, -w):
        plan.prepare(library.put(filters))
        for x in inputs:
            expected = pointwise(x, filters * scales.reshape(-1, 1, 1, 1))
            out = plan(library.put(x))
            equal(library.get(out), expected)
            equal(library.get(plan(library.put(-x), out)), -expected)


def test_a_plan_refuses_what_is_not_dynamic():
    plan = ConvPlan(tensor(2, 8, 5, 6), tensor(4, 8, 3, 3), dynamic=["size"])
    small, large = plan(tensor(2, 8, 3, 3)), tensor(2, 8, 9, 9)
    plan(large)
    wrong = {
        r"must be float32 \[2, 8, 7, 6\]": (tensor(3, 4, 7, 6),),
        "input has 3 axes, and must have 4": (tensor(8, 5, 6),),
        r"must be float32 \[2, 8, 9, 9\]": (half(2, 8, 9, 9),),
        "there is no output": (tensor(2, 8, 2, 9),),
        r"out is float32 \[2, 4, 1, 1\]": (large, small),
    }
    plan(tensor(2, 8, 3, 3), small)
    for message, arguments in wrong.items():
        with pytest.raises(MismatchError, match=message):
            plan(*arguments)


def test_calls_in_one_range_keep_to_the_first_ones_config(write, capsys):
    by_batch = '[{"tile": 1}, {"tile": 2}][:: 1 if problem.n == 1 else -1]'
    kernel = write("mine.py", full_form(by_batch, "print(config['tile'])", "FEATURES = ('dynamic',)"))
    for dynamic in (None, "n"):
        for n in (1, 5):
            convprof.conv(tensor(n, 4, 3, 3), tensor(2, 4, 1, 1), kernels=kernel, dynamic=dynamic)
    assert capsys.readouterr().out.split() == ["1", "2", "1", "1"]


def test_scalars_are_set_at_each_call(library):
    x, w = half(2, 8, 5, 6), half(4, 8, 1, 1)
    given = library.put(x), library.put(w)
    plan = ConvPlan(*given, epilogue=SCALED, out_dtype=np.uint8)
    for gain, shift in ((2, 100), (np.float32(-30), 128.0), (0.0, -1)):
        expected, scalars = (gain * pointwise(x, w) + shift).clip(0, 255), {"shift": shift, "Gain": gain}
        equal(library.get(plan(given[0], scalars=scalars)), expected)
        equal(library.get(convprof.conv(*given, epilogue=SCALED, scalars=scalars, out_dtype="uint8")), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epilogue": SCALED}, 'pass scalars={"gain": 1.0, "shift": 1.0}'),
        ({"epilogue": SCALED, "scalars": {"gain": 1}}, "the epilogue has gain, shift"),
        ({"epilogue": SCALED, "scalars": {"gain": 1, "shift": np.ones(1)}}, "pass a number on the host"),
        ({"epilogue": SCALED, "scalars": {"gain": 1, "Gain": 2, "shift": 0}}, "the epilogue has gain, shift"),
        ({"epilogue": SCALED, "scalars": {"gain": 10**400, "shift": 0}}, "too large for a float"),
        ({"epilogue": "acc * scalar.A + scalar.a", "scalars": {"A": 9, "a": 1}}, "case does not tell names apart"),
        ({"scalars": {"gain": 1}}, "the epilogue has none"),
        ({"dynamic": "height"}, "dynamic: got 'height'"),
        ({"dynamic": True}, "pass names"),
    ],
)
def test_bad_scalars_and_dynamic_fields_are_refused(options, message):
    with pytest.raises(MismatchError, match=message):
        convprof.conv(tensor(1, 4, 3, 3), tensor(2, 4, 1, 1), **options)
