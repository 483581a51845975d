"""A kernel's launches as plain data, with a formula for all in them that depends on the shape or on an address."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

from convprof.backends.cuda.compilers import Binary
from convprof.backends.cuda.launcher import Gap, PackedLaunch, PackedStruct, in_order, launcher
from convprof.backends.device import Launch
from convprof.kernel.contract import Bound, Built, Unsupported
from convprof.kernel.formulas import Formula
from convprof.kernel.symbols import Symbols, exceeds
from convprof.kernel.tensor_maps import RECORDED_MAP_MARK, TENSOR_MAP_WORDS, TensorMapLayout, tensor_map

_LARGEST_GRID = (2**31 - 1, 65_535, 65_535)


@dataclass(frozen=True, slots=True)
class Step:
    """One launch. `shape`, the values of `gaps`, and the numbers of `tensor_maps` are places in the formula."""

    binary: Binary
    function: str
    shape: tuple[int, ...]  # the grid, the block and the dynamic shared bytes
    early: bool
    words: tuple[int, ...]  # of all the arguments
    argument_words: tuple[int, ...]  # where each starts
    pointer_words: tuple[int, ...]
    gaps: tuple[Gap, ...]
    tensor_maps: Mapping[int, TensorMapLayout]  # by their first word, which is the gap for their address
    shared_bytes: int

    @classmethod
    def of(cls, launch: PackedLaunch, layouts: Sequence[TensorMapLayout], formula: Formula) -> Self:
        """`layouts` are those of the recording."""
        words, maps = list(launch.words), {}
        for word in [word - 1 for word, value in enumerate(words) if value == RECORDED_MAP_MARK]:
            maps[word] = _with_numbers(layouts[words[word + 2]], formula.place)
            words[word + 1] = words[word + 2] = 0
        for word in {gap.offset // 8 for gap in launch.gaps if gap.size == 8}:
            words[word] = 0
        gaps = tuple(gap._replace(value=formula.place(gap.value)) for gap in launch.gaps)
        shape, starts = tuple(map(formula.place, launch.shape)), tuple(launch.argument_words)
        arguments = (tuple(words), starts, tuple(launch.pointer_words), gaps, maps)
        return cls(launch.function[0], launch.function[1], shape, launch.early, *arguments, int(launch.shape[-1]))

    def bound(self, results: Sequence[int]) -> Launch:
        content = bytearray(b"".join(word.to_bytes(8, "little") for word in self.words))
        for offset, size, place in self.gaps:
            content[offset : offset + size] = (results[place] % 256**size).to_bytes(size, "little")
        for word, layout in self.tensor_maps.items():
            address = int.from_bytes(content[8 * word : 8 * word + 8], "little")
            encoded = tensor_map(address, _with_numbers(layout, results.__getitem__))
            content[8 * word : 8 * (word + TENSOR_MAP_WORDS)] = encoded
        arguments = [
            PackedStruct(
                bytes(content[8 * start : 8 * end]),
                [8 * (word - start) for word in self.pointer_words if start <= word < end],
            )
            for start, end in pairwise([*self.argument_words, len(self.words)])
        ]
        shape = [results[place] for place in self.shape]
        return launcher(self.binary, self.function, shape[:3], shape[3:6], arguments, shape[6], self.early)


def _with_numbers(layout: TensorMapLayout, change: Callable[[int], int]) -> TensorMapLayout:
    names = ("extents", "strides_bytes", "box", "element_strides")
    changed: dict[str, Any] = {name: tuple(map(change, getattr(layout, name))) for name in names}
    changed["corners"] = layout.corners and tuple(tuple(map(change, each)) for each in layout.corners)
    return replace(layout, **changed)


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    """The formula's inputs are named after the numbers of a shape, the fields of `Operands`, and the scalars."""

    formula: Formula
    prepare: Sequence[Step]
    launch: Sequence[Step]
    workspace_bytes: int  # a place in the formula, as is the next
    prepared_bytes: int
    binaries: Sequence[Binary]  # as `build` gave them
    shared_bytes: int

    @classmethod
    def of(
        cls,
        symbols: Symbols,
        built: Built,
        stages: tuple[Sequence[PackedLaunch], Sequence[PackedLaunch]],
        layouts: Iterable[TensorMapLayout],
    ) -> Self:
        """`stages` has the launches of `prepare`, and then those of a call."""
        if not stages[1]:
            raise Unsupported("it launches nothing")
        grids = (zip(launch.shape, _LARGEST_GRID, strict=False) for stage in stages for launch in stage)
        if any(exceeds(blocks, most) for grid in grids for blocks, most in grid):
            raise Unsupported("its grid is too large")
        formula, listed = Formula(symbols), list(layouts)
        prepare, launch = ([Step.of(each, listed, formula) for each in stage] for stage in stages)
        sizes = formula.place(built.workspace_bytes), formula.place(built.prepared_bytes)
        return cls(formula, prepare, launch, *sizes, built.binaries, built.shared_bytes)

    @property
    def steps(self) -> list[Step]:
        return [*self.prepare, *self.launch]

    def bound(self, inputs: Mapping[str, int]) -> Bound:
        if (results := self.formula.results(inputs)) is None:
            raise Unsupported("an address is too large")
        prepare, launch = ([step.bound(results) for step in stage] for stage in (self.prepare, self.launch))
        return Bound(in_order(launch), in_order(prepare) if prepare else None)
