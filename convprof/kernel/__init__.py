"""With what to compute: the kernel contract, and everything that a kernel may import."""

from convprof.backends.cuda.cache import CompileError
from convprof.backends.cuda.compilers import Binary, HeaderLibrary, compile_cuda, compile_library, nvcc_version
from convprof.backends.cuda.driver import checked
from convprof.backends.cuda.launcher import PackedStruct, in_order, launcher
from convprof.backends.device import Launch
from convprof.backends.discovery import cuda_extra, driver_cuda_version, install_hint, torch_flags
from convprof.backends.target import Target
from convprof.kernel.arrays import TorchCalls, as_array, as_torch, numpy_dtype
from convprof.kernel.contract import Bound, Built, Operands, Tensor, Unsupported
from convprof.kernel.features import bind_scaled, build_scaled, evaluate, types_header
from convprof.kernel.tensor_maps import TensorMapLayout, tensor_map
from convprof.problems.elements import ELEMENTS
from convprof.problems.epilogue import Node
from convprof.problems.problem import CHANNELS_LAST, ROLES, Problem, strides_of
from convprof.shipped import INCLUDE_DIR
from convprof.store.case import Config

__all__ = [
    "CHANNELS_LAST",
    "ELEMENTS",
    "INCLUDE_DIR",
    "ROLES",
    "Binary",
    "Bound",
    "Built",
    "CompileError",
    "Config",
    "HeaderLibrary",
    "Launch",
    "Node",
    "Operands",
    "PackedStruct",
    "Problem",
    "Target",
    "Tensor",
    "TensorMapLayout",
    "TorchCalls",
    "Unsupported",
    "as_array",
    "as_torch",
    "bind_scaled",
    "build_scaled",
    "checked",
    "compile_cuda",
    "compile_library",
    "cuda_extra",
    "driver_cuda_version",
    "evaluate",
    "in_order",
    "install_hint",
    "launcher",
    "numpy_dtype",
    "nvcc_version",
    "strides_of",
    "tensor_map",
    "torch_flags",
    "types_header",
]
