"""Whole numbers that are known only when a kernel is called, such as a dynamic batch, and arithmetic on them.

A `Symbol` stands in for an int, so a kernel's ordinary planning code works out formulas for its grids and arguments.
A comparison that holds for some values and not for others raises `NotFixed`. The functions at the end of this module
say such things without a branch, and each also takes plain ints.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from math import gcd, prod
from operator import add, floordiv, lshift, mul
from typing import Any, NamedTuple, cast

LARGEST = 2**62  # a formula refuses a value that reaches this, so that C can work in 64 bits
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": add,
    "multiply": mul,
    "divide": floordiv,
    "minimum": min,
    "maximum": max,
    "shift_left": lshift,
    "bit_length": lambda value, _: value.bit_length(),
}
FLOORS = {"divide": 1, "shift_left": 0}  # the least that the second operand may be

Terms = dict[tuple[int, ...], int]  # a polynomial: the factor of each product of atoms


class NotFixed(TypeError):
    """Code needed the value of the symbol that is its argument."""

    def __str__(self) -> str:
        return f"it needs a value that depends on {' and '.join(dict.fromkeys(_inputs(self.args[0])))}"


class Atom(NamedTuple):
    """An input, or an operation that no polynomial can express."""

    operation: str  # "input", or one of OPERATIONS
    operands: tuple[Any, ...]  # for an input, its name
    least: int
    most: int
    typical: int


@dataclass(eq=False)
class Symbols:
    """Those that may meet in one formula, and the limits that they must keep to."""

    atoms: list[Atom] = field(default_factory=list)
    limits: list[tuple[int, int]] = field(default_factory=list)  # the first of each is at most the second
    _places: dict[Hashable, int] = field(default_factory=dict)

    def input(self, name: str, typical: int, least: int, most: int) -> int:
        """Typed as an int, which is what it passes for."""
        return self.symbol_for(Atom("input", (name,), least, most, typical))

    def symbol_for(self, atom: Atom) -> int:
        if atom.least == atom.most:
            return atom.least
        place = self._places.setdefault((atom.operation, *map(key_of, atom.operands)), len(self.atoms))
        if place == len(self.atoms):
            self.atoms.append(atom)
        return self.polynomial({(place,): 1})

    def polynomial(self, terms: Terms) -> int:
        terms = {atoms: factor for atoms, factor in terms.items() if factor}
        return cast(int, Symbol(self, terms)) if any(terms) else terms.get((), 0)


class Symbol:
    __slots__ = ("symbols", "terms")

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms

    def __add__(self, other: Any) -> int:
        terms = dict(self.terms)
        for atoms, factor in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return self.symbols.polynomial(terms)

    def __mul__(self, other: Any) -> int:
        if not isinstance(other, Symbol):
            return self.symbols.polynomial({atoms: factor * _terms(other)[()] for atoms, factor in self.terms.items()})
        (atoms, factor), (others, other_factor) = self._as_product(), other._as_product()
        return self.symbols.polynomial({tuple(sorted(atoms + others)): factor * other_factor})

    __radd__, __rmul__ = __add__, __mul__

    def _as_product(self) -> tuple[tuple[int, ...], int]:
        """A sum becomes an atom, as multiplying sums out would give ever more terms."""
        if len(self.terms) == 1:
            return next(iter(self.terms.items()))
        factor = gcd(*self.terms.values())
        rest = self // factor
        (atoms,) = _terms(self.symbols.symbol_for(Atom("add", (rest, 0), *bounds(rest), typical(rest))))
        return atoms, factor

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: Any) -> int:
        return self + -cast(int, other)

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, divisor: Any) -> int:
        if isinstance(divisor, Symbol):
            (atoms, factor), (others, other_factor) = self._as_product(), divisor._as_product()
            if factor % other_factor or Counter(others) - Counter(atoms):
                return _operate("divide", self, divisor)
            return self.symbols.polynomial({(*(Counter(atoms) - Counter(others)).elements(),): factor // other_factor})
        whole = {atoms: factor // divisor for atoms, factor in self.terms.items() if not factor % divisor}
        rest = self.symbols.polynomial({atoms: factor for atoms, factor in self.terms.items() if atoms not in whole})
        return self.symbols.polynomial(whole) + _operate("divide", rest, divisor)

    def __rfloordiv__(self, dividend: int) -> int:
        return _operate("divide", dividend, self)

    def __mod__(self, divisor: Any) -> int:
        return self - cast(int, self // divisor * divisor)

    def __rmod__(self, dividend: int) -> int:
        return dividend - dividend // self * self

    def __truediv__(self, divisor: Any) -> "_Quotient":
        return _Quotient(self, divisor)

    def __rtruediv__(self, dividend: int) -> "_Quotient":
        return _Quotient(dividend, self)

    def __rlshift__(self, value: int) -> int:
        return _operate("shift_left", value, self)

    def __abs__(self) -> int:
        return maximum(cast(int, self), -self)

    def bit_length(self) -> int:
        return _operate("bit_length", maximum(cast(int, self), 0), 0)

    def __ge__(self, other: Any) -> bool:
        low, high = bounds(self - other) if isinstance(other, Symbol) else (end - other for end in bounds(self))
        if low < 0 <= high:
            raise NotFixed(self)
        return low >= 0

    def __gt__(self, other: int) -> bool:
        return self >= other + 1

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Symbol) and self >= other and self <= other

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        raise NotFixed(self)

    def __str__(self) -> str:
        return str(int(self))


class _Quotient(NamedTuple):
    """It can only be rounded up."""

    dividend: Any
    divisor: Any

    def __ceil__(self) -> int:
        return cast(int, (self.dividend + self.divisor - 1) // self.divisor)


def _terms(value: object) -> Terms:
    if isinstance(value, Symbol):
        return value.terms
    if not isinstance(value, int):
        raise TypeError(f"a symbol can be combined only with whole numbers, and not with {value!r}")
    return {(): value}


def key_of(value: object) -> Hashable:
    """Equal for symbols that are built alike."""
    return frozenset(value.terms.items()) if isinstance(value, Symbol) else value


def _inputs(value: object) -> Iterable[str]:
    if isinstance(value, str):
        yield value.rstrip("0123456789")
    if isinstance(value, Symbol):
        for atom in chain(*value.terms):
            yield from chain(*map(_inputs, value.symbols.atoms[atom].operands))


def _operate(operation: str, first: Any, second: Any) -> int:
    apply, symbol = OPERATIONS[operation], first if isinstance(first, Symbol) else second
    if not isinstance(symbol, Symbol):
        return apply(first, second)
    # Each operation is monotonic in each operand, given that a formula refuses a second one under its floor.
    floor = FLOORS.get(operation, -LARGEST)
    ends = [apply(one, max(floor, other)) for one in bounds(first) for other in bounds(second)]
    usual = apply(typical(first), max(floor, typical(second)))
    return symbol.symbols.symbol_for(Atom(operation, (first, second), min(ends), max(ends), usual))


def bounds(value: object) -> tuple[int, int]:
    """The least and the most that it can be, or wider than that."""
    if not isinstance(value, Symbol):
        return (_terms(value)[()],) * 2
    low = high = 0
    for atoms, factor in value.terms.items():
        ends = [factor]
        for atom in map(value.symbols.atoms.__getitem__, atoms):
            products = [end * each for end in ends for each in (atom.least, atom.most)]
            ends = [min(products), max(products)]
        low, high = low + ends[0], high + ends[-1]
    return max(low, -LARGEST), min(high, LARGEST)


def is_fixed(*values: object) -> bool:
    return Symbol not in map(type, values)


def typical(value: int) -> int:
    """At the shape that the problem states. It may guide a choice that changes only the speed."""
    if not isinstance(value, Symbol):
        return value
    atoms = value.symbols.atoms
    return sum(factor * prod(atoms[atom].typical for atom in each) for each, factor in value.terms.items())


def most(value: int) -> int:
    return bounds(value)[1] if isinstance(value, Symbol) else value


def always_equal(first: int, second: int) -> bool:
    return first == second if is_fixed(first, second) else _terms(first) == _terms(second)


def common_factor(*values: int) -> int:
    """The largest number that is known to divide them all."""
    try:
        return gcd(*values)
    except NotFixed:
        return gcd(*(factor for value in values for factor in _terms(value).values()))


def minimum(*values: int) -> int:
    return min(values) if is_fixed(*values) else reduce(lambda one, other: _extreme("minimum", one, other), values)


def maximum(*values: int) -> int:
    return max(values) if is_fixed(*values) else reduce(lambda one, other: _extreme("maximum", one, other), values)


def _extreme(operation: str, first: int, second: int) -> int:
    try:
        return OPERATIONS[operation](first, second)
    except NotFixed:
        return _operate(operation, first, second)


def exceeds(value: int, limit: int) -> bool:
    """If that is not known yet, the answer is no, and a call with a shape that does exceed it will be refused."""
    try:
        return value > limit
    except NotFixed:
        cast(Symbol, limit if is_fixed(value) else value).symbols.limits.append((value, limit))
        return False
