"""Runs in a process whose driver is the stand-in, and looks at what reaches that driver."""

import ctypes
import hashlib
from dataclasses import replace
from itertools import pairwise

import numpy as np

from convprof.backends.cuda.launcher import packed_launches
from convprof.backends.target import typical_target
from convprof.check.operands import layouts_of
from convprof.export.samples import other_shapes
from convprof.kernel import DynamicBuild, Operands, Tensor
from convprof.kernel.catalog import select
from convprof.kernel.loading import load
from convprof.problems.sources import load_problems
from tests.export.by_pointers import FIELDS
from tests.kernels.pins import operands_of

DRIVER = ctypes.CDLL("libcuda.so.1")


class Config(ctypes.Structure):
    _fields_ = (
        ("shape", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(ctypes.c_int)),
        ("attribute_count", ctypes.c_uint),
    )


class Function(ctypes.Structure):
    _fields_ = (("image", ctypes.c_void_p), ("image_bytes", ctypes.c_size_t), ("name", ctypes.c_char_p))


def on_launch(watch):
    """The result must be kept for as long as launches are made."""
    kinds = (ctypes.POINTER(each) for each in (Config, Function, ctypes.c_void_p))
    callback = ctypes.CFUNCTYPE(None, *kinds)(lambda config, function, given: watch(config[0], function[0], given))
    ctypes.c_void_p.in_dll(DRIVER, "stand_in_on_launch").value = ctypes.cast(callback, ctypes.c_void_p).value
    return callback


def _seen_by_driver(stage, sizes):
    """`sizes` has the words of each argument of each launch, which a real driver would find in the cubin."""
    seen = []

    def watch(config, function, arguments):
        own = sizes[len(seen)] if len(seen) < len(sizes) else []
        seen.append(
            {
                "cubin": hashlib.sha256(ctypes.string_at(function.image, function.image_bytes)).hexdigest(),
                "function": function.name.decode(),
                "shape": config.shape[:],
                "stream": config.stream,
                "attributes": [config.attributes[index] for index in (0, 2) if config.attribute_count],
                "arguments": [ctypes.string_at(arguments[index], 8 * size).hex() for index, size in enumerate(own)],
            }
        )

    _callback = on_launch(watch)
    if stage:
        stage(0x5151)
    return seen


def _barely_aligned(plain, built):
    operands, layouts = operands_of(plain), layouts_of(plain)
    moved = {
        name: replace(tensor, pointer=tensor.pointer + (layouts[name].first_byte + 48 if name in layouts else 8))
        for name, tensor in operands.tensors().items()
    }
    buffers = {name: getattr(operands, name) + 256 for name in ("workspace", "prepared")}
    return Operands(
        **moved,
        scalars=operands.scalars,
        **{name: at for name, at in buffers.items() if getattr(built, f"{name}_bytes")},
    )


def launches_from_python_and_c(selection, rows, folder):
    """For each exported problem, what the driver gets from the kernel itself, and from the exported code.

    A dynamic problem is also launched at other shapes.
    """
    exported, kernels, found = load(select([folder])[0]), {}, {}
    stated = zip(load_problems(*selection), rows, strict=True)
    for problem, other, row in ((each, other, row) for each, row in stated for other in (each, *other_shapes(each))):
        plain, target = other.lowered(), typical_target(row["arch"])
        kernel = kernels[row["kernel"]] = kernels.get(row["kernel"]) or load(select([row["kernel"]])[0])
        assert {"prefix": row["prefix"]} in exported.configs(plain, target)
        built = kernel.build(problem.lowered(), row["config"], target)
        built = DynamicBuild.built(built.state.programs, plain) if problem.dynamic else built
        builds = built, exported.build(plain, {"prefix": row["prefix"]}, target)
        operands = _barely_aligned(plain, builds[0])
        bounds = kernel.bind(builds[0], operands), exported.bind(builds[1], operands)
        sides = found[other.id] = [{"bytes": [each.workspace_bytes, each.prepared_bytes]} for each in builds]
        for name in ("prepare", "launch"):
            own = packed_launches(stage) if (stage := getattr(bounds[0], name)) else []
            sizes = [[end - start for start, end in pairwise([*each.argument_words, len(each.words)])] for each in own]
            for side, bound in zip(sides, bounds, strict=True):
                side[name] = _seen_by_driver(getattr(bound, name), sizes)
    return found


def run_self_check(library, selection, spoil=""):
    """Its exit status, with the `numpy` kernel doing the work of `by_pointers`. `spoil` names an operand to shift."""
    numpy, problems = load(select(["numpy"])[0]), {each.lowered().id: each for each in load_problems(*selection)}

    def watch(config, function, arguments):
        plain = problems[ctypes.string_at(arguments[1], 16).decode()].lowered()
        at = dict(zip(FIELDS, (ctypes.c_uint64 * len(FIELDS)).from_address(arguments[0]), strict=True))
        layouts = layouts_of(plain)
        tensors = {
            name: layouts[name].tensor(address, "cpu")
            if name in layouts
            else Tensor(address, (1,), (1,), "int64", "cpu")
            for name, address in at.items()
            if address
        }
        if spoil in tensors:
            size = layouts[spoil].span_bytes - layouts[spoil].first_byte
            memory = np.frombuffer((ctypes.c_char * size).from_address(at[spoil]), "uint8")
            memory[...] = np.roll(memory, 8)
        values = (ctypes.c_double * len(plain.scalars)).from_address(arguments[2]) if plain.scalars else ()
        scalars = dict(zip(plain.scalars, values, strict=True))
        built = numpy.build(plain, {}, None)
        prepared = np.empty(built.prepared_bytes, "uint8")
        bound = numpy.bind(built, Operands(**tensors, prepared=prepared.ctypes.data, scalars=scalars))
        for stage in filter(None, (bound.prepare, bound.launch)):
            stage(0)

    _callback = on_launch(watch)
    status = ctypes.CDLL(library).main()
    ctypes.CDLL(None).fflush(None)
    return status


def leaks():
    return [ctypes.c_int.in_dll(DRIVER, f"stand_in_{name}").value for name in ("modules", "allocations")]
