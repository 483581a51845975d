"""Draws small problems that are awkward for a kernel, and lists the simpler neighbours of one that it fails."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, product
from math import prod
from random import Random
from typing import Any, NamedTuple

from convprof.errors import InputError
from convprof.problems.elements import ELEMENTS, INPUT_DTYPES
from convprof.problems.epilogue import ACTIVATIONS, Epilogue
from convprof.problems.inline import read_inline, read_overrides, to_inline
from convprof.problems.mistakes import Mistakes
from convprof.problems.problem import CHANNELS_FIRST, CHANNELS_LAST, OPS, TRANSPOSED_OPS, Problem, View, Views, span_of
from convprof.problems.sweeps import NameFilter, mentions_in

_TILES = (8, 16, 32, 64, 128)
_MUTATED_SHARE = 0.6
_MOST_PARENTS = 200
_CANDIDATES = 40  # for one draw, if the kernel accepts everything
_MOST_TRIES = 2000
_CHOOSY_TRIES = 20  # after these, new problems are scarce, and any will do
_MOST_LARGE_TRIES = 20
_WHOLE = View()
_STEPS_DOWN = (256, 128, 64, 32, 16, 8, 4, 3, 2, 1)


class _Axis(NamedTuple):
    """By its output, so that every value of every other field gives a valid axis, or nearly."""

    out: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    unread: int = 0  # inputs after the last window

    @property
    def size(self) -> int:
        reach = (self.out - 1) * self.stride + span_of(self.taps, self.dilation) + self.unread % self.stride
        return reach - self.before - self.after


@dataclass(frozen=True, slots=True)
class _Shape:
    """A problem in fields that can change one at a time. The defaults are the simplest values."""

    axes: tuple[_Axis, ...] = (_Axis(),)
    n: int = 1
    groups: int = 1
    c: int = 1  # of a group
    k: int = 1
    op: str = "fprop"  # of the plain problem
    dtype: str = "fp16"
    out_dtype: str | None = None
    channels_last: bool = True
    transposed: bool = False
    epilogue: Epilogue | None = None
    filter_scale: bool = False
    x_view: View = _WHOLE  # `channels` and `row_pitch` count what is added to the tensor's own
    y_view: View = _WHOLE
    dynamic: tuple[str, ...] = ()  # this and the next are never drawn, but an override may set them
    statistics: str | None = None

    def problem(self) -> Problem:
        """It may be invalid."""
        axes, rank = self.axes, len(self.axes)
        plain = Problem(
            n=self.n,
            c=self.c * self.groups,
            k=self.k * self.groups,
            size=tuple(axis.size for axis in axes),
            filter=tuple(axis.taps for axis in axes),
            stride=tuple(axis.stride for axis in axes),
            dilation=tuple(axis.dilation for axis in axes),
            pad=tuple((axis.before, axis.after) for axis in axes),
            output_pad=(0,) * rank,
            groups=self.groups,
            op=self.op,
            transposed=False,
            dtype=self.dtype,
            out_dtype=self.out_dtype or ELEMENTS[self.dtype].default_out,
            layout=(CHANNELS_LAST if self.channels_last else CHANNELS_FIRST)[rank - 1],
            epilogue=self.epilogue,
            filter_scale=self.filter_scale,
            dynamic=self.dynamic,
            statistics=self.statistics,
        )
        views = Views(_view(plain, "x", self.x_view), _view(plain, "y", self.y_view))
        plain = replace(plain, view=views if views != Views() else None)
        if not self.transposed:
            return plain
        return replace(
            plain,
            c=plain.k,
            k=plain.c,
            size=plain.out_size,
            output_pad=tuple(axis.unread % max(axis.stride, axis.dilation) for axis in axes),
            op=TRANSPOSED_OPS[self.op],
            transposed=True,
            view=plain.view and Views(views.y, views.x),
        )

    @classmethod
    def of(cls, problem: Problem) -> "_Shape":
        plain = problem.lowered()
        fields = zip(plain.out_size, plain.filter, plain.stride, plain.dilation, problem.pad, strict=True)
        bare = [_Axis(out, taps, stride, dilation, *pad) for out, taps, stride, dilation, pad in fields]
        return cls(
            tuple(axis._replace(unread=size - axis.size) for axis, size in zip(bare, plain.size, strict=True)),
            plain.n,
            plain.groups,
            plain.c // plain.groups,
            plain.k // plain.groups,
            plain.op,
            plain.dtype,
            None if plain.out_dtype == ELEMENTS[plain.dtype].default_out else plain.out_dtype,
            plain.channels_last,
            problem.transposed,
            plain.epilogue,
            plain.filter_scale,
            _added(plain, "x"),
            _added(plain, "y"),
            problem.dynamic,
            problem.statistics,
        )


def _view(plain: Problem, tensor: str, added: View) -> View:
    channels = plain.shape(tensor)[1] + (wider := added.channel_offset + (added.channels or 0))
    row = plain.shape(tensor)[-1] * (channels if plain.channels_last else 1)
    return replace(added, channels=channels if wider else None, row_pitch=added.row_pitch and row + added.row_pitch)


def _added(plain: Problem, tensor: str) -> View:
    view, shape = plain.view_of(tensor), plain.shape(tensor)
    row = shape[-1] * ((view.channels or shape[1]) if plain.channels_last else 1)
    channels = view.channels and view.channels - shape[1] - view.channel_offset
    return replace(view, channels=channels or None, row_pitch=(view.row_pitch and view.row_pitch - row) or None)


class Drawer:
    """The same seed gives the same problems, if the same ones are accepted."""

    def __init__(self, seed: int, overrides: Sequence[str], most_flops: float, most_elements: int) -> None:
        self._rng, self._overrides = Random(seed), overrides
        self._most_flops, self._most_elements = most_flops, most_elements
        # A kernel sees a transposed problem as another op, which is not the one that was asked for.
        self._may_transpose = all(each.key.field != "op" for each in read_overrides(overrides, Mistakes()))
        self._parents: list[_Shape] = []
        self._drawn: dict[str, set[tuple[object, ...]]] = {}  # with the combinations that each was the first to have
        self._covered: set[tuple[object, ...]] = set()
        self._declined = 0
        self._oddness = 0.0

    def accept(self, problem: Problem) -> None:
        """Draw more like this one. A kernel that declines nearly everything is then still well covered."""
        self._parents = [*self._parents[1 - _MOST_PARENTS :], _Shape.of(problem)]

    def decline(self, problem: Problem) -> None:
        """Its combinations of traits were not tried after all."""
        self._covered -= self._drawn[problem.id]
        self._declined += 1

    def draw(self) -> Problem | None:
        """A new problem, or None if no more can be found. Raises InputError if the overrides allow none at all."""
        refusal, found = None, []
        # The more a kernel declines, the likelier it is to decline what is new, so the fewer candidates there are.
        candidates = 1 + int((_CANDIDATES - 1) * (1 - self._declined / max(1, len(self._drawn))) ** 2)
        for attempt in range(_MOST_TRIES):
            if not (drawn := self._most_novel(candidates if attempt < _CHOOSY_TRIES else 1)):
                continue
            try:
                problem = self._rng.choice(_read(drawn, self._overrides))
            except InputError as error:
                refusal = error
                continue
            if problem.id not in self._drawn:
                found.append(problem)
                if self._excess(problem) <= 1 or len(found) == _MOST_LARGE_TRIES:  # the overrides may be large
                    break
        if not found:
            if refusal and not self._drawn:
                raise refusal
            return None
        smallest = min(found, key=self._excess)
        self._drawn[smallest.id] = set(_triples(smallest)) - self._covered
        self._covered |= self._drawn[smallest.id]
        return smallest

    def _most_novel(self, count: int) -> Problem | None:
        """Of this many candidates, the one with the most new combinations of traits. None if none is small enough."""
        drawn = (self._shape().problem() for _ in range(count))
        fitting = (each for each in drawn if min(each.size) > 0 and self._excess(each) <= 1)
        return max(fitting, key=lambda each: sum(one not in self._covered for one in _triples(each)), default=None)

    def _excess(self, problem: Problem) -> float:
        plain = problem.lowered()
        elements = sum(prod(plain.shape(tensor)) for tensor in "xwy")
        return max(problem.flops / self._most_flops, elements / self._most_elements)

    def _shape(self) -> _Shape:
        # Some draws are ordinary but for a field or two, and others are odd in most.
        rng, self._oddness = self._rng, self._rng.choice((0.15, 0.35, 0.6))
        makers = self._makers()
        if self._parents and rng.random() < _MUTATED_SHARE:
            self._oddness, shape = 0.7, rng.choice(self._parents)
            for _ in range(rng.randint(1, 4)):
                name = rng.choice([*makers, *["axis"] * len(makers)])
                shape = self._with_other_axis(shape) if name == "axis" else replace(shape, **{name: makers[name]()})
            return shape
        return _Shape(**{name: make() for name, make in makers.items()})

    def _makers(self) -> dict[str, Callable[[], Any]]:
        rng, either = self._rng, self._either
        return {
            "axes": self._axes,
            "n": lambda: either(rng.randint(1, 2), rng.choice((3, 5, 7, self._near_tile()))),
            "groups": lambda: either(1, rng.choice((2, 3, 4, 5, self._near_tile()))),
            "c": self._channels,
            "k": self._channels,
            "op": lambda: rng.choice(("fprop", *OPS)),
            "dtype": lambda: either(rng.choice(("fp16", "fp16", "bf16", "fp32", "tf32")), rng.choice(INPUT_DTYPES)),
            "out_dtype": lambda: either(None, rng.choice(INPUT_DTYPES), 0.3),
            "channels_last": lambda: rng.random() < 0.6,
            "transposed": lambda: either(False, self._may_transpose, 0.2),
            "epilogue": lambda: either(None, self._epilogue(), 0.4),
            "filter_scale": lambda: either(False, True, 0.15),
            "x_view": lambda: either(View(), self._view(), 0.15),
            "y_view": lambda: either(View(), self._view(), 0.15),
        }

    def _either(self, ordinary: Any, odd: Any, share: float = 1.0) -> Any:
        return odd if self._rng.random() < self._oddness * share else ordinary

    def _near_tile(self) -> int:
        return self._rng.choice(_TILES) * self._rng.choice((1, 1, 1, 2, 3)) + self._rng.choice((-1, 0, 0, 1, 1))

    def _channels(self) -> int:
        rng = self._rng
        ordinary = rng.choice((1, 4, 8, 8, 16, 32, 64, 8 * rng.randint(1, 20)))
        return int(
            self._either(ordinary, rng.choice((1, rng.randint(2, 7), rng.randint(9, 80), self._near_tile())), 1.5)
        )

    def _axes(self) -> tuple[_Axis, ...]:
        first, rank = self._axis(), self._rng.choice((1, 2, 2, 2, 2, 3))
        others = (self._either(first._replace(out=self._axis().out), self._axis(), 1.3) for _ in range(rank - 1))
        return (first, *others)

    def _axis(self) -> _Axis:
        rng, either = self._rng, self._either
        taps = either(rng.choice((1, 3, 3, 3)), rng.choice((2, 4, 5, 5, 7, rng.randint(6, 17))))
        stride, dilation = either(1, rng.choice((2, 2, 2, 3, 4, taps))), either(1, rng.choice((2, 2, 3, 5)), 0.7)
        span = span_of(taps, dilation)
        ends = (0, 0, 1, span // 2, span - 1, span, rng.randint(0, span + 2))
        uneven = rng.choice(((span - 1, 0), (span - 1, span - 1), *[(rng.choice(ends), rng.choice(ends))] * 4))
        before, after = either((rng.choice((0, span // 2, span // 2)),) * 2, uneven)
        out = either(rng.randint(1, 12), rng.choice((1, 2, rng.randint(13, 40), self._near_tile())))
        return _Axis(out, taps, stride, dilation, before, after, rng.randrange(max(stride, dilation)))

    def _with_other_axis(self, shape: _Shape) -> _Shape:
        """One field changes, on one axis or on all."""
        field, chosen = self._rng.choice(_Axis._fields), self._rng.randint(0, len(shape.axes))
        change = {field: getattr(self._axis(), field)}
        return _with_axes(shape, range(len(shape.axes)) if chosen == len(shape.axes) else [chosen], change)

    def _epilogue(self) -> Epilogue | None:
        choice = self._rng.choice
        made = Epilogue(
            choice((1.0, 1.0, 0.5)), choice((0.0, 1.0)), choice((True, False)), choice((None, *ACTIVATIONS))
        )
        return made if made != Epilogue() else None

    def _view(self) -> View:
        choice = self._rng.choice
        return View(choice((None, 1, 8)), choice((0, 3, 16)), choice((None, None, 1, 8)), choice((False, False, True)))


def _triples(problem: Problem) -> Iterator[tuple[object, ...]]:
    """Every three of the traits on which a kernel's code paths depend. Few bugs need more than three at once."""
    plain = problem.lowered()
    (before, after), c, k = plain.pad[-1], plain.c // plain.groups, plain.k // plain.groups
    extents = {"c": c, "k": k, "pixels": plain.n * prod(plain.out_size), "width": plain.out_size[-1]}
    traits = {
        **{name: getattr(plain, name) for name in ("op", "rank", "dtype", "channels_last", "features")},
        **{name: min(getattr(plain, name), 2) for name in ("n", "groups")},
        **{name: (size > 1, size > 32, min(size % 8, 2)) for name, size in extents.items()},
        "stride": (min(plain.stride[0], 3), plain.stride[-1] > 1),
        "dilation": max(plain.dilation) > 1,
        "filter": (plain.filter[-1] > 1, plain.filter[-1] % 2),
        "pad": (before > after, before < after, max(before, after) >= plain.span[-1]),
    }
    return combinations(traits.items(), 3)


def _read(problem: Problem, overrides: Sequence[str]) -> list[Problem]:
    """The problem with the overrides, as if a user had typed it. Raises InputError if it is invalid."""
    mistakes = Mistakes()
    entry, settings = read_inline(to_inline(problem), mistakes), read_overrides(overrides, mistakes)
    return [each for _, each in mentions_in([entry], settings, NameFilter((), ()), mistakes)]


def _with_axes(shape: _Shape, indices: Sequence[int], change: dict[str, int]) -> _Shape:
    axes = (axis._replace(**change) if index in indices else axis for index, axis in enumerate(shape.axes))
    return replace(shape, axes=tuple(axes))


def oddities(problem: Problem) -> frozenset[str]:
    """What sets a problem apart from the simplest, whatever its exact sizes."""
    shape, simplest = _Shape.of(problem), _Shape()
    found = {
        f"{name}={value}" for name in ("op", "dtype") if (value := getattr(shape, name)) != getattr(simplest, name)
    }
    found |= {name for name in _Shape.__slots__[1:] if getattr(shape, name) != getattr(simplest, name)}
    found |= {name for axis in shape.axes for name, value in axis._asdict().items() if value != getattr(_Axis(), name)}
    return frozenset(found)


def simpler(problem: Problem, overrides: Sequence[str], first: int) -> Iterator[tuple[int, Problem]]:
    """Valid problems that are a step simpler and meet the overrides, each with its step's number.

    The boldest steps have the lowest numbers. Those before `first` come last.
    """
    steps, weight, seen = list(enumerate(_steps(_Shape.of(problem)))), _weight(problem), {problem}
    for number, step in steps[first:] + steps[:first]:
        if (meant := step.problem()) not in seen and min(meant.size) > 0 and _weight(meant) < weight:
            seen.add(meant)
            with suppress(InputError):
                yield from ((number, each) for each in _read(meant, overrides) if each == meant)


def _weight(problem: Problem) -> tuple[int, int, int]:
    """Each step lowers it, so shrinking ends."""
    shape = _Shape.of(problem)
    numbers = [shape.n, shape.groups, shape.c, shape.k, *(axis.size + sum(axis[1:]) for axis in shape.axes)]
    return len(shape.axes), len(oddities(problem) - set(_Axis._fields)), sum(numbers) + len(to_inline(problem))


def _steps(shape: _Shape) -> Iterator[_Shape]:
    simplest, rank = _Shape(), len(shape.axes)
    for index in range(rank) if rank > 1 else ():
        yield replace(shape, axes=shape.axes[:index] + shape.axes[index + 1 :])
    for name in _Shape.__slots__[:0:-1]:
        yield replace(shape, **{name: getattr(simplest, name)})
    for c, k in product((shape.c, shape.c * shape.groups), (shape.k, shape.k * shape.groups)):
        yield replace(shape, groups=1, c=c, k=k)
    for index in range(rank):
        yield _with_axes(shape, [index], _Axis()._asdict())
    for name, plain in (("epilogue", Epilogue()), ("x_view", View()), ("y_view", View())):
        for part in type(plain).__dataclass_fields__ if (whole := getattr(shape, name)) else ():
            yield replace(shape, **{name: replace(whole, **{part: getattr(plain, part)})})
    for name in ("groups", "n", "c", "k"):
        changes: list[dict[str, Any]] = [{name: value} for value in _below(getattr(shape, name), 1)]
        yield from (replace(shape, **change) for change in changes)
    if shape.c == shape.k:
        yield from (replace(shape, c=value, k=value) for value in _below(shape.c, 1))
    for indices in [range(rank)] * (rank > 1) + [range(index, index + 1) for index in range(rank)]:
        yield from _axis_steps(shape, indices)


def _axis_steps(shape: _Shape, indices: range) -> Iterator[_Shape]:
    axis = shape.axes[indices[0]]
    for name, least in _Axis()._asdict().items():
        for value in _below(getattr(axis, name), least):
            yield _with_axes(shape, indices, {name: value})
            # A shorter reach may leave no room for the input, unless the padding goes too or the output grows.
            yield _with_axes(shape, indices, {name: value, "before": 0, "after": 0})
            lost = axis.size - axis._replace(**{name: value}).size
            more, unread = divmod(lost + axis.unread % (stride := value if name == "stride" else axis.stride), stride)
            yield _with_axes(shape, indices, {"out": axis.out + more, "unread": unread, name: value})
            yield _with_axes(shape, indices, {name: value, "before": max(0, axis.before - lost)})
            yield _with_axes(shape, indices, {name: value, "after": max(0, axis.after - lost)})
    for value in _below(min(axis.before, axis.after), 0):
        yield _with_axes(shape, indices, {"before": value, "after": value})


def _below(value: int, least: int) -> list[int]:
    """Smaller values, among them those with the same remainder by a tile."""
    values = {least, least + 1, least + 2, value // 2, *_TILES, *(value - step for step in _STEPS_DOWN)}
    return sorted(each for each in values if least <= each < value)
