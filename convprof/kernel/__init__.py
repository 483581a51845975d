"""With what to compute: the kernel contract, and everything that a kernel may import."""

from convprof.devices.cache import CompileError
from convprof.devices.compiler import Binary, HeaderLibrary, compile_cuda
from convprof.devices.device import Launch
from convprof.devices.discovery import cuda_extra, install_hint
from convprof.devices.driver import checked
from convprof.devices.launcher import launcher
from convprof.devices.nvcc import compile_library, nvcc_version
from convprof.devices.target import Target
from convprof.kernel.arrays import as_array, numpy_dtype
from convprof.kernel.contract import Bound, Built, Operands, Tensor, Unsupported, dense_strides
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import ROLES, Problem
from convprof.results.case import Config

__all__ = [
    "ELEMENTS",
    "ROLES",
    "Binary",
    "Bound",
    "Built",
    "CompileError",
    "Config",
    "HeaderLibrary",
    "Launch",
    "Operands",
    "Problem",
    "Target",
    "Tensor",
    "Unsupported",
    "as_array",
    "checked",
    "compile_cuda",
    "compile_library",
    "cuda_extra",
    "dense_strides",
    "install_hint",
    "launcher",
    "numpy_dtype",
    "nvcc_version",
]
