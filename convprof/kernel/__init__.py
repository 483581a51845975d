"""With what to compute: the kernel contract, and everything that a kernel may import."""

from convprof.backends.cuda.cache import CompileError
from convprof.backends.cuda.compilers import Binary, HeaderLibrary, compile_cuda, compile_library, nvcc_version
from convprof.backends.cuda.driver import checked
from convprof.backends.cuda.launcher import PackedStruct, in_order, launcher
from convprof.backends.device import Launch
from convprof.backends.discovery import cuda_extra, driver_cuda_version, install_hint, torch_flags
from convprof.backends.target import Target
from convprof.kernel.arguments import fitting, pack
from convprof.kernel.arrays import TorchCalls, as_array, as_torch, numpy_dtype
from convprof.kernel.contract import Bound, Built, Operands, Tensor, Unsupported
from convprof.kernel.dynamic import DynamicBuild, ShapeRange, traced, typical_problem
from convprof.kernel.features import bind_scaled, build_scaled, evaluate, types_header
from convprof.kernel.programs import Program
from convprof.kernel.symbols import (
    NotFixed,
    always_equal,
    bounds,
    common_factor,
    exceeds,
    is_fixed,
    maximum,
    minimum,
    most,
    typical,
)
from convprof.kernel.tensor_maps import TensorMapLayout, tensor_map
from convprof.problems.elements import ELEMENTS
from convprof.problems.epilogue import Node
from convprof.problems.problem import CHANNELS_LAST, DYNAMIC_FIELDS, ROLES, Problem, strides_of
from convprof.shipped import INCLUDE_DIR
from convprof.store.case import Config

__all__ = [
    "CHANNELS_LAST",
    "DYNAMIC_FIELDS",
    "ELEMENTS",
    "INCLUDE_DIR",
    "ROLES",
    "Binary",
    "Bound",
    "Built",
    "CompileError",
    "Config",
    "DynamicBuild",
    "HeaderLibrary",
    "Launch",
    "Node",
    "NotFixed",
    "Operands",
    "PackedStruct",
    "Problem",
    "Program",
    "ShapeRange",
    "Target",
    "Tensor",
    "TensorMapLayout",
    "TorchCalls",
    "Unsupported",
    "always_equal",
    "as_array",
    "as_torch",
    "bind_scaled",
    "bounds",
    "build_scaled",
    "checked",
    "common_factor",
    "compile_cuda",
    "compile_library",
    "cuda_extra",
    "driver_cuda_version",
    "evaluate",
    "exceeds",
    "fitting",
    "in_order",
    "install_hint",
    "is_fixed",
    "launcher",
    "maximum",
    "minimum",
    "most",
    "numpy_dtype",
    "nvcc_version",
    "pack",
    "strides_of",
    "tensor_map",
    "torch_flags",
    "traced",
    "types_header",
    "typical",
    "typical_problem",
]
