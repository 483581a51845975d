"""One convolution, fully stated, with the views of its tensors, and what follows from its fields."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any

from convprof.problems.elements import ELEMENTS
from convprof.problems.epilogue import SCALAR, USER, Epilogue


@dataclass(frozen=True, slots=True)
class View:
    channels: int | None = None  # of the wider tensor; None when it is no wider
    channel_offset: int = 0
    row_pitch: int | None = None  # elements from one row (the innermost spatial axis) to the next; None when dense
    device_offset: bool = False  # an int64 in device memory, a number of bytes, is added to the address at launch

    def stated(self) -> dict[str, Any]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name))}


@dataclass(frozen=True, slots=True)
class Views:
    """Of x and y, or of their gradients."""

    x: View = View()
    y: View = View()

    def stated(self) -> dict[str, Any]:
        return {name: stated for name in "xy" if (stated := getattr(self, name).stated())}


Axes = tuple[int, ...]

OPS = ("fprop", "dgrad", "wgrad")
TRANSPOSED_OPS = {"fprop": "dgrad", "dgrad": "fprop", "wgrad": "wgrad"}  # to a plain problem's op, and back
CHANNELS_LAST = ("nwc", "nhwc", "ndhwc")  # by rank
CHANNELS_FIRST = ("ncw", "nchw", "ncdhw")
FEATURES = ("epilogue", "view", "filter_scale", "scalars", "dynamic", "statistics")
STATISTICS = ("batch", "image")  # what each channel's sums run over
DYNAMIC_FIELDS = ("n", "size", "channels", "filter", "stride", "pad")
# The tensors that each op gets as a, b and out. A gradient goes by the name of its tensor.
ROLES = {"fprop": ("x", "w", "y"), "dgrad": ("y", "w", "x"), "wgrad": ("x", "y", "w")}


@dataclass(frozen=True)
class Problem:
    """Geometry is stated as for the forward pass. Fields are already valid and normalised."""

    n: int
    c: int
    k: int
    size: Axes
    filter: Axes
    stride: Axes
    dilation: Axes
    pad: tuple[tuple[int, int], ...]
    output_pad: Axes
    groups: int
    op: str
    transposed: bool
    dtype: str
    out_dtype: str
    layout: str
    name: str = field(default="", compare=False)
    count: int = field(default=1, compare=False)
    epilogue: Epilogue | None = None
    filter_scale: bool = False
    view: Views | None = None
    dynamic: tuple[str, ...] = ()  # of DYNAMIC_FIELDS and in their order: what may differ between calls of one build
    statistics: str | None = None  # one of STATISTICS

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def channels_last(self) -> bool:
        return self.layout in CHANNELS_LAST

    @property
    def is_depthwise(self) -> bool:
        """Whether there are several groups, and each has one input or one output channel."""
        return self.groups > 1 and self.groups in (self.c, self.k)

    @property
    def taps(self) -> int:
        return prod(self.filter)

    @property
    def span(self) -> Axes:
        """The extent of the dilated filter."""
        return tuple(map(span_of, self.filter, self.dilation))

    @cached_property
    def out_size(self) -> Axes:
        axes = zip(self.size, self.span, self.stride, self.pad, self.output_pad, strict=True)
        if self.transposed:
            return tuple((size - 1) * stride + span - sum(pad) + extra for size, span, stride, pad, extra in axes)
        return tuple((size + sum(pad) - span) // stride + 1 for size, span, stride, pad, _ in axes)

    def lowered(self) -> "Problem":
        """The equivalent plain problem, which is what kernels see."""
        if not self.transposed:
            return self
        # Output padding of a whole stride or more must not add outputs to the plain problem.
        pad = tuple(
            (before, after - extra // stride * stride)
            for (before, after), extra, stride in zip(self.pad, self.output_pad, self.stride, strict=True)
        )
        op = TRANSPOSED_OPS[self.op]
        swapped = replace(self, c=self.k, k=self.c, view=self.view and Views(self.view.y, self.view.x))
        if {"filter", "stride", "pad"} & {*self.dynamic}:  # these change the output's size, which becomes `size`
            swapped = replace(swapped, dynamic=in_dynamic_order({"size", *self.dynamic}))
        if "stride" in self.dynamic and max(self.dilation) > 1:
            swapped = replace(swapped, dynamic=in_dynamic_order({"pad", *swapped.dynamic}))
        return replace(swapped, size=self.out_size, pad=pad, output_pad=(0,) * self.rank, op=op, transposed=False)

    def lowered_name(self, tensor: str) -> str:
        """What the plain problem calls "x", "w" or "y", and the other way round. Transposing swaps x and y."""
        return {"x": "y", "y": "x"}.get(tensor, tensor) if self.transposed else tensor

    @property
    def features(self) -> tuple[str, ...]:
        """The fields in use that a kernel must opt in to."""
        return tuple(name for name in FEATURES if getattr(self, name))

    def uses(self, operand: str) -> bool:
        """Whether the epilogue reads "bias" or "residual"."""
        return bool(self.epilogue and self.epilogue.uses(operand))

    @property
    def calls_user(self) -> bool:
        """Whether the epilogue calls a user's own function."""
        return bool(self.epilogue and self.epilogue.expr and USER in self.epilogue.expr)

    @property
    def scalars(self) -> tuple[str, ...]:
        """The names of the epilogue's numbers that each call sets."""
        return self.epilogue.tree.scalars if self.epilogue and SCALAR in (self.epilogue.expr or "") else ()

    @property
    def bias_dtype(self) -> str:
        return "fp32" if ELEMENTS[self.out_dtype].is_integer else self.out_dtype

    @property
    def math_dtype(self) -> str:
        """The type in which the epilogue is computed, and filter scales are applied."""
        return "fp64" if self.dtype == "fp64" else "fp32"

    @property
    def statistics_shape(self) -> Axes:
        """Of the sums of the output and of its squares, as [image, power, channel]. A whole batch is one image."""
        plain = self.lowered()
        return self.n if self.statistics == "image" else 1, 2, plain.shape(ROLES[plain.op][2])[1]

    def view_of(self, tensor: str) -> View:
        view: View = getattr(self.view, tensor, View())
        return view

    def strides(self, tensor: str) -> Axes:
        """In elements, for the axes of `shape(tensor)`."""
        return strides_of(self.shape(tensor), self.channels_last, self.view_of(tensor))

    def shape(self, tensor: str) -> Axes:
        """The shape of "x", "w" or "y" of a plain problem, indexed as in PyTorch."""
        if tensor == "w":
            return (self.k, self.c // self.groups, *self.filter)
        return (self.n, self.c, *self.size) if tensor == "x" else (self.n, self.k, *self.out_size)

    @property
    def terms(self) -> int:
        """The length of the reduction, which is the GEMM's K: the most products in one output of a plain problem."""
        if self.op == "wgrad":
            return self.n * prod(self.out_size)
        return (self.c if self.op == "fprop" else self.k) // self.groups * self.taps

    @property
    def flops(self) -> int:
        plain = self.lowered()
        return 2 * plain.n * plain.k * (plain.c // plain.groups) * plain.taps * prod(plain.out_size)

    @property
    def bytes(self) -> int:
        """The least traffic: every output, and every input that some output needs, once."""
        plain = self.lowered()
        a, b, out = ROLES[plain.op]
        needed = {tensor: prod(plain.shape(tensor)) for tensor in "xwy"}
        if out != "x":
            axes = zip(plain.size, plain.out_size, plain.filter, plain.stride, plain.dilation, plain.pad, strict=True)
            needed["x"] = plain.n * plain.c * prod(_positions_read(*axis) for axis in axes)
        total = (needed[a] + needed[b]) * ELEMENTS[self.dtype].bytes
        total += needed[out] * ELEMENTS[self.out_dtype].bytes * (1 + self.uses("residual"))
        return total + self.uses("bias") * self.k * ELEMENTS[self.bias_dtype].bytes

    def stated(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as JSON values. Ids and stored runs rest on this form."""
        fields: dict[str, Any] = {"c": self.c, "k": self.k, "size": list(self.size), "filter": list(self.filter)}
        for name, default in default_fields(self.rank, self.dtype).items():
            if (value := getattr(self, name)) != default:
                fields[name] = _as_lists(value)
        fields.update((name, part.stated()) for name in ("epilogue", "view") if (part := getattr(self, name)))
        return fields | ({"dynamic": "+".join(self.dynamic)} if self.dynamic else {})

    @classmethod
    def from_stated(cls, fields: Mapping[str, Any], name: str = "", count: int = 1) -> "Problem":
        """The inverse of `stated`. It trusts its input; users' text goes through the readers."""
        given = {**default_fields(len(fields["size"]), fields.get("dtype", "fp16")), **fields}
        scalars = ("n", "c", "k", "groups", "op", "transposed", "filter_scale", "dtype", "out_dtype", "layout")
        known = {key: given[key] for key in (*scalars, "statistics")}
        known |= {key: tuple(given[key]) for key in ("size", "filter", "stride", "dilation", "output_pad")}
        return cls(
            **known,
            pad=tuple(map(tuple, given["pad"])),
            name=name,
            count=count,
            epilogue=Epilogue(**fields["epilogue"]) if "epilogue" in fields else None,
            view=Views(**{name: View(**view) for name, view in fields["view"].items()}) if "view" in fields else None,
            dynamic=in_dynamic_order(str(fields.get("dynamic")).split("+")),
        )

    @cached_property
    def id(self) -> str:
        text = json.dumps(self.stated(), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def range_id(self) -> str:
        """The same for problems that differ only where they are dynamic."""
        ones, groups = (1,) * self.rank, 2 if self.is_depthwise else self.groups
        c, k = (each // self.groups if self.is_depthwise else 2 for each in (self.c, self.k))
        blanks: dict[str, dict[str, Any]] = {name: {name: ones} for name in ("size", "filter", "stride")}
        blanks |= {"n": {"n": 1}, "channels": {"c": c * groups, "k": k * groups, "groups": groups}}
        blanks["pad"] = {"pad": ((0, 0),) * self.rank}
        blanks["pad"]["output_pad"] = blanks["stride"]["output_pad"] = (0,) * self.rank
        return self.varied(blanks).id

    def varied(self, changes: Mapping[str, Mapping[str, Any]]) -> "Problem":
        """`changes` has new values of fields for each of DYNAMIC_FIELDS. Only those of the dynamic ones are made."""
        return replace(self, **{name: each for field in self.dynamic for name, each in changes[field].items()})


def in_dynamic_order(names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in DYNAMIC_FIELDS if name in names)


def default_fields(rank: int, dtype: str) -> dict[str, Any]:
    """What the fields are when they are left out. That of `out_dtype` follows from `dtype`."""
    return {
        "n": 1,
        "stride": (1,) * rank,
        "dilation": (1,) * rank,
        "output_pad": (0,) * rank,
        "pad": ((0, 0),) * rank,
        "groups": 1,
        "op": "fprop",
        "transposed": False,
        "filter_scale": False,
        "statistics": None,
        "dtype": "fp16",
        "out_dtype": ELEMENTS[dtype].default_out,
        "layout": CHANNELS_LAST[rank - 1],
    }


def _as_lists(value: object) -> object:
    return list(map(_as_lists, value)) if isinstance(value, tuple) else value


def span_of(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1


def strides_of(shape: Axes, channels_last: bool, view: View | None = None) -> Axes:
    """In elements, for a shape that is indexed as in PyTorch."""
    view = view or View()
    _, channels, *outer, width = shape
    channels = view.channels or channels
    pixel = channels if channels_last else 1
    row = view.row_pitch or width * pixel
    spatial = (*(row * prod(outer[axis + 1 :]) for axis in range(len(outer))), pixel)
    image = row * prod(outer)
    return (image, 1, *spatial) if channels_last else (image * channels, image, *spatial)


def span_elements(shape: Axes, strides: Axes) -> int:
    """From a tensor's first element to its last, with both and any gaps."""
    return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def same_strides(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """The stride of an axis of length 1 does not matter."""
    return all(shape[axis] == 1 or first[axis] == second[axis] for axis in range(len(shape)))


def is_dense(shape: Sequence[int], strides: Sequence[int], channels_last: bool) -> bool:
    """Strides are in elements."""
    return same_strides(shape, strides, strides_of(tuple(shape), channels_last))


def is_channels_last(*tensors: tuple[Sequence[int], Sequence[int]]) -> bool:
    """Decided by the first pair of shape and strides that fits only one of the two layouts."""
    for shape, strides in tensors:
        last, first = is_dense(shape, strides, True), is_dense(shape, strides, False)
        if last != first:
            return last
        if not last:
            return strides[1] == 1 and shape[1] > 1
        if tuple(strides) == strides_of(tuple(shape), True) != strides_of(tuple(shape), False):
            return True
    return False


@lru_cache(maxsize=4096)
def _positions_read(size: int, out: int, taps: int, stride: int, dilation: int, pad: tuple[int, int]) -> int:
    """How many input positions of one axis are read by any tap."""
    total = 0
    counted_to: dict[int, int] = {}  # per remainder modulo the stride, in units of the stride
    for tap in range(taps):
        first, remainder = divmod(tap * dilation - pad[0], stride)
        start = max(first, counted_to.get(remainder, 0))
        stop = min(first + out, -((remainder - size) // stride))
        if stop > start:
            total += stop - start
            counted_to[remainder] = stop
    return total
