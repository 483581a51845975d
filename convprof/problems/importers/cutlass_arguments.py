"""What cutlass_profiler's arguments mean. Its command lines and its result tables share their names."""

import re
from collections.abc import Callable, Mapping

from convprof.problems.expression import read_number
from convprof.problems.importers.findings import Fields, Skipped, fields_of
from convprof.problems.importers.padding import pad_reaching, span_of
from convprof.problems.mistakes import Mistake, shortened
from convprof.problems.problem import ROLES
from convprof.problems.values import read_integer

_STEPS = {"pad": 1, "stride": 1, "dilation": 1}
_COMMON = {"n": 1, "g": 1, "t": 3, "r": 3, "s": 3} | {f"{name}_{axis}": 1 for name in _STEPS for axis in "dhw"}
_DEFAULTS = {
    2: _COMMON | {"h": 16, "w": 16, "c": 64, "k": 64},
    3: _COMMON | {"d": 8, "h": 14, "w": 14, "c": 32, "k": 32},
}
INTEGERS = (*_DEFAULTS[3], "z", "p", "q")
_TENSORS = {"x": "activation", "w": "filter", "y": "output"}
TEXTS = (*_TENSORS.values(), "alpha", "beta", "conv_mode")

_DTYPES = {
    "f64": "fp64",
    "f32": "fp32",
    "tf32": "tf32",
    "f16": "fp16",
    "bf16": "bf16",
    "s8": "int8",
    "s32": "int32",
    "e4m3": "fp8_e4m3",
    "e5m2": "fp8_e5m2",
    "fe4m3": "fp8_e4m3",
    "fe5m2": "fp8_e5m2",
}
_TYPE_IN_NAME = re.compile(r"(?<![a-z0-9])(b?f16|[tc]?f32|f64|[su][48]|b1|e4m3|e5m2)(?![0-9])")
_OP_IN_NAME = re.compile("fprop|dgrad|wgrad")
# Names that leave the type out, because the instruction's letter says it.
_IMPLIED_TYPES = (
    (re.compile(r"(?<![a-z])h[0-9]*$"), "f16"),
    (re.compile(r"(?<![a-z])s$"), "f32"),
    (re.compile(r"(?<![a-z])s16816$"), "f16"),
)


def ops_in(kernel: str) -> list[str]:
    return _OP_IN_NAME.findall(kernel)


def problem_fields(
    arguments: Mapping[str, str], rank: int, op: str, kernel: str, note: Callable[[str], None]
) -> Fields:
    """`arguments` has one value for each, by lower-case name. `kernel` is a name or a pattern, or is empty."""
    numbers = _DEFAULTS[rank] | {name: _integer(name, arguments[name]) for name in INTEGERS if name in arguments}
    axes = tuple(zip("dhw", "trs", "zpq", strict=True))[-rank:]
    values: dict[str, object] = {
        **{name: numbers[name] for name in "nckg"},
        "size": [numbers[axis] for axis, _, _ in axes],
        "filter": [numbers[taps] for _, taps, _ in axes],
        **{name: [numbers[f"{name}_{axis}"] for axis, _, _ in axes] for name in ("stride", "dilation")},
        "pad": [_pad(numbers, *axis) for axis in axes],
        "op": op,
        **_types(arguments, op, kernel, note),
    }
    if arguments.get("conv_mode", "cross") not in ("cross", "cross_correlation"):
        note("read as cross-correlation: flipping the filter changes no shape")
    for name, plain in (("alpha", 1), ("beta", 0)):
        if name in arguments and _factor(name, arguments[name]) != plain:
            if op == "fprop":
                values[f"epilogue.{name}"] = arguments[name]
            else:
                note(f"ignored {name} for {op}: only fprop has an epilogue")
    return fields_of(values)


def _integer(name: str, text: str) -> int:
    try:
        return read_integer(text, 0 if name.startswith("pad") else 1)
    except Mistake as mistake:
        raise Mistake(f"{name}: {mistake}") from None


def _factor(name: str, text: str) -> float:
    try:
        return read_number(text)
    except Mistake as mistake:
        raise Mistake(f"{name}: {mistake}") from None


def _pad(numbers: Mapping[str, int], axis: str, taps: str, out: str) -> tuple[int, int]:
    before = numbers[f"pad_{axis}"]
    if out not in numbers:
        return before, before
    span = span_of(numbers[taps], numbers[f"dilation_{axis}"])
    return pad_reaching(numbers[out], numbers[axis], span, numbers[f"stride_{axis}"], before)


def _types(arguments: Mapping[str, str], op: str, kernel: str, note: Callable[[str], None]) -> dict[str, str | None]:
    tensors = [arguments.get(_TENSORS[role], "").replace("*", "").partition(":") for role in ROLES[op]]
    a, b, out = (element for element, _, _ in tensors)
    layouts = {layout for _, _, layout in tensors if layout}
    if len(layouts) > 1 or not layouts <= {"nhwc", "ndhwc", "nchw", "ncdhw"}:
        raise Skipped(f"no problem has the layout {shortened(' with '.join(sorted(layouts)))}")
    if a and b and a != b:
        raise Skipped(f"its inputs differ in type ({shortened(a)} and {shortened(b)})")
    element = a or b or _type_in(kernel)
    if not element:
        note("no input type is named, so it is fp16 unless --set dtype= says otherwise")
    for each in (element, out):
        if each and each not in _DTYPES:
            raise Skipped(f"no problem has the type {shortened(each)}")
    if element == "f32" and ("tensorop" in kernel or "tf32" in kernel or arguments.get("op_class") == "tensorop"):
        note("f32 on tensor cores is read as tf32")
        element = "tf32"
    if (element, out) == ("tf32", "f32"):
        out = ""  # they are stored alike
    return {"dtype": _DTYPES.get(element), "out_dtype": _DTYPES.get(out), "layout": min(layouts, default=None)}


def _type_in(kernel: str) -> str:
    """A kernel's name has the output's type before the op, and the inputs' after it."""
    before, *after = _OP_IN_NAME.split(kernel, maxsplit=1)
    for part in (*after, before):
        if found := _TYPE_IN_NAME.search(part):
            return found[1]
    return next((element for pattern, element in _IMPLIED_TYPES if after and pattern.search(before)), "")
