"""The descriptors of cuDNN's backend API. Its Python frontend has no names for a third of the knobs."""

import weakref
from collections.abc import Sequence
from ctypes import byref, c_bool, c_double, c_float, c_int, c_int64, c_void_p
from typing import Any

from .library import backend, call

# Each type of attribute, as its cudnnBackendAttributeType_t and its C type.
_HANDLE, _POINTER, _DESCRIPTOR = (0, c_void_p), (6, c_void_p), (15, c_void_p)
_BOOL, _INT, _FLOAT, _DOUBLE = (2, c_bool), (3, c_int64), (4, c_float), (5, c_double)
_DATA_TYPE, _CONV_MODE, _HEURISTIC_MODE, _KNOB, _NAN_MODE, _NOTE, _POINTWISE_MODE = (
    (number, c_int) for number in (1, 7, 8, 9, 10, 11, 14)
)


def _convolution(first: int) -> dict[str, tuple[int, Any]]:
    types = {"alpha": _FLOAT, "beta": _FLOAT} | dict.fromkeys(("convolution", "w", "x", "y"), _DESCRIPTOR)
    attributes = {name: (number, kind) for number, (name, kind) in enumerate(types.items(), first)}
    return attributes | {"alpha_fp64": (first, _DOUBLE), "beta_fp64": (first + 1, _DOUBLE)}


# Each kind of descriptor has its number, and the number and type of each attribute. All are from cudnn_graph.h.
_KINDS: dict[str, tuple[int, dict[str, tuple[int, Any]]]] = {
    "tensor": (
        17,
        {
            "alignment": (900, _INT),
            "dtype": (901, _DATA_TYPE),
            "shape": (902, _INT),
            "strides": (903, _INT),
            "uid": (906, _INT),
            "is_virtual": (907, _BOOL),
            "is_by_value": (908, _BOOL),
        },
    ),
    "convolution": (
        1,
        {
            "math": (100, _DATA_TYPE),
            "mode": (101, _CONV_MODE),
            "rank": (106, _INT),
            "dilation": (102, _INT),
            "stride": (103, _INT),
            "pad_after": (104, _INT),
            "pad_before": (105, _INT),
        },
    ),
    "fprop": (10, _convolution(700)),
    "dgrad": (12, _convolution(706)),
    "wgrad": (11, _convolution(712)),
    "function": (
        0,
        {
            "mode": (0, _POINTWISE_MODE),
            "math": (1, _DATA_TYPE),
            "nans": (2, _NAN_MODE),
            "upper_clip": (4, _DOUBLE),
            "swish_beta": (8, _DOUBLE),
        },
    ),
    "pointwise": (
        13,
        {
            "function": (750, _DESCRIPTOR),
            "x": (751, _DESCRIPTOR),
            "b": (752, _DESCRIPTOR),
            "y": (753, _DESCRIPTOR),
            "alpha1": (754, _FLOAT),
            "alpha2": (755, _FLOAT),
        },
    ),
    "graph": (15, {"handle": (800, _HANDLE), "operations": (801, _DESCRIPTOR), "engines": (802, _INT)}),
    "heuristics": (4, {"graph": (201, _DESCRIPTOR), "mode": (200, _HEURISTIC_MODE), "results": (202, _DESCRIPTOR)}),
    "engine": (
        2,
        {"graph": (1300, _DESCRIPTOR), "index": (1301, _INT), "knobs": (1302, _DESCRIPTOR), "notes": (1303, _NOTE)},
    ),
    "knob": (8, {"type": (1200, _KNOB), "most": (1201, _INT), "least": (1202, _INT), "step": (1203, _INT)}),
    "choice": (7, {"type": (600, _KNOB), "value": (601, _INT)}),
    "config": (3, {"engine": (300, _DESCRIPTOR), "choices": (302, _DESCRIPTOR), "workspace": (303, _INT)}),
    "plan": (5, {"handle": (400, _HANDLE), "config": (401, _DESCRIPTOR), "workspace": (402, _INT)}),
    "pack": (16, {"uids": (1000, _INT), "pointers": (1001, _POINTER), "workspace": (1003, _POINTER)}),
}
_MOST_VALUES = 64  # more than there are types of knob or of note


class Descriptor:
    """With attributes it is finalised, which raises CudnnError if cuDNN refuses them. With none, cuDNN fills it."""

    def __init__(self, kind: str, /, **attributes: Any) -> None:
        number, self._attributes = _KINDS[kind]
        self._kept = attributes  # cuDNN may point into the descriptors that this one is made of
        self._as_parameter_ = c_void_p()
        call("cudnnBackendCreateDescriptor", number, byref(self._as_parameter_))
        weakref.finalize(self, backend().cudnnBackendDestroyDescriptor, self._as_parameter_).atexit = False
        for name, given in attributes.items():
            attribute, (type_number, c_type) = self._attributes[name]
            if values := given if isinstance(given, Sequence) else [given]:
                array = (c_type * len(values))(*(getattr(each, "_as_parameter_", each) for each in values))
                call("cudnnBackendSetAttribute", self, attribute, type_number, c_int64(len(values)), array)
        if attributes:
            call("cudnnBackendFinalize", self)

    def number(self, name: str) -> int:
        return self._get(name, 1)[0]

    def numbers(self, name: str) -> list[int]:
        return self._get(name, _MOST_VALUES)

    def parts(self, name: str, kind: str, most: int | None = None) -> list["Descriptor"]:
        """The descriptors that an attribute holds."""
        parts = [Descriptor(kind) for _ in range(self._fill(name, None) if most is None else most)]
        for part in parts:
            part._kept = {"whole": self}
        array = (c_void_p * len(parts))(*(part._as_parameter_ for part in parts))
        return parts[: self._fill(name, array)] if parts else []

    def _get(self, name: str, most: int) -> list[int]:
        _, (_, c_type) = self._attributes[name]
        array = (c_type * most)()
        return list(array[: self._fill(name, array)])

    def _fill(self, name: str, array: Any) -> int:
        """How many values the attribute has."""
        attribute, (type_number, _) = self._attributes[name]
        count = c_int64()
        call("cudnnBackendGetAttribute", self, attribute, type_number, c_int64(len(array or ())), byref(count), array)
        return count.value
