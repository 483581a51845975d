"""What each built-in CUDA kernel launches for its first choice on an H100, worked out with no GPU and no compiler.

    python -m tests.kernels.pins

That rewrites tests/data/kernel-pins.jsonl. Do it only for a change that is meant to alter a plan, and measure it.
"""

import ctypes
import hashlib
import json
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from cuda.bindings import driver

import convprof.kernel
from convprof.backends.cuda.launcher import current_recording, launcher
from convprof.backends.target import typical_target
from convprof.kernel import ROLES, Binary, Operands, Tensor
from convprof.kernel.catalog import select
from convprof.kernel.contract import choose
from convprof.kernel.loading import load
from convprof.problems.sources import load_problems, shipped_sets

PINS = Path(__file__).parents[1] / "data" / "kernel-pins.jsonl"
KERNELS = ("hopper", "mma", "stem", "grouped", "depthwise", "simt", "direct")
H100 = typical_target("sm_90a")
GRADIENTS = ("resnet50", "depthwise", "grouped")


def problems():
    return [*load_problems(shipped_sets()), *load_problems(GRADIENTS, ["op=dgrad,wgrad"])]


def _digest(content):
    return hashlib.sha256(content).hexdigest()[:10]


def _compile(source, target, **options):
    return Binary(key=str(source), path=Path(source), resources=())


def _launcher(binary, function, grid, block, arguments, shared_bytes=0, early=False):
    if current_recording():  # a dynamic build is being traced
        return launcher(binary, function, grid, block, arguments, shared_bytes, early)
    packed = b"".join(bytes(each) + bytes(-len(bytes(each)) % 8) for each in arguments)
    return lambda launches: launches.append([function, grid, block, shared_bytes, early, _digest(packed)])


def _tensor_map(*arguments):
    """As the driver's does, it starts with the address."""
    numbers = [[*map(int, each)] if isinstance(each, list) else int(each) for each in arguments]
    content = ctypes.create_string_buffer(
        numbers[2].to_bytes(8, "little") + _digest(repr(numbers).encode()).encode(), 128
    )
    return driver.CUresult.CUDA_SUCCESS, SimpleNamespace(getPtr=lambda: ctypes.addressof(content))


@contextmanager
def recording():
    """Kernels that are loaded in this scope append each launch to the list that they are given as a stream."""
    stand_ins = {"compile_cuda": _compile, "launcher": _launcher}
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins.items():
            real = getattr(convprof.kernel, name)
            for module in [each for key, each in sys.modules.items() if key.startswith("convprof.kernel")]:
                if getattr(module, name, None) is real:
                    patch.setattr(module, name, stand_in)
        patch.setattr(driver, "cuTensorMapEncodeTiled", _tensor_map)
        patch.setattr(driver, "cuTensorMapEncodeIm2col", _tensor_map)
        yield


def operands_of(problem):
    addresses = iter(range(1 << 40, 1 << 44, 1 << 40))
    tensors = {}
    for name, role in zip(("a", "b", "out"), ROLES[problem.op], strict=True):
        dtype = problem.out_dtype if name == "out" else problem.dtype
        tensors[name] = Tensor(next(addresses), problem.shape(role), problem.strides(role), dtype, "cuda")
        if problem.view_of(role).device_offset:
            tensors[f"{name}_offset"] = Tensor(next(addresses), (1,), (1,), "int64", "cuda")
    out = tensors["out"]
    if problem.uses("residual"):
        strides = convprof.kernel.strides_of(out.shape, problem.channels_last)
        tensors["residual"] = Tensor(next(addresses), out.shape, strides, out.dtype, "cuda")
    if problem.uses("bias"):
        tensors["bias"] = Tensor(next(addresses), out.shape[1:2], (1,), problem.bias_dtype, "cuda")
    if problem.filter_scale:
        tensors["scales"] = Tensor(next(addresses), (problem.k,), (1,), "fp32", "cuda")
    if problem.statistics:
        shape = problem.statistics_shape
        tensors["statistics"] = Tensor(next(addresses), shape, convprof.kernel.strides_of(shape, False), "fp32", "cuda")
    return Operands(
        **tensors,
        workspace=14 << 40,
        prepared=15 << 40,
        scalars={name: -1.25 * (1 + index) for index, name in enumerate(problem.scalars)},
    )


def launches_of(kernel, problem, config):
    """The `Built`, and the launches of `prepare` and of a call."""
    built = kernel.build(problem, config, H100)
    bound, prepares, launches = kernel.bind(built, operands_of(problem)), [], []
    if bound.prepare:
        bound.prepare(prepares)
    bound.launch(launches)
    return built, prepares, launches


def pins_of(name):
    """A line for each problem that the kernel takes."""
    lines = []
    with recording():
        kernel = load(select([name])[0], "cpu")
        for problem in problems():
            plain = problem.lowered()
            if isinstance(choices := choose(kernel, plain, H100, "quick", {}), str):
                continue
            built, prepares, launches = launches_of(kernel, plain, choices[0].config)
            pin = {"kernel": name, "problem": problem.name, "id": problem.id, "config": choices[0].config}
            pin["searched"] = _digest(json.dumps([each.config for each in choices], sort_keys=True).encode())
            pin |= {"bytes": [built.workspace_bytes, built.prepared_bytes], "prepare": prepares, "launch": launches}
            lines.append(json.dumps(pin, separators=(",", ":")))
    return lines


if __name__ == "__main__":
    PINS.write_text("".join(f"{line}\n" for name in KERNELS for line in pins_of(name)))
