"""Symbols as a list of instructions, which Python and the exported C code both run for each shape and call."""

from collections.abc import Hashable, Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

from convprof.kernel.symbols import FLOORS, LARGEST, OPERATIONS, Symbol, Symbols, key_of


class Instruction(NamedTuple):
    """Its operands are the places of earlier results, but for the number of a constant and the name of an input."""

    operation: str  # "constant", "input", "at_most", or one of OPERATIONS
    first: Any
    second: int = 0


class Formula:
    def __init__(self, symbols: Symbols) -> None:
        """It starts with the limits that the symbols have so far."""
        self._symbols = symbols
        self._places: dict[Instruction, int] = {}
        self._of_value: dict[Hashable, int] = {}
        for value, limit in symbols.limits:
            self._add("at_most", self.place(value), self.place(limit))

    @property
    def instructions(self) -> list[Instruction]:
        return list(self._places)

    def place(self, value: int) -> int:
        """Where this value is among the results. What it takes is added, if it is not there yet."""
        if not isinstance(value, Symbol):
            return self._add("constant", int(value))
        if (key := key_of(value)) not in self._of_value:
            products = (
                self._combined(
                    "multiply", [*map(self._atom, atoms), *[self.place(factor)] * (factor != 1 or not atoms)]
                )
                for atoms, factor in sorted(value.terms.items())
            )
            self._of_value[key] = self._combined("add", list(products))
        return self._of_value[key]

    def _atom(self, index: int) -> int:
        operation, operands, *_ = self._symbols.atoms[index]
        if operation == "input":
            return self._add(operation, *operands)
        places = [self.place(each) for each in operands]
        return places[0] if operation == "add" else self._add(operation, *places)

    def _combined(self, operation: str, places: list[int]) -> int:
        return reduce(lambda first, second: self._add(operation, first, second), places)

    def _add(self, *instruction: Any) -> int:
        return self._places.setdefault(Instruction(*instruction), len(self._places))

    def inputs_of(self, places: Iterable[int]) -> set[str]:
        """The names of those that these results depend on."""
        needed, names = set(places), set()
        for place, (operation, first, second) in reversed(list(enumerate(self._places))):
            if place in needed and operation == "input":
                names.add(first)
            elif place in needed and operation != "constant":
                needed |= {first, second}
        return names

    def results(self, inputs: Mapping[str, int]) -> list[int] | None:
        """None if the inputs are beyond a limit. One that is not given is 0."""
        values: list[int] = []
        for operation, first, second in self._places:
            if operation in ("constant", "input"):
                values.append(first if operation == "constant" else inputs.get(first, 0))
                continue
            first, second = values[first], values[second]
            if (operation == "at_most" and first > second) or second < FLOORS.get(operation, -LARGEST):
                return None
            values.append(0 if operation == "at_most" else OPERATIONS[operation](first, second))
            if abs(values[-1]) >= LARGEST:
                return None
        return values
