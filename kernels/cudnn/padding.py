"""Runs a convolution on copies of its tensors that are channels last, with the channels padded by zeros."""

from collections.abc import Callable, Mapping
from ctypes import c_void_p
from dataclasses import replace
from math import ceil, prod
from pathlib import Path

from convprof.kernel import (
    CHANNELS_LAST,
    ELEMENTS,
    ROLES,
    Binary,
    Bound,
    Built,
    Launch,
    Operands,
    Problem,
    Target,
    compile_cuda,
    in_order,
    launcher,
)

_VECTOR_BYTES = 16  # cuDNN's tensor-core engines need a pixel's channels to be a multiple of this
_THREADS = 256
_BUFFER_ALIGNMENT = 256
_MOST_GROWTH_BYTES = 4 << 30


def padded(problem: Problem) -> Problem:
    multiple = _VECTOR_BYTES // min(ELEMENTS[problem.dtype].bytes, ELEMENTS[problem.out_dtype].bytes)
    c, k = (ceil(channels / multiple) * multiple for channels in (problem.c, problem.k))
    return replace(problem, c=c, k=k, layout=CHANNELS_LAST[problem.rank - 1])


def is_worth_padding(problem: Problem) -> bool:
    wide = padded(problem)
    if problem.groups > 1 or problem.dtype in ("fp32", "fp64") or wide.bytes - problem.bytes > _MOST_GROWTH_BYTES:
        return False
    # cuDNN changes the layout of a plain 16- or 32-bit convolution itself, but often has no plan for the others.
    needs_layout = bool(problem.epilogue) or ELEMENTS[problem.dtype].bytes == 1
    return (wide.c, wide.k) != (problem.c, problem.k) or (needs_layout and not problem.channels_last)


class _Copy:
    """Between one tensor and its padded copy. Both are seen as [outer, channels, pixels]."""

    def __init__(self, shape: tuple[int, ...], wide: tuple[int, ...], dtype: str, channels_last: bool) -> None:
        element_bytes = ELEMENTS[dtype].bytes
        self.size_bytes = prod(wide) * element_bytes
        self.offset = 0
        self.defines = {
            "ELEMENT_BYTES": element_bytes,
            "OUTER": shape[0],
            "CHANNELS": shape[1],
            "PIXELS": prod(shape[2:]),
            "WIDE_OUTER": wide[0],
            "WIDE_CHANNELS": wide[1],
            "CHANNELS_LAST": int(channels_last),
        }

    def launch(self, binary: Binary, function: str, tensor: int, copy: int) -> Launch:
        blocks = ceil(self.size_bytes / _VECTOR_BYTES / _THREADS)
        return launcher(binary, function, blocks, _THREADS, [c_void_p(tensor), c_void_p(copy)])


class Padding:
    """The copies that a problem needs. Those of filters that are read lie in the prepared buffer."""

    def __init__(self, problem: Problem, target: Target) -> None:
        wide, (a, b, out) = padded(problem), ROLES[problem.op]
        tensors = {"a": (a, problem.dtype), "b": (b, problem.dtype), "out": (out, problem.out_dtype)}
        if problem.uses("residual"):
            tensors["residual"] = tensors["out"]
        shapes = {name: (problem.shape(role), wide.shape(role), dtype) for name, (role, dtype) in tensors.items()}
        if problem.uses("bias"):
            shapes["bias"] = ((1, problem.shape(out)[1]), (1, wide.shape(out)[1]), problem.bias_dtype)
        self._copies = {
            name: _Copy(shape, wider, dtype, problem.channels_last)
            for name, (shape, wider, dtype) in shapes.items()
            if shape != wider or (not problem.channels_last and prod(shape[2:]) > 1)
        }
        self._prepared = {"b"} & self._copies.keys() if b == "w" else set()
        source = Path(__file__).with_name("padding.cu")
        self._binaries = {
            name: compile_cuda(source, target, defines=each.defines) for name, each in self._copies.items()
        }
        self._copies_bytes = 0
        for name, copy in self._copies.items():
            if name not in self._prepared:
                copy.offset = self._copies_bytes
                self._copies_bytes += ceil(copy.size_bytes / _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT

    def around(self, built: Built) -> Built:
        return replace(
            built,
            binaries=list(self._binaries.values()),
            workspace_bytes=self._copies_bytes + built.workspace_bytes,
            prepared_bytes=sum(self._copies[name].size_bytes for name in self._prepared),
        )

    def bind(self, operands: Operands, convolve: Callable[[Mapping[str, int], int], Launch]) -> Bound:
        """`convolve` takes the addresses of the tensors by name, and that of its workspace."""
        addresses = {name: tensor.pointer for name, tensor in operands.tensors().items()}
        launches = {}
        for name, copy in self._copies.items():
            place = operands.prepared if name in self._prepared else operands.workspace + copy.offset
            function = "crop_channels" if name == "out" else "widen_channels"
            launches[name] = copy.launch(self._binaries[name], function, addresses[name], place)
            addresses[name] = place
        prepare = launches.pop("b") if self._prepared else None
        crop = [launches.pop("out")] if "out" in launches else []
        middle = convolve(addresses, operands.workspace + self._copies_bytes)
        return Bound(in_order([*launches.values(), middle, *crop]), prepare)
