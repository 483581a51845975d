"""Seeded small problems of every kind."""

import random

from convprof.problems.elements import INPUT_DTYPES
from convprof.problems.problem import CHANNELS_FIRST, CHANNELS_LAST, OPS
from convprof.problems.sources import load_problems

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
        if fields["out_dtype"] == "int8" and fields["n"] == 1:
            fields["out_dtype"] = "uint8"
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


def wide_problems(
    seed: int, count: int, images=(1, 2, 3), channels=(3, 8, 20, 32, 48, 64, 72, 136), **fixed
) -> list[str]:
    """Problems with enough channels and pixels to fill tiles, some with epilogues and views. Named w0, w1, ..."""
    rng = random.Random(seed)
    return [f"name=w{index} {_wide_problem(rng, images, channels, fixed)}" for index in range(count)]


def _wide_problem(rng, images, channels, fixed):
    rank, groups = rng.choice([1, 2, 2, 2, 3]), _chosen(rng, fixed.get("groups", [1, 1, 1, 1, 2, 3]))
    is_pointwise = rng.random() < 0.2
    axes = [_wide_axis(rng, {1: 200, 2: 16, 3: 7}[rank], is_pointwise) for _ in range(rank)]
    fields = dict(zip(("size", "filter", "stride", "dilation", "pad"), map(list, zip(*axes, strict=True)), strict=True))
    fields |= {
        "n": rng.choice(images),
        "c": groups * rng.choice(channels),
        "k": groups * rng.choice(channels),
        "groups": groups,
        "op": rng.choice(OPS),
        "dtype": rng.choice(["fp16", "fp16", "fp16", "bf16", "bf16", "tf32", "fp8_e4m3", "fp8_e5m2", "int8"]),
        "layout": rng.choice([CHANNELS_LAST, CHANNELS_LAST, CHANNELS_FIRST])[rank - 1],
    }
    return _inline(rng, fields, {name: value for name, value in fixed.items() if name != "groups"})


def _inline(rng, fields, fixed):
    """A list in `fixed` is chosen from."""
    fields |= {name: _chosen(rng, value) for name, value in fixed.items()}
    fields |= _features(rng, fields)
    return " ".join(f"{name}={str(value).replace(' ', '')}" for name, value in fields.items())


def _chosen(rng, value):
    return rng.choice(value) if isinstance(value, list) else value


def _wide_axis(rng, largest, is_pointwise):
    if is_pointwise:
        return rng.choice([largest, rng.randint(1, largest)]), 1, rng.choice([1, 1, 1, 2]), 1, [0, 0]
    taps, dilation = rng.choice([1, 2, 3, 3, 3, 4]), rng.choice([1, 1, 1, 2])
    span = (taps - 1) * dilation + 1
    pad = rng.choice([[span // 2] * 2, [rng.randint(0, 3), rng.randint(0, 3)]])
    return rng.randint(max(span, largest // 2), max(span, largest)), taps, rng.choice([1, 1, 1, 2, 2, 3]), dilation, pad


def _features(rng, fields):
    features = {}
    if fields["op"] == "fprop" and rng.random() < 0.4:
        features = {"epilogue.bias": "true", "epilogue.beta": rng.choice([0, 1]), "epilogue.activation": "relu"}
        features["filter_scale"] = rng.choice(["true", "false"])
    for tensor, channels in (("x", "c"), ("y", "k")):
        if rng.random() < 0.15:
            offset = rng.choice([3, 16])
            view = {"channels": fields[channels] + 2 * offset, "channel_offset": offset}
            view["device_offset"] = rng.choice(["true", "false"])
            features |= {f"view.{tensor}.{name}": value for name, value in view.items()}
    return features


def depthwise_problems(seed: int, count: int, images=(1, 2, 5), **fixed) -> list[str]:
    """With small, large and dilated filters, multipliers, epilogues and views. Named d0, d1, ..."""
    rng = random.Random(seed)
    return [f"name=d{index} {_depthwise_problem(rng, images, fixed)}" for index in range(count)]


def _depthwise_problem(rng, images, fixed):
    rank, c, is_large = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 3, 6, 16, 24, 40, 72]), rng.random() < 0.4
    largest = {1: 300, 2: rng.choice([14, 40, 80 if c < 8 else 30]), 3: 9}[rank]
    axes = [
        _large_axis(rng, largest) if is_large and rank < 3 else _wide_axis(rng, largest, False) for _ in range(rank)
    ]
    fields = dict(zip(("size", "filter", "stride", "dilation", "pad"), map(list, zip(*axes, strict=True)), strict=True))
    fields |= {
        "n": rng.choice(images),
        "c": c,
        "k": c * rng.choice([1, 1, 1, 1, 1, 2, 3] if c > 1 else [1]),
        "groups": c,
        "op": rng.choice(OPS),
        "dtype": rng.choice(["fp16", "bf16", "fp16", "fp32"]),
        "layout": rng.choice([CHANNELS_LAST, CHANNELS_FIRST])[rank - 1],
    }
    return _inline(rng, fields, fixed)


def _large_axis(rng, largest):
    taps, dilation = rng.choice([5, 7, 7, 9, 13, 20, 31]), rng.choice([1, 1, 1, 2])
    span = (taps - 1) * dilation + 1
    pad = rng.choice([[span // 2] * 2, [span - 1, 0], [span // 2 + 1, span // 2]])
    return (
        rng.choice([largest, largest // 8 * 8, rng.randint(2, largest)]),
        taps,
        rng.choice([1] * 7 + [2]),
        dilation,
        pad,
    )


def grouped_problems(seed: int, count: int, images=(1, 2, 5), **fixed) -> list[str]:
    fixed = {"dtype": ["fp16", "bf16"], "groups": [2, 5, 8, 20]} | fixed
    return wide_problems(seed, count, images, channels=(2, 3, 4, 4, 8, 8, 12, 16, 16, 31, 32), **fixed)


def with_any_storage(seed: int, sources: list[str]) -> list[str]:
    """The same problems with outputs of every size, and some with pitched rows."""
    rng = random.Random(seed)
    return [f"{source} {_storage(rng, *load_problems([source]))}" for source in sources]


def _storage(rng, problem):
    fields = [f"out_dtype={rng.choice(['int8', 'fp8_e4m3', 'fp8_e5m2', 'bf16', 'fp32'])}"]
    for tensor in "xy":
        if rng.random() < 0.3:
            row = problem.shape(tensor)[-1] * problem.strides(tensor)[-1]
            fields.append(f"view.{tensor}.row_pitch={row + rng.choice([1, 4, 16])}")
    return " ".join(fields)
