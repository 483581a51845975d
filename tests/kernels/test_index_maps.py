"""The planners' index arithmetic, followed in Python as the device code follows it."""

import random
from itertools import product

import pytest

from convprof.backends.target import typical_target
from convprof.problems.sources import load_problems
from kernels import hopper
from kernels.shared.gemm import Gemm
from kernels.shared.hardware import Hardware
from tests.random_problems import wide_problems

H100 = Hardware.of(typical_target("sm_90a"))


@pytest.mark.parametrize("op", ["fprop", "dgrad"])
def test_blocked_rows_join_the_same_inputs_taps_and_outputs(op):
    rng = random.Random(0)
    for _ in range(150):
        taps, stride, dilation, before = rng.randint(1, 5), rng.randint(1, 4), rng.randint(1, 3), rng.randint(0, 5)
        fields = f"size=[{rng.randint(13, 30)}] filter={taps} stride={stride} dilation={dilation} pad={before}:1"
        (problem,) = load_problems([f"c=1 k=1 {fields} op={op}"])
        windows = (
            (y * stride + tap * dilation - before, tap, y) for y in range(*problem.out_size) for tap in range(taps)
        )
        wanted = [each[:: 1 if op == "fprop" else -1] for each in windows if 0 <= each[0] < problem.size[0]]
        axis, found = Gemm(problem, "fp16", block=rng.choice([1, 2, 8])).window[2], []
        for row, phase, u in product(range(axis.rows), range(axis.phases), range(axis.taps)):
            source, out = row * axis.stride + axis.origin + u * axis.step, row * axis.phases + phase
            reach = phase * axis.phase_slope + axis.lead + u * axis.slope
            if 0 <= source < axis.size and out < axis.out_size and 0 <= reach < axis.span and reach % dilation == 0:
                found.append((source, reach // dilation, out))
        assert sorted(found) == sorted(wanted), fields


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_each_tap_finds_its_element_or_a_zero_in_its_line(op):
    sources = wide_problems(0, 25, images=(1, 9), op=op, layout="channels_first", dtype=["tf32", "fp16"])
    ranked = (hopper.FAMILY.ranked(each.lowered(), H100) for each in load_problems(sources))
    plans = [plan for each in ranked for plan in [plan for plan in each if plan.mode.planes][::6]]
    assert len(plans) > 20
    for plan in plans:
        lines, pixels = plan.lines, plan.depth if op == "wgrad" else plan.tile_m
        axis, length = lines.axes[2], lines.units * lines.unit
        assert length * plan.element_bytes <= lines.bytes and lines.front % lines.unit == lines.pitch % lines.unit == 0
        for pixel, tap in product(range(min(600, lines.sheet_rows * axis.rows)), range(axis.taps)):
            (row, column), (top, left) = divmod(pixel, axis.rows), divmod(pixel - pixel % pixels, axis.rows)
            start = (top * lines.pitch + left * axis.stride) & -lines.alignment
            position = row * lines.pitch + column * axis.stride + lines.lead + tap * axis.step
            assert 0 <= position - start < length, plan
            copied_row, copied = position // lines.pitch, position % lines.pitch - lines.front
            wanted = column * axis.stride + axis.origin + tap * axis.step
            if column * axis.phases < axis.out_size:
                is_right = (
                    (copied_row, copied) == (row, wanted) if 0 <= wanted < axis.size else not 0 <= copied < axis.size
                )
                assert is_right, plan
