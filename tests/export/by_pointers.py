"""A kernel that takes every problem and computes nothing. It passes all its operands, and the problem's id."""

from convprof.kernel import Bound, Built, compile_cuda, launcher

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale", "scalars")
FIELDS = ("a", "b", "out", "bias", "residual", "scales", "a_offset", "b_offset", "out_offset")
SOURCE = 'struct P { void* at[9]; }; struct Id { char text[16]; }; extern "C" __global__ void conv(P, Id) {}'


def configs(problem, target):
    return [{}]


def build(problem, config, target):
    return Built(problem, [compile_cuda(SOURCE, target)])


def bind(built, operands):
    arguments = [
        operands.pointers(*FIELDS),
        built.state.id.encode(),
        *[operands.packed_scalars()] * bool(operands.scalars),
    ]
    return Bound(launcher(built.binaries[0], "conv", 1, 1, arguments))
