"""One config of one kernel, built for a problem, and called on addresses."""

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from math import prod
from threading import RLock
from typing import Any

from convprof.api.arrays import ArrayLibrary, packed_strides
from convprof.api.views import OFFSETS, element_bytes, misalignment
from convprof.backends.cuda.launcher import PROBE_BYTES, Addresses, Patched, patched
from convprof.backends.device import Launch
from convprof.check.inputs import scalars_of
from convprof.forks import released_at_fork
from convprof.kernel.contract import (
    OFFSET_BYTES,
    SCALAR_STEP,
    Bound,
    Built,
    Kernel,
    Operands,
    Tensor,
    Unsupported,
    aligned,
    all_configs,
    require_workspace_within,
    scalar_word,
    scalars_from,
)
from convprof.kernel.dynamic import DynamicBuild
from convprof.kernel.programs import Program
from convprof.problems.problem import ROLES, Axes, Problem, strides_of
from convprof.store.case import Config

# As the user states the problem. Addresses are theirs, the workspace's, the prepared data's, and those of `extras`.
# The bits of the epilogue's scalars follow them, and are treated alike.
NAMES = ("x", "w", "y", "bias")
_EXTRAS = {"filter_scale": "scales", "input_offset": "a_offset"}  # those that `Operands` has under another name
_PEER_LOCK = released_at_fork(RLock())  # a library's one handle is given each caller's stream in turn


def _launches(bound: Bound) -> tuple[Launch | None, Launch | None]:
    return None if bound.collect else bound.launch, bound.prepare


class BuiltCase:
    """Raises Unsupported if the kernel declines. It holds no state of a call, so threads and plans may share it."""

    def __init__(
        self,
        kernel: Kernel,
        problem: Problem,
        config: Config,
        tuned: bool,
        most_workspace_bytes: int | None,
        library: ArrayLibrary,
        like: "BuiltCase | None" = None,
    ) -> None:
        """If `like` is the dynamic build of another shape in the problem's range, nothing is built."""
        self._patchable: set[Program] = like._patchable if like else set()  # which new shapes need not probe again
        self.kernel, self.problem, self.config, self.tuned, self.device = kernel, problem, config, tuned, library.device
        self._plain, self._most_workspace_bytes = problem.lowered(), most_workspace_bytes
        self._names = {name: problem.lowered_name(name) for name in "xwy"}
        self.written = ROLES[problem.op][2]
        self.shapes: dict[str, Axes] = {name: self._plain.shape(self._names[name]) for name in "xwy"}
        self.dtypes = {name: problem.out_dtype if name == self.written else problem.dtype for name in "xwy"}
        self.shapes["bias"], self.dtypes["bias"] = (problem.k,), problem.bias_dtype
        self.strides = {name: packed_strides(shape, problem.channels_last) for name, shape in self.shapes.items()}
        self.extras = self._describe_features()
        # Without the gaps of a view, which may be far larger. Neither binding nor preparing touches x or y.
        self.sizes = {name: prod(shape) * element_bytes(self.dtypes[name]) for name, shape in self.shapes.items()}
        self._launch: Patched | None = None
        self._prepare: Patched | None = None
        with self.device.made_current(library.current_stream()):
            if like and isinstance(like._built.state, DynamicBuild):
                self._built: Built = DynamicBuild.built(like._built.state.programs, self._plain)
            else:
                self._built = self.device.run(kernel.build, self._plain, config, self.device.target)
            require_workspace_within(self._built, most_workspace_bytes)
            self.workspace_bytes, self.prepared_bytes = self._built.workspace_bytes, self._built.prepared_bytes
            self._prepared_at = aligned(self.workspace_bytes)
            self.device.run(self._try_binding, library)

    def resized(self, problem: Problem, library: ArrayLibrary) -> "BuiltCase":
        """The same kernel and config for another shape in the range. Raises Unsupported if it does not take that."""
        if not isinstance(self._built.state, DynamicBuild):
            with self.device.made_current(0):
                offered = self.device.run(all_configs, self.kernel, problem, self.device.target, {})
            if self.config not in offered:
                raise Unsupported("it does not offer its config")
        return BuiltCase(self.kernel, problem, self.config, False, self._most_workspace_bytes, library, self)

    @property
    def preparation(self) -> Hashable:
        """Cases that differ only in their batch and size, and are equal in this, can share their prepared buffer."""
        return self._built.state.chosen if isinstance(self._built.state, DynamicBuild) else self

    def _describe_features(self) -> tuple[str, ...]:
        """Gives the names of the further tensors that the problem has, and notes what they and any views are like."""
        problem, extras = self.problem, dict[str, tuple[Axes, Axes, str]]()
        if problem.uses("residual"):
            extras["residual"] = self.shapes["y"], self.strides["y"], problem.out_dtype
        if problem.filter_scale:
            extras["filter_scale"] = (problem.k,), (1,), "fp32"
        if problem.statistics:
            extras["statistics"] = problem.statistics_shape, strides_of(problem.statistics_shape, False), "fp32"
        self.misalignments: dict[str, int] = {}
        for name, offset in OFFSETS.items() if problem.view else ():
            self.strides[name] = problem.strides(name)
            self.misalignments[name] = misalignment(problem, name, self.device.alignment)
            if problem.view_of(name).device_offset:
                extras[offset] = (1,), (1,), "int64"
        for name, described in extras.items():
            self.shapes[name], self.strides[name], self.dtypes[name] = described
        return tuple(extras)

    def _blanks(self, library: ArrayLibrary, given: Mapping[str, int]) -> tuple[list[Any], list[int], list[int]]:
        """Memory in place of every buffer whose address is not given, and the addresses and sizes of all."""
        sizes = {name: self.sizes[name] for name in NAMES}
        sizes |= {"workspace": self.workspace_bytes, "prepared": self.prepared_bytes}
        sizes |= {name: self.sizes[name] for name in self.extras}
        blanks = {name: library.scratch(size + 2 * PROBE_BYTES) for name, size in sizes.items() if name not in given}
        addresses = dict(given)
        for name, blank in blanks.items():
            start = library.address(blank)
            addresses[name] = start + -start % PROBE_BYTES + self.misalignments.get(name, 0)
        scalars = [*map(scalar_word, scalars_of(self.problem).values())]
        return [*blanks.values()], [addresses[name] for name in sizes] + scalars, [*sizes.values()] + [1] * len(scalars)

    def _try_binding(self, library: ArrayLibrary) -> None:
        """A kernel may decline as late as this."""
        _memory, addresses, sizes = self._blanks(library, {})
        first = self._bind(addresses)
        self.prepares = first.prepare is not None
        if self.device.target.kind == "cuda" and not first.collect:
            alignments = [self.device.alignment] * len(NAMES) + [aligned(1)] * 2
            alignments += [OFFSET_BYTES if name in OFFSETS.values() else self.device.alignment for name in self.extras]
            alignments += [SCALAR_STEP] * len(self.problem.scalars)
            buffers = [range(address, address + size) for address, size in zip(addresses, sizes, strict=True)]
            program = self._built.state.chosen if isinstance(self._built.state, DynamicBuild) else None
            self._launch, self._prepare = patched(
                _launches(first),
                lambda moved: _launches(self._bind(moved)),
                buffers,
                alignments,
                program not in self._patchable,
            )
            if program and self._launch and (self._prepare or not self.prepares):
                self._patchable.add(program)

    def empty(self, library: ArrayLibrary, name: str) -> Any:
        return library.empty(self.shapes[name], self.strides[name], self.dtypes[name])

    def call(
        self, library: ArrayLibrary, x: int, w: int, y: int, bias: int, prepared: int | None, stream: int, *extras: int
    ) -> None:
        """On the library's current stream, unless there is nothing to allocate. With no `prepared`, it prepares."""
        size = self._prepared_at + self.prepared_bytes if prepared is None else self.workspace_bytes
        if size:
            library.with_scratch(size, stream, self._call, x, w, y, bias, prepared, stream, extras)
        else:
            self._call(0, x, w, y, bias, prepared, stream, extras)

    def _call(
        self, scratch: int, x: int, w: int, y: int, bias: int, prepared: int | None, stream: int, extras: Addresses
    ) -> None:
        addresses = (x, w, y, bias, scratch, scratch + self._prepared_at if prepared is None else prepared, *extras)
        if prepared is None and self.prepares:
            self.device.run(self._prepare or self._bind_and_prepare, addresses, stream)
        self.device.run(self._launch or self._bind_and_launch, addresses, stream)

    def prepare(self, library: ArrayLibrary, constants: Mapping[str, int], prepared: int, stream: int) -> None:
        """Fills the buffer at `prepared` from the tensors at `constants`. `stream` is the library's current one."""
        if self.prepares:
            _memory, addresses, _ = self._blanks(library, {**constants, "prepared": prepared})
            self.device.run(self._prepare or self._bind_and_prepare, addresses, stream)

    def _bind_and_prepare(self, addresses: Addresses, stream: int) -> None:
        with self.device.made_current(stream):
            if prepare := self._bind(addresses).prepare:
                prepare(stream)

    def _bind_and_launch(self, addresses: Addresses, stream: int) -> None:
        with self.device.made_current(stream), _PEER_LOCK if self.kernel.traits.peer else nullcontext():
            bound = self._bind(addresses)
            bound.launch(stream)
            if bound.collect:
                bound.collect()

    def _tensor(self, name: str, address: int) -> Tensor:
        return Tensor(address, self.shapes[name], self.strides[name], self.dtypes[name], self.device.target.kind)

    def _bind(self, addresses: Addresses) -> Bound:
        own, (workspace, prepared, *more) = addresses[: len(NAMES)], addresses[len(NAMES) :]
        tensors = {name: self._tensor(name, address) for name, address in zip(NAMES, own, strict=True)}
        extras = {_EXTRAS.get(name, name): self._tensor(name, at) for name, at in zip(self.extras, more, strict=False)}
        scalars = scalars_from(self.problem.scalars, more[len(self.extras) :])
        a, b, out = (tensors[self._names[name]] for name in ROLES[self._plain.op])
        bias = tensors["bias"] if self.problem.uses("bias") else None
        return self.kernel.bind(self._built, Operands(a, b, out, workspace, prepared, bias, **extras, scalars=scalars))
