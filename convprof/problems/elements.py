"""Element types, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Element:
    name: str
    bytes: int
    numpy_name: str  # bfloat16 and the float8 names exist once ml_dtypes is imported
    precision_bits: int  # of the stored significand, with its hidden bit; 0 for integers
    min_exponent: int  # the smallest normal number is 2 ** min_exponent
    largest: float
    accumulator: str
    default_out: str

    @property
    def is_integer(self) -> bool:
        return self.precision_bits == 0

    @property
    def lowest(self) -> float:
        return 0.0 if self.name == "uint8" else -self.largest - self.is_integer

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to nearest."""
        return 0.0 if self.is_integer else 2.0**-self.precision_bits


ELEMENTS = {
    element.name: element
    for element in (
        Element("fp64", 8, "float64", 53, -1022, 1.7976931348623157e308, "fp64", "fp64"),
        Element("fp32", 4, "float32", 24, -126, 3.4028234663852886e38, "fp32", "fp32"),
        # Stored as fp32; a kernel may round it to 11 bits before multiplying.
        Element("tf32", 4, "float32", 24, -126, 3.4028234663852886e38, "fp32", "tf32"),
        Element("fp16", 2, "float16", 11, -14, 65504.0, "fp32", "fp16"),
        Element("bf16", 2, "bfloat16", 8, -126, 3.3895313892515355e38, "fp32", "bf16"),
        Element("fp8_e4m3", 1, "float8_e4m3fn", 4, -6, 448.0, "fp32", "fp16"),
        Element("fp8_e5m2", 1, "float8_e5m2", 3, -14, 57344.0, "fp32", "fp16"),
        Element("int8", 1, "int8", 0, 0, 127.0, "int32", "int32"),
        Element("uint8", 1, "uint8", 0, 0, 255.0, "int32", "int32"),
        Element("int32", 4, "int32", 0, 0, 2147483647.0, "int32", "int32"),
    )
}

INPUT_DTYPES = tuple(name for name in ELEMENTS if name not in ("uint8", "int32"))
