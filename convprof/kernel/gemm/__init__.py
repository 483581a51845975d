"""What the built-in CUDA kernels share on the host: convolutions as matrix products, and boxes of tensors."""

from convprof.kernel.gemm.boxes import Box, Side, five
from convprof.kernel.gemm.claims import COUNTER_BYTES, can_claim, with_fixed_shares_among
from convprof.kernel.gemm.occupancy import blocks_per_sm, even_shares, fits_an_sm, overlapped, varied
from convprof.kernel.gemm.passes import Parts, Passes, filter_fields
from convprof.kernel.gemm.product import Axis, Product, Rows, alignment, stride_fields
from convprof.kernel.gemm.slices import adder, compile_adder, slices_bytes
from convprof.kernel.gemm.structs import Divisor, Fields, Wide, constants, initializer, packed, round_up
from convprof.kernel.gemm.tensor_cores import OPTIONS, fed_type, unmet_tensor_core_need

__all__ = [
    "COUNTER_BYTES",
    "OPTIONS",
    "Axis",
    "Box",
    "Divisor",
    "Fields",
    "Parts",
    "Passes",
    "Product",
    "Rows",
    "Side",
    "Wide",
    "adder",
    "alignment",
    "blocks_per_sm",
    "can_claim",
    "compile_adder",
    "constants",
    "even_shares",
    "fed_type",
    "filter_fields",
    "fits_an_sm",
    "five",
    "initializer",
    "overlapped",
    "packed",
    "round_up",
    "slices_bytes",
    "stride_fields",
    "unmet_tensor_core_need",
    "varied",
    "with_fixed_shares_among",
]
