"""The files of an export, from the variants of its problems."""

import json
import re
import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from convprof import __version__
from convprof.backends.cuda.compilers import Binary, nvrtc_version
from convprof.check.inputs import scalars_of
from convprof.check.numbers import encode
from convprof.check.operands import Layout, layouts_of
from convprof.errors import InputError
from convprof.export import samples
from convprof.export.choosing import Variant
from convprof.export.recording import MEMBERS, members_of
from convprof.kernel.contract import BUFFERS, OFFSET_BYTES
from convprof.kernel.dynamic import SHAPE_INPUTS, ShapeRange, per_axis_numbers, shape_inputs, symbolic_problem
from convprof.kernel.formulas import Formula, Instruction
from convprof.kernel.symbols import OPERATIONS, Symbols, exceeds
from convprof.problems.elements import ELEMENTS
from convprof.problems.epilogue import MOST_SCALARS
from convprof.problems.inline import to_inline
from convprof.problems.mistakes import shortened
from convprof.problems.problem import ROLES, Problem
from convprof.report.problems import labels_by_id
from convprof.report.rows import config_text

_LONGEST_NAME = 64
# NAME.h would hide one of these from every file that has the folder on its include path.
_SYSTEM_HEADERS = """alloca assert complex ctype cuda cuda_runtime endian errno features fenv float inttypes iso646
limits locale malloc math memory pthread sched setjmp signal stdalign stdarg stdatomic stdbit stdbool stdckdint stddef
stdint stdio stdlib stdnoreturn string strings tgmath threads time uchar unistd wchar wctype"""


def require_usable_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > _LONGEST_NAME:
        rule = f"a letter, and then letters, digits or _, {_LONGEST_NAME} at most"
        raise InputError(f"--name {shortened(name)}: it starts every C identifier, so it must be {rule}")
    if name in _SYSTEM_HEADERS.split():
        raise InputError(f"--name {name}: {name}.h would hide the system's header; choose another")


def file_templates(name: str) -> dict[str, str]:
    """The template of each file, by the file's name."""
    files = ("NAME.h", "NAME.c", "NAME_check.c", "CMakeLists.txt", "kernel.py")
    return {file.replace("NAME", name): f"{file}.jinja" for file in files}


class Lowering(NamedTuple):
    """Takes the caller's shape to the plain problem's, and refuses one that was not exported."""

    formula: Formula
    plain: dict[str, int]  # places in the formula, as are the next, by the names in SHAPE_INPUTS
    first_bytes: dict[str, int]  # where each operand's view starts


@dataclass(frozen=True)
class Entry:
    """One problem of an export. `prefix` starts the names of its functions."""

    prefix: str
    label: str
    problem: Problem
    variants: Sequence[Variant]

    @cached_property
    def plain(self) -> Problem:
        return self.problem.lowered()

    @cached_property
    def members(self) -> dict[str, str]:
        return members_of(self.problem)

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        return layouts_of(self.plain)

    @property
    def alignment(self) -> int:
        """The same on every GPU, so that a call that works on one works on all."""
        return max(variant.code.alignment for variant in self.variants)

    @property
    def prepare_reads(self) -> list[str]:
        programs = (program for each in self.variants for program in each.code.programs)
        read = (each.formula.inputs_of(gap.value for step in each.prepare for gap in step.gaps) for each in programs)
        used = {self.members.get(operand) for operand in chain(*read)}
        return [member for member in MEMBERS if member in used]

    @cached_property
    def lowering(self) -> Lowering:
        stated = symbolic_problem(ShapeRange(self.problem), symbols := Symbols())
        for _, after in stated.pad:
            exceeds(0, after)
        formula, plain = Formula(symbols), stated.lowered()
        first_bytes = {operand: formula.place(layout.first_byte) for operand, layout in layouts_of(plain).items()}
        return Lowering(
            formula, {name: formula.place(value) for name, value in shape_inputs(plain).items()}, first_bytes
        )

    @cached_property
    def checked(self) -> list[Problem]:
        """The shapes that the self-check runs."""

        def is_taken(problem: Problem) -> bool:
            if not self.lowering.formula.results(shape_inputs(problem)):
                return False
            shape = shape_inputs(problem.lowered())
            return all(any(each.formula.results(shape) for each in one.code.programs) for one in self.variants)

        return [self.problem, *filter(is_taken, samples.other_shapes(self.problem))]

    def rule(self, member: str) -> tuple[int, int, int]:
        """The alignment of its address, the place of the remainder or else -1, and whether `prepare` reads it."""
        operand = next((operand for operand, own in self.members.items() if own == member), None)
        if operand not in self.layouts:
            return OFFSET_BYTES if operand else 0, -1, int(member in self.prepare_reads)
        return self.alignment, self.lowering.first_bytes[operand], int(member in self.prepare_reads)

    def instruction_text(self, instruction: Instruction) -> str:
        operation, first, second = instruction
        if operation == "input" and first in SHAPE_INPUTS:
            first = f"AT_SHAPE + {SHAPE_INPUTS.index(first)}"
        elif operation == "input":
            is_address = first in self.members or first in BUFFERS
            first = f"AT_{self.members.get(first, first).upper()}" if is_address else f"AT_SCALARS + {first[-1]}"
        return f"{{{operation.upper()}, {second}, {first}}}"

    def meaning(self, member: str) -> str:
        gradients = () if self.problem.op == "fprop" else ("y", ROLES[self.problem.op][2])
        return f"the gradient of {member}, " * (member in gradients) + (
            "written" if member == self.members["out"] else "read"
        )


def entries_of(name: str, variants: Iterable[Variant]) -> list[Entry]:
    by_id: dict[str, list[Variant]] = {}
    for variant in variants:
        by_id.setdefault(variant.problem.id, []).append(variant)
    labels = labels_by_id((key, own[0].problem) for key, own in by_id.items())
    words = {key: "_".join(re.findall(r"[A-Za-z0-9]+", label[:_LONGEST_NAME])) for key, label in labels.items()}
    while clashes := {word for word, uses in Counter(words.values()).items() if uses > 1 or not word}:
        words = {key: f"{word or 'problem'}_{key[:8]}" if word in clashes else word for key, word in words.items()}
    return [Entry(f"{name}_{words[key]}", labels[key], own[0].problem, own) for key, own in by_id.items()]


def render(name: str, entries: Sequence[Entry]) -> dict[str, str]:
    """The text of each file, by its name."""
    environment = Environment(
        loader=PackageLoader("convprof.export"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "comment": _comment,
        "c_string": _c_string,
        "braces": _braces,
        "words": _words,
        "image": _image,
        "inline": to_inline,
        "config": config_text,
        "samples": samples.samples_of,
        "input_bits": lambda operand, dtype: encode(samples.values_of(operand, dtype), dtype),
        "layouts": layouts_of,
        "scalar_values": lambda problem: list(scalars_of(problem).values()),
        "shape": _shape,
    }
    variants = [variant for entry in entries for variant in entry.variants]
    steps = [step for variant in variants for step in variant.steps]
    facts = {
        "name": name,
        "entries": entries,
        "variants": variants,
        "steps": steps,
        "formulas": [entry.lowering.formula for entry in entries]
        + [each.formula for one in variants for each in one.code.programs],
        "binaries": {step.binary.key: step.binary for step in steps},
        "version": __version__,
        "nvrtc": nvrtc_version(),
        "MEMBERS": MEMBERS,
        "SHAPE_INPUTS": SHAPE_INPUTS,
        "OPERATIONS": OPERATIONS,
        "MOST_SCALARS": MOST_SCALARS,
        "ELEMENTS": ELEMENTS,
        "SEEDS": samples.SEEDS,
    }
    return {file: environment.get_template(each).render(facts) for file, each in file_templates(name).items()}


def _comment(text: str) -> str:
    """For a `//` comment. As quoted ASCII, it cannot end the line, join it to the next, or turn its direction."""
    return json.dumps(shortened(text, 1000))


def _c_string(text: str) -> str:
    plain = re.sub(rb"[^A-Za-z0-9_ -]", lambda found: b"\\%03o" % found[0][0], text.encode(errors="replace")[:1000])
    return f'"{plain.decode()}"'


def _braces(numbers: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, numbers)) or 0}}}"


def _shape(problem: Problem) -> str:
    """The initializer of a NAME_shape."""
    per_axis = map(_braces, per_axis_numbers(problem))
    return _braces([problem.rank, problem.n, problem.c, problem.k, problem.groups, *per_axis])


def _words(words: Sequence[int]) -> str:
    texts = [f"{word:#x}u," if word else "0," for word in words]
    return "\n  ".join("".join(texts[start : start + 8]) for start in range(0, len(texts), 8)) or "0"


def _image(binary: Binary) -> str:
    """As 64-bit words, which keeps it aligned, and compiles several times faster than bytes."""
    content = binary.path.read_bytes()
    return _words([word for (word,) in struct.iter_unpack("<Q", content + bytes(-len(content) % 8))])
