"""C structs that are defined once, in Python. That definition packs an argument, and also gives C++ its fields.

In C++, `struct Axis { FIELDS(Axis) ... };` declares the fields of the class `Axis`, and asserts that the compiler gives
the struct the size and the offsets that are used here to pack it.
"""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any, NamedTuple, Self, TypeVar, cast, get_args, get_origin, get_type_hints

from convprof.kernel import Operands, fitting, is_fixed, pack

from .given import number_text


@dataclass(frozen=True, slots=True)
class Scalar:
    name: str
    ctype: Any


@dataclass(frozen=True, slots=True)
class Pointer:
    """Declares a pointer slot: the C++ type that it points to, and the field of `Operands` that fills it."""

    pointee: str
    operand: str


_Value = TypeVar("_Value")


def _once(function: Callable[[type["Struct"]], _Value]) -> Callable[[type["Struct"]], _Value]:
    """`cache`, with a type that mypy takes for a class as the key."""
    return cast("Callable[[type[Struct]], _Value]", cache(function))


class _Field(NamedTuple):
    type_name: str
    ctype: Any
    plain: Callable[[Any], Any]  # gives a value as numbers in nested tuples
    extent: str = ""
    struct: "type[Struct] | None" = None
    operand: str | None = None


class Struct:
    """The base of a frozen dataclass whose fields are a C struct's, in order.

    A field is an `int`, an `I64`, a `U32`, a `FastDivisor`, another struct, `Annotated[Sequence[...], length]` of
    any of these, or `Annotated[int, Pointer(...)]`.
    """

    __slots__ = ()

    @classmethod
    def pointing_to(cls, operands: Operands, **others: object) -> Self:
        """With each pointer, in nested structs too, taken from the operand that it declares. An absent one is null."""
        for name, field in _fields(cls).items():
            if field.operand:
                others[name] = operands.address(field.operand)
            elif field.struct and name not in others:
                others[name] = field.struct.pointing_to(operands)
        return cls(**others)

    def plain(self) -> tuple[Any, ...]:
        return tuple(field.plain(getattr(self, name)) for name, field in _fields(type(self)).items())

    def packed(self) -> Any:
        """As an argument for `launcher`."""
        return pack(_ctype(type(self)), self.plain())

    def constant(self) -> str:
        """As a C++ expression, for a kernel that has its shape compiled in. A symbol in it becomes an extent."""
        return f"({type(self).__name__}{_initializer(_ctype(type(self)), self.plain())})"


def _initializer(ctype: Any, value: Any) -> str:
    if not isinstance(value, tuple):
        return number_text(value, ctype)
    members = (
        [each for _, each in ctype._fields_] if issubclass(ctype, ctypes.Structure) else [ctype._type_] * len(value)
    )
    return "{" + ", ".join(map(_initializer, members, value)) + "}"


_INT = Scalar("int", ctypes.c_int32)
I64 = Annotated[int, Scalar("i64", ctypes.c_int64)]
U32 = Annotated[int, Scalar("u32", ctypes.c_uint32)]


@dataclass(frozen=True, slots=True)
class Divisor(Struct):
    """A number, with the factor and the shift that divide any number under 2^31 by it."""

    value: int
    factor: U32
    shift: int

    @classmethod
    def of(cls, value: int) -> Self:
        shift = (value - 1).bit_length()
        return cls(value, 2**32 * ((1 << shift) - value) // value + 1, shift)


FastDivisor = Annotated[int, Divisor]  # an int in Python, and a Divisor in C++


@_once
def _fields(struct: type[Struct]) -> dict[str, _Field]:
    return {name: _field(hint) for name, hint in get_type_hints(struct, include_extras=True).items()}


def _field(hint: Any) -> _Field:
    base, note = get_args(hint) if get_origin(hint) is Annotated else (hint, _INT)
    if note is Divisor:
        return _field(Divisor)._replace(plain=lambda value: Divisor.of(value).plain())
    if isinstance(note, Pointer):
        return _Field(f"{note.pointee}*", ctypes.c_void_p, lambda address: address, operand=note.operand)
    if isinstance(note, int):
        each = _field(*get_args(base))
        return each._replace(ctype=each.ctype * note, plain=lambda all: (*map(each.plain, all),), extent=f"[{note}]")
    if issubclass(base, Struct):
        return _Field(base.__name__, _ctype(base), Struct.plain, struct=base)
    return _Field(note.name, note.ctype, partial(fitting, note.ctype))


@_once
def _ctype(struct: type[Struct]) -> type[ctypes.Structure]:
    layout = [(name, field.ctype) for name, field in _fields(struct).items()]
    return type(struct.__name__, (ctypes.Structure,), {"_fields_": layout})


@_once
def _macro(struct: type[Struct]) -> str:
    """The assertions are in a member function, as the struct is complete only there."""
    own, ctype, fields = struct.__name__, _ctype(struct), _fields(struct)
    lines = [f"#define FIELDS_OF_{own}"]
    lines += (f"{field.type_name} {name}{field.extent};" for name, field in fields.items())
    lines += ["__device__ static void assert_layout() {", f"static_assert(sizeof({own}) == {ctypes.sizeof(ctype)});"]
    lines += (f"static_assert(OFFSET_OF({own}, {name}) == {getattr(ctype, name).offset});" for name in fields)
    return " \\\n  ".join([*lines, "}\n"])


def structs_header(structs: Iterable[type[Struct]]) -> str:
    """The text of structs.cuh, which has the fields of these structs and of those inside them."""
    found = list(structs)
    for struct in found:
        found += {
            field.struct: None for field in _fields(struct).values() if field.struct and field.struct not in found
        }
    head = "#pragma once\n#define FIELDS(name) FIELDS_OF_##name\n"
    offset = "#define OFFSET_OF(type, field) (unsigned long long)__INTADDR__(&((type*)0)->field)\n"
    return "".join([head, offset, *map(_macro, dict.fromkeys(found))])


def constants(values: Mapping[str, int], macros: Mapping[str, object]) -> str:
    """The text of constants.cuh. The names of `values` are put in capitals, and a symbol becomes a macro."""
    lines = [f"constexpr int {name.upper()} = {int(value)};\n" for name, value in values.items() if is_fixed(value)]
    macros = {name.upper(): f"({number_text(value)})" for name, value in values.items() if not is_fixed(value)} | {
        **macros
    }
    return "".join([*lines, *(f"#define {name} {text}\n" for name, text in macros.items())])


@dataclass(frozen=True, slots=True)
class Strides(Struct):
    """Of a tensor, in elements, always with three spatial axes."""

    n: I64
    channel: I64
    axis: Annotated[Sequence[I64], 3]

    @classmethod
    def of(cls, strides: Sequence[int]) -> Self:
        n, channel, *spatial = strides
        return cls(n, channel, (*[0] * (3 - len(spatial)), *spatial))
