"""A built kernel's launches as plain data, with each address replaced by the operand that it points into."""

from dataclasses import dataclass
from threading import Lock

from convprof.backends.cuda.launcher import Addresses, Gap, Patched, packed_launches, patched, recorded
from convprof.backends.device import Launch
from convprof.check.inputs import scalars_of
from convprof.check.operands import layouts_of
from convprof.errors import InputError
from convprof.kernel.contract import (
    BUFFERS,
    OFFSET_BYTES,
    SCALAR_STEP,
    Built,
    Kernel,
    Operands,
    aligned,
    offset_tensor,
    scalar_word,
    scalars_from,
)
from convprof.kernel.dynamic import DynamicBuild
from convprof.kernel.programs import Program
from convprof.kernel.symbols import LARGEST, Symbols
from convprof.problems.problem import ROLES, Problem

# The members of the C struct of addresses, in order. Programs are compiled against it, so it may only grow at its end.
MEMBERS = ("x", "w", "y", "bias", "residual", "filter_scale", "x_offset", "y_offset", "workspace", "prepared")
_TENSOR_ALIGNMENTS = (16, aligned(1))  # the first that a kernel takes is asked of the caller
_ROOM_BYTES = 2**56  # between the made-up addresses
_MOST_BYTES = 10**12  # more than any GPU holds
_BINDING = Lock()  # the contract lets threads share `build`, but not `bind`


class NotExportable(Exception):
    """The message says why, as a phrase that follows the kernel's name."""


@dataclass(frozen=True, slots=True)
class Code:
    programs: tuple[Program, ...]  # a shape gets the first that takes it
    alignment: int  # of the tensors


def members_of(problem: Problem) -> dict[str, str]:
    """The member for each tensor of `Operands` that the problem has. Members name x and y as the user does."""
    plain, members = problem.lowered(), {}
    for operand, role in zip(("a", "b", "out"), ROLES[plain.op], strict=True):
        members[operand] = problem.lowered_name(role)
        if plain.view_of(role).device_offset:
            members[f"{operand}_offset"] = f"{members[operand]}_offset"
    others = {"bias": "bias", "residual": "residual", "scales": "filter_scale"}
    return members | {operand: others[operand] for operand in layouts_of(plain) if operand in others}


def require_exportable(problem: Problem) -> None:
    if problem.statistics:
        raise InputError(f"{problem.name}: a problem with statistics cannot be exported; add --set statistics=none")
    if (size := sum(layout.span_bytes for layout in layouts_of(problem.lowered()).values())) > _MOST_BYTES:
        raise InputError(f"{problem.name}: its tensors take {size / 1e12:,.1f} TB, and export's limit is 1 TB")


def record(kernel: Kernel, problem: Problem, built: Built) -> Code:
    if isinstance(built.state, DynamicBuild):
        code = Code(built.state.programs, _TENSOR_ALIGNMENTS[0])
    elif problem.dynamic:
        raise NotExportable("its build of a dynamic problem does not come from DynamicBuild.built")
    else:
        code = _by_probing(kernel, problem, built)
    for step in (step for program in code.programs for step in program.steps):
        if step.function not in (each.function for each in step.binary.resources):
            raise NotExportable(f'its binary has no function {step.function}: is it declared extern "C" __global__?')
    return code


def _by_probing(kernel: Kernel, problem: Problem, built: Built) -> Code:
    """Binds at made-up addresses, and then at others, to be sure that only the declared pointers depend on them."""
    layouts, members = layouts_of(problem.lowered()), members_of(problem)
    sizes = {name: layouts[name].span_bytes if name in layouts else OFFSET_BYTES for name in members}
    sizes |= {name: size for name in BUFFERS if (size := getattr(built, f"{name}_bytes"))}
    starts = [
        (index + 1) * _ROOM_BYTES + (layouts[name].first_byte if name in layouts else 0)
        for index, name in enumerate(sizes)
    ]
    scalars = {f"scalar{index}": scalar_word(value) for index, value in enumerate(scalars_of(problem).values())}
    sizes |= dict.fromkeys(scalars, 1)
    starts += scalars.values()
    buffers = [range(start, start + size) for start, size in zip(starts, sizes.values(), strict=True)]

    def bind(addresses: Addresses) -> tuple[Launch | None, Launch | None]:
        at = dict(zip(sizes, addresses, strict=True))
        tensors = {
            name: layouts[name].tensor(at[name], "cuda") if name in layouts else offset_tensor(at[name], "cuda")
            for name in members
        }
        values = scalars_from(problem.scalars, [at[name] for name in scalars])
        bound = kernel.bind(
            built, Operands(**tensors, workspace=at.get("workspace", 0), prepared=at.get("prepared", 0), scalars=values)
        )
        if bound.collect or any(each and packed_launches(each) is None for each in (bound.prepare, bound.launch)):
            raise NotExportable("its launch is not made of launcher and in_order alone")
        return bound.prepare, bound.launch

    with _BINDING, recorded() as recording:
        for alignment in _TENSOR_ALIGNMENTS:
            first = bind(starts)  # afresh, because probing rewrites its pointers
            steps = (
                dict.fromkeys(layouts, alignment)
                | dict.fromkeys(BUFFERS, aligned(1))
                | dict.fromkeys(scalars, SCALAR_STEP)
            )
            prepare, launch = patched(first, bind, buffers, [steps.get(name, OFFSET_BYTES) for name in sizes])
            if launch and (prepare or not first[0]):
                break
        else:
            raise NotExportable("its launch depends on an address that is not passed as a ctypes.c_void_p")
    symbols = Symbols()
    for stage in filter(None, (prepare, launch)):
        _open_gaps(stage, [symbols.input(name, 1, 1, LARGEST) for name in sizes])
    stages = (prepare.launches if prepare else (), launch.launches)
    return Code((Program.of(symbols, built, stages, recording.tensor_maps),), alignment)


def _open_gaps(stage: Patched, addresses: Addresses) -> None:
    for launch in stage.launches:
        slots = {
            word: addresses[buffer] + offset for words, word, buffer, offset in stage.slots if words is launch.words
        }
        if any(launch.words[word] for word in launch.pointer_words if word not in slots):
            raise NotExportable("it passes a pointer to memory that is neither an operand nor one of its two buffers")
        launch.gaps = [Gap(8 * word, 8, address) for word, address in slots.items()]
