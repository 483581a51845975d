"""Seeded small problems of every kind."""

import random

from convprof.problems.elements import INPUT_DTYPES
from convprof.problems.problem import CHANNELS_FIRST, CHANNELS_LAST, OPS

_LARGEST_EXTENT = {1: 40, 2: 12, 3: 6}


def random_problems(seed: int, count: int) -> list[str]:
    """Valid inline sources, one problem each, named r0, r1, ..."""
    rng = random.Random(seed)
    return [f"name=r{index} {_problem(rng)}" for index in range(count)]


def _problem(rng):
    rank, transposed, groups = rng.randint(1, 3), rng.random() < 0.3, rng.choice([1, 1, 1, 2, 3, 5])
    size, taps, stride, dilation, pad, output_pad = zip(
        *(_axis(rng, rank, transposed) for _ in range(rank)), strict=True
    )
    dtype = rng.choice(INPUT_DTYPES)
    fields = {
        "n": rng.randint(1, 3),
        "c": groups * rng.choice([1, 2, 3, 8]),
        "k": groups * rng.choice([1, 2, 5, 8]),
        "groups": groups,
        "size": list(size),
        "filter": list(taps),
        "stride": list(stride),
        "dilation": list(dilation),
        "pad": list(pad),
        "op": rng.choice(OPS),
        "dtype": dtype,
        "layout": rng.choice([CHANNELS_LAST, CHANNELS_FIRST])[rank - 1],
    }
    if dtype != "fp64" and rng.random() < 0.4:
        fields["out_dtype"] = rng.choice([each for each in INPUT_DTYPES if each != "fp64"])
    if transposed:
        fields |= {"transposed": "true", "output_pad": list(output_pad)}
    return " ".join(f"{name}={str(value).replace(' ', '')}" for name, value in fields.items())


def _axis(rng, rank, transposed):
    while True:
        size, taps = rng.randint(1, _LARGEST_EXTENT[rank]), rng.randint(1, 6 - rank)
        stride, dilation = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3])
        before = rng.randint(0, 3)
        pad = [before, rng.choice([before, rng.randint(0, 3)])]
        output_pad, span = rng.randrange(max(stride, dilation)), (taps - 1) * dilation + 1
        room = (size - 1) * stride + span - sum(pad) + output_pad - 1 if transposed else size + sum(pad) - span
        if room >= 0:
            return size, taps, stride, dilation, pad, output_pad
