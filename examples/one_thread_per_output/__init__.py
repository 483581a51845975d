"""A kernel in the full form: conv.cu, compiled for each problem, with the block size as its config.

convprof run "n=8 c=64 size=56x56 k=64 filter=3 pad=1" --kernel examples/one_thread_per_output
"""

from ctypes import c_void_p
from math import prod
from pathlib import Path

from convprof.kernel import Bound, Built, Config, Operands, Problem, Target, compile_cuda, launcher

DEVICE = "cuda"


def configs(problem: Problem, target: Target) -> list[Config] | str:
    if (problem.op, problem.layout, problem.dtype, problem.out_dtype) != ("fprop", "nhwc", "fp16", "fp16"):
        return "takes only nhwc fprop in fp16"
    if problem.groups != 1 or problem.dilation != (1, 1):
        return "takes neither groups nor dilation"
    if max(prod(problem.shape(tensor)) for tensor in "xwy") > 2**30:
        return "indexes with 32 bits"
    return [{"block": threads} for threads in (128, 256, 64)]


def build(problem: Problem, config: Config, target: Target) -> Built:
    defines = {"BATCH": problem.n, "IN_CHANNELS": problem.c, "OUT_CHANNELS": problem.k}
    for axis, name in enumerate("HW"):
        defines[f"IN_{name}"] = problem.size[axis]
        defines[f"OUT_{name}"] = problem.out_size[axis]
        defines[f"FILTER_{name}"] = problem.filter[axis]
        defines[f"STRIDE_{name}"] = problem.stride[axis]
        defines[f"PAD_{name}"] = problem.pad[axis][0]
    binary = compile_cuda(Path(__file__).with_name("conv.cu"), target, defines=defines)
    return Built(state=config["block"], binaries=[binary])


def bind(built: Built, operands: Operands) -> Bound:
    block = built.state
    grid = -(-prod(operands.out.shape) // block)
    pointers = [c_void_p(tensor.pointer) for tensor in (operands.a, operands.b, operands.out)]
    return Bound(launcher(built.binaries[0], "conv", grid, block, pointers))
