"""A convolution as a matrix product: what the tensor-core kernels share on the host."""

from convprof.kernel.gemm.passes import Parts, Passes
from convprof.kernel.gemm.product import Axis, Product, alignment, stride_fields
from convprof.kernel.gemm.structs import Divisor, Fields, Wide, initializer, packed, round_up
from convprof.kernel.gemm.tensor_cores import OPTIONS, fed_type, unmet_tensor_core_need

__all__ = [
    "OPTIONS",
    "Axis",
    "Divisor",
    "Fields",
    "Parts",
    "Passes",
    "Product",
    "Wide",
    "alignment",
    "fed_type",
    "initializer",
    "packed",
    "round_up",
    "stride_fields",
    "unmet_tensor_core_need",
]
