"""A formula gives what the same arithmetic gives on ints, and what is said of a symbol holds for every value."""

from math import ceil
from operator import add, floordiv, mod, mul, sub

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convprof.kernel import NotFixed, always_equal, bounds, common_factor, exceeds, maximum, minimum, typical
from convprof.kernel.formulas import Formula
from convprof.kernel.symbols import Symbols

RANGES = {"n": (1, 40), "size": (1, 300), "pad": (-3, 9)}


def dividing(operation):
    return lambda first, second: operation(first, maximum(1, second))


OPERATIONS = [add, sub, mul, minimum, maximum, *map(dividing, (floordiv, mod, lambda a, b: ceil(a / b)))]
OPERATIONS += [lambda a, b: abs(a).bit_length() + (1 << minimum(abs(b), 5))]
trees = st.recursive(
    st.sampled_from([*RANGES, *RANGES, -2, 0, 1, 2, 3, 8]),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=6,
)
points = st.fixed_dictionaries({name: st.integers(*ends) for name, ends in RANGES.items()})


def worked_out(tree, values):
    if isinstance(tree, tuple):
        return tree[0](worked_out(tree[1], values), worked_out(tree[2], values))
    return values.get(tree, tree)


def inputs(symbols, usual):
    return {name: symbols.input(name, usual[name], *ends) for name, ends in RANGES.items()}


@settings(max_examples=400)
@given(trees, points, points)
def test_a_symbol_agrees_with_plain_arithmetic(tree, usual, point):
    symbol, value = worked_out(tree, inputs(symbols := Symbols(), usual)), worked_out(tree, point)
    place = (formula := Formula(symbols)).place(symbol)
    assert formula.results(point)[place] == value
    assert typical(symbol) == worked_out(tree, usual)
    assert bounds(symbol)[0] <= value <= bounds(symbol)[1]
    assert value % (common_factor(symbol) or 1) == 0


def test_what_holds_for_every_value_is_known_and_the_rest_is_refused():
    n, size, _ = inputs(Symbols(), {"n": 1, "size": 1, "pad": 0}).values()
    assert always_equal((size + 2 - 3) // 1 + 1, size) and always_equal(8 * n * size // n, 8 * size)
    assert (n > 0, size == 0, common_factor(16, 24 * n * size)) == (True, False, 8)
    for needs_value in (lambda: n * size > 8, lambda: range(n * size), lambda: f"{n * size}"):
        with pytest.raises(NotFixed, match="depends on n and size"):
            needs_value()


def test_a_formula_refuses_inputs_beyond_a_limit_or_beyond_64_bits():
    n = (symbols := Symbols()).input("n", 1, 1, 2**31)
    assert not exceeds(n, 2**30)
    (formula := Formula(symbols)).place(n * n * n)
    assert [bool(formula.results({"n": each})) for each in (2**20, 2**21, 2**30 + 1)] == [True, False, False]
