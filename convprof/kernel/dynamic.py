"""One build for a range of shapes: a kernel is built and bound with symbols, and each shape then only fills them in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from convprof.backends.cuda.launcher import packed_launches, recorded
from convprof.kernel.contract import BUFFERS, Bound, Built, Operands, Tensor, Unsupported, offset_tensor
from convprof.kernel.programs import Program
from convprof.kernel.symbols import LARGEST, NotFixed, Symbols, exceeds, maximum, typical
from convprof.problems.mistakes import MAX_INTEGER
from convprof.problems.problem import ROLES, Axes, Problem, strides_of

_PER_AXIS = ("size", "filter", "stride", "dilation", "pad_before", "pad_after", "output_pad")
SHAPE_INPUTS = ("n", "c", "k", "groups", *(f"{name}{axis}" for name in _PER_AXIS for axis in range(3)))


@dataclass(frozen=True, slots=True)
class ShapeRange:
    """The shapes that differ from the problem's only where it is dynamic, and that keep to these multiples."""

    problem: Problem
    c_multiple: int = 1  # of a group's channels, or if there is a group for each channel, of the groups
    k_multiple: int = 1
    width_multiple: int = 1  # of the size of the innermost axis

    @property
    def is_empty(self) -> bool:
        """Whether it is known to hold no shape, as when a view has no room for one of the multiples."""
        try:
            symbolic_problem(self, Symbols())
        except Unsupported:
            return True
        return False


def per_axis_numbers(problem: Problem) -> tuple[Axes, ...]:
    """In the order of SHAPE_INPUTS, which is also that of an export's shape."""
    before, after = zip(*problem.pad, strict=True)
    return problem.size, problem.filter, problem.stride, problem.dilation, before, after, problem.output_pad


def shape_inputs(problem: Problem) -> dict[str, int]:
    """Its numbers, by their names in SHAPE_INPUTS."""
    found = {name: getattr(problem, name) for name in SHAPE_INPUTS[:4]}
    for name, values in zip(_PER_AXIS, per_axis_numbers(problem), strict=True):
        found |= {f"{name}{axis}": value for axis, value in enumerate(values)}
    return found


def symbolic_problem(shapes: ShapeRange, symbols: Symbols) -> Problem:
    """With a symbol for each number that may vary. The limits of `symbols` then hold only for shapes in the range."""
    problem, stated = shapes.problem, shape_inputs(shapes.problem)
    given = {name: symbols.input(name, value, -MAX_INTEGER - 1, MAX_INTEGER) for name, value in stated.items()}

    def varying(name: str, least: int = 1, multiple: int = 1) -> int:
        return maximum(given[name] // multiple, least) * multiple

    def per_axis(name: str, least: int = 1, innermost_multiple: int = 1) -> tuple[int, ...]:
        multiples = [1] * (problem.rank - 1) + [innermost_multiple]
        return tuple(varying(f"{name}{axis}", least, multiple) for axis, multiple in enumerate(multiples))

    # Lowering takes whole strides of output padding away from the padding at the end.
    pads = per_axis("pad_before", 0), per_axis("pad_after", 0 if problem.transposed else -max(problem.dilation))
    changes: dict[str, dict[str, Any]] = {
        "n": {"n": varying("n")},
        "size": {"size": per_axis("size", 1, shapes.width_multiple)},
        "filter": {"filter": per_axis("filter")},
        "stride": {"stride": per_axis("stride")},
        "pad": {"pad": tuple(zip(*pads, strict=True))},
    }
    if problem.transposed:
        changes["stride"]["output_pad"] = changes["pad"]["output_pad"] = per_axis("output_pad", 0)
    if problem.is_depthwise:
        groups = varying("groups", 1, shapes.c_multiple)
        counts = {name: groups * (stated[name] // problem.groups) for name in ("c", "k", "groups")}
    else:
        multiples = {"c": shapes.c_multiple, "k": shapes.k_multiple}
        counts = {name: varying(name, 1, problem.groups * multiple) for name, multiple in multiples.items()}
    changes["channels"] = counts
    symbolic = problem.varied(changes)
    for name, value in shape_inputs(symbolic).items():
        exceeds(given[name], value)
        exceeds(value, given[name])
    if any(exceeds(*limit) for limit in _limits(symbolic)):
        raise Unsupported("no shape is in its range")
    return symbolic


def _limits(problem: Problem) -> Iterable[tuple[int, int]]:
    """What every valid problem keeps to. The first of each pair is at most the second."""
    for out, extra, *steps in zip(problem.out_size, problem.output_pad, problem.stride, problem.dilation, strict=True):
        yield from ((1, out), (out, MAX_INTEGER), (extra + 1, maximum(*steps)))
    for tensor in "xy":
        view, (_, channels, *_, width) = problem.view_of(tensor), problem.shape(tensor)
        if view.channels:
            yield view.channel_offset + channels, view.channels
        if view.row_pitch:
            yield width * ((view.channels or channels) if problem.channels_last else 1), view.row_pitch


def typical_problem(problem: Problem) -> Problem:
    """With the typical value in place of each symbol."""
    fields: dict[str, Any] = {name: typical(getattr(problem, name)) for name in ("n", "c", "k", "groups")}
    fields |= {name: tuple(map(typical, getattr(problem, name))) for name in ("size", "filter", "stride")}
    return replace(problem, pad=tuple((typical(before), typical(after)) for before, after in problem.pad), **fields)


def symbolic_operands(plain: Problem, symbols: Symbols) -> Operands:
    def address(name: str) -> int:
        return symbols.input(name, 1, 1, LARGEST)

    found: dict[str, Any] = {name: address(name) for name in BUFFERS}
    for name, role in zip(("a", "b", "out"), ROLES[plain.op], strict=True):
        dtype = plain.out_dtype if name == "out" else plain.dtype
        found[name] = Tensor(address(name), plain.shape(role), plain.strides(role), dtype, "cuda")
        if plain.view_of(role).device_offset:
            found[f"{name}_offset"] = offset_tensor(address(f"{name}_offset"), "cuda")
    shape = found["out"].shape
    if plain.uses("residual"):
        dense = strides_of(shape, plain.channels_last)
        found["residual"] = Tensor(address("residual"), shape, dense, plain.out_dtype, "cuda")
    if plain.uses("bias"):
        found["bias"] = Tensor(address("bias"), shape[1:2], (1,), plain.bias_dtype, "cuda")
    if plain.filter_scale:
        found["scales"] = Tensor(address("scales"), (plain.k,), (1,), "fp32", "cuda")
    return Operands(**found, scalars={name: address(f"scalar{index}") for index, name in enumerate(plain.scalars)})


def traced(shapes: ShapeRange, build: Callable[[Problem], Built], bind: Callable[[Built, Operands], Bound]) -> Program:
    """Calls `build` and `bind` with symbols. Raises Unsupported if they need the value of one."""
    symbols = Symbols()
    try:
        with recorded() as recording:
            built = build(problem := symbolic_problem(shapes, symbols))
            bound = bind(built, symbolic_operands(problem, symbols))
        prepare, launch = (packed_launches(each) if each else [] for each in (bound.prepare, bound.launch))
        if prepare is None or launch is None or bound.collect:
            raise Unsupported("for a dynamic shape, a launch must be made of launcher and in_order alone")
        return Program.of(symbols, built, (prepare, launch), recording.tensor_maps)
    except NotFixed as cause:
        raise Unsupported(f"cannot take a dynamic shape: {cause}") from cause


@dataclass(frozen=True, slots=True)
class DynamicBuild:
    """The state of a `Built` that serves a range. A shape gets the first of the programs that takes it."""

    programs: tuple[Program, ...]
    chosen: Program
    shape: Mapping[str, int]

    @classmethod
    def built(cls, programs: Sequence[Program], plain: Problem) -> Built:
        """Raises Unsupported if the shape is beyond the limits of them all."""
        shape = shape_inputs(plain)
        for program in programs:
            if results := program.formula.results(shape):
                binaries = dict.fromkeys(binary for each in (program, *programs) for binary in each.binaries)
                sizes = results[program.workspace_bytes], results[program.prepared_bytes], program.shared_bytes
                return Built(cls(tuple(programs), program, shape), [*binaries], *sizes)
        raise Unsupported("this shape is beyond the limits of the dynamic build")

    def bind(self, operands: Operands) -> Bound:
        inputs = {name: tensor.pointer for name, tensor in operands.tensors().items()}
        inputs |= {name: getattr(operands, name) for name in BUFFERS}
        inputs |= {f"scalar{index}": word for index, word in enumerate(operands.scalar_words())}
        return self.chosen.bound({**self.shape, **inputs})
