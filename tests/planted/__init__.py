"""Scales each channel, which is a 1x1 depthwise convolution. Each config plants one bottleneck or one hidden fault."""

from ctypes import c_int, c_void_p
from math import prod
from pathlib import Path

from convprof.kernel import Bound, Built, compile_cuda, launcher

DEVICE = "cuda"
PLANTED = ("memory", "tensor", "tail", "conflicts", "overread", "race")
_BLOCK = 256


def configs(problem, target):
    is_scaling = problem.taps == 1 and problem.groups == problem.c == problem.k and problem.size == problem.out_size
    if not (is_scaling and problem.c % 4 == 0 and problem.channels_last and problem.op == "fprop"):
        return "takes only channels-last 1x1 depthwise fprop"
    return [{"planted": each} for each in PLANTED] if problem.dtype == problem.out_dtype == "fp32" else "takes fp32"


def build(problem, config, target):
    binary = compile_cuda(Path(__file__).with_name("scale.cu"), target, defines={config["planted"].upper(): 1})
    # With all the shared memory, an SM holds one block, and two blocks are left over for a second wave.
    is_tail = config["planted"] == "tail"
    blocks = target.sm_count + 2 if is_tail else 8 * target.sm_count
    return Built((blocks, problem.c // 4), [binary], shared_bytes=target.shared_bytes * is_tail)


def bind(built, operands):
    blocks, channel_vectors = built.state
    pointers = [c_void_p(tensor.pointer) for tensor in (operands.a, operands.b, operands.out)]
    arguments = [*pointers, c_int(prod(operands.out.shape) // 4), c_int(channel_vectors)]
    return Bound(launcher(built.binaries[0], "scale", blocks, _BLOCK, arguments, shared_bytes=built.shared_bytes))
