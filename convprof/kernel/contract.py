"""The values that pass between the harness and a kernel, and which of a kernel's configs to try."""

import ctypes
import json
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain, groupby, islice
from math import inf
from numbers import Real
from operator import attrgetter
from typing import Any

from convprof.backends.cuda.compilers import Binary
from convprof.backends.cuda.launcher import PackedStruct
from convprof.backends.device import Launch
from convprof.backends.target import Target
from convprof.kernel.arguments import pack
from convprof.kernel.pins import matches, pinned_texts
from convprof.kernel.symbols import is_fixed
from convprof.problems.elements import ELEMENTS
from convprof.problems.problem import Axes, Problem
from convprof.store.case import Config, as_typed, config_key

_ALIGNMENT = 256
OFFSET_BYTES = 8  # a device offset is one int64
BUFFERS = ("workspace", "prepared")
# A scalar's bits are rewritten in a launch as an address is. Probes move them by steps that fp32 still shows.
SCALAR_STEP = 2**40


def aligned(size_bytes: int) -> int:
    """Where a buffer may start after one of this size."""
    return -(-size_bytes // _ALIGNMENT) * _ALIGNMENT


def scalar_word(value: float) -> int:
    """The bits of a scalar, which is passed as an fp64."""
    return int.from_bytes(struct.pack("d", value), "little")


def scalars_from(names: Sequence[str], words: Sequence[int]) -> dict[str, float]:
    return dict(zip(names, struct.unpack(f"{len(words)}d", struct.pack(f"{len(words)}Q", *words)), strict=True))


class Unsupported(Exception):
    """Raised by `build` or `bind` for a config that turns out not to take the problem."""


@dataclass(frozen=True, slots=True)
class Tensor:
    """Indexed as in PyTorch, `[n, c, *size]` or `[k, c/groups, *filter]`, with the layout in the strides."""

    pointer: int
    shape: Axes
    strides: Axes  # in elements
    dtype: str
    device: str  # "cpu" or "cuda"

    @property
    def numpy_name(self) -> str:
        return ELEMENTS[self.dtype].numpy_name if self.dtype in ELEMENTS else self.dtype


def offset_tensor(pointer: int, device: str) -> Tensor:
    return Tensor(pointer, (1,), (1,), "int64", device)


@dataclass(frozen=True, slots=True)
class Operands:
    a: Tensor  # fprop: x    dgrad: dy    wgrad: x
    b: Tensor  # fprop: w    dgrad: w     wgrad: dy
    out: Tensor  # fprop: y    dgrad: dx    wgrad: dw
    workspace: int = 0  # the address of `workspace_bytes`, which hold nothing from call to call
    prepared: int = 0  # the address of `prepared_bytes`, which `prepare` fills and `launch` reads
    bias: Tensor | None = None  # one value for each channel of out
    residual: Tensor | None = None  # dense, and shaped like out
    scales: Tensor | None = None  # fp32, one for each filter
    # One int64 each: the bytes to add to that operand's address, to be read on the device at every launch.
    a_offset: Tensor | None = None
    b_offset: Tensor | None = None
    out_offset: Tensor | None = None
    scalars: Mapping[str, float] = field(default_factory=dict, hash=False)  # of the epilogue, in the problem's order
    statistics: Tensor | None = None  # a second output: fp32, dense, and of the problem's `statistics_shape`

    def tensors(self) -> dict[str, Tensor]:
        """Those that are present, by name."""
        return {each.name: value for each in fields(self) if isinstance(value := getattr(self, each.name), Tensor)}

    def address(self, name: str) -> int:
        """Of one of the fields. It is null for an absent tensor."""
        value: Tensor | int | None = getattr(self, name)
        return value.pointer if isinstance(value, Tensor) else 0 if value is None else value

    def pointers(self, *names: str) -> bytes:
        """The addresses of these fields as a C struct."""
        return _as_pointers([*map(self.address, names)])

    def scalar_words(self) -> list[int]:
        return [scalar_word(each) if isinstance(each, float) else each for each in self.scalars.values()]

    def packed_scalars(self) -> bytes:
        """The scalars as a C array of doubles, which a plan or an export can rewrite for each call."""
        return _as_pointers(self.scalar_words())


def _as_pointers(words: Sequence[int]) -> bytes:
    packed = pack(ctypes.c_void_p * len(words), tuple(words))
    return packed if isinstance(packed, bytes) else PackedStruct(bytes(packed), range(0, 8 * len(words), 8))


@dataclass(frozen=True, slots=True)
class Built:
    state: Any = None  # whatever `bind` needs
    binaries: Sequence[Binary] = ()
    workspace_bytes: int = 0
    prepared_bytes: int = 0
    shared_bytes: int = 0  # dynamic shared memory, for `convprof build` to show

    def __post_init__(self) -> None:
        for name in ("workspace_bytes", "prepared_bytes", "shared_bytes"):
            if not is_fixed(size := getattr(self, name)):
                continue
            if not isinstance(size, Real) or not 0 <= float(size) < inf or size % 1:
                raise TypeError(f"{name} must be a whole number of bytes, not {size!r:.60}")
            object.__setattr__(self, name, int(float(size)))  # a NumPy number cannot be stored in a run
        if not all(isinstance(binary, Binary) for binary in self.binaries):
            raise TypeError("binaries must be a list of what compile_cuda or compile_library returned")


@dataclass(frozen=True, slots=True)
class Bound:
    launch: Launch
    prepare: Launch | None = None
    collect: Callable[[], None] | None = None  # copies a result that lies elsewhere into `out`; never timed


@dataclass(frozen=True, slots=True)
class KernelTraits:
    """What a kernel says of itself. Plain data, so that a process that never loads the kernel can know it."""

    name: str
    typed: str  # the `--kernel` argument that chooses it
    devices: tuple[str, ...]
    peer: bool
    missing: str | None  # what it lacks on this machine, and how to install that
    source_hash: str
    versions: Mapping[str, str]
    builds_on_device: bool
    builds_ahead: bool  # worth building in another process, before its turn
    slow_builds: bool = False  # no other kernel waits for them
    deterministic: bool = False  # equal inputs give equal bits, in every config
    by_group: bool = False  # a group such as `all` brought it in, and nobody asked for it by name
    slow_peer: bool = False
    unfused: bool = False  # it rounds to the output type after the convolution and each operation of an epilogue

    @property
    def group(self) -> str:
        """The smallest group of `--kernel` that holds it."""
        return "own" if not self.peer else "all" if self.slow_peer else "peers"


@dataclass(frozen=True, slots=True)
class Kernel:
    traits: KernelTraits
    features: tuple[str, ...]  # the problem fields that it has opted in to
    quick_configs: int | None  # the length of the short list; None for all
    configs: Callable[[Problem, Target], Sequence[Config] | str]
    build: Callable[[Problem, Config, Target], Built]
    bind: Callable[[Built, Operands], Bound]
    priority: int = 0  # a Python call with no winner tries the highest first
    is_isolated: bool = False  # it has modules of its own, so no other kernel's code may run beside its code
    more_configs: Callable[[Problem, Target], Iterable[Config]] | None = None  # listed only for a full search


@dataclass(frozen=True, slots=True)
class Choice:
    config: Config
    default: bool  # the kernel's own first choice
    point: tuple[int, ...] = ()  # which value of each pin it has. Each point of a sweep gets a search of its own
    is_further: bool = False  # from `more_configs`


def choose(
    kernel: Kernel, problem: Problem, target: Target, tune: str, pinned: Mapping[str, str]
) -> list[Choice] | str:
    """The configs for a plain problem, best guess first, or the reason for none."""
    if target.kind not in kernel.traits.devices:
        return f"runs on {kernel.traits.devices[0]}, and the device is {target.kind}"
    if kernel.traits.missing:
        return kernel.traits.missing
    # A peer is there to be compared with, and so may be built for the stated shape alone.
    taken = (*kernel.features, *["dynamic"] * kernel.traits.peer)
    if lacking := [feature for feature in problem.features if feature not in taken]:
        return (
            f"does not take {' or '.join(lacking)}; {'numpy' if target.kind == 'cpu' else 'direct'} takes this problem"
        )
    if kernel.traits.peer and problem.calls_user:
        return "is a peer, which cannot call a function of your own"
    offered = kernel.configs(problem, target)
    if isinstance(offered, str):
        return offered
    if offered is None or isinstance(offered, Mapping) or not all(isinstance(each, Mapping) for each in offered):
        raise TypeError("configs() must return a list of dicts, or a line saying why there are none")
    more = kernel.more_configs(problem, target) if tune == "full" and kernel.more_configs else ()
    # Through JSON, so that a config is the same whether it is fresh or comes back from a stored run.
    distinct = {config_key(dict(config)): json.loads(json.dumps(dict(config))) for config in chain(offered, more)}
    first_further = len({config_key(dict(config)) for config in offered})
    choices = [
        Choice(config, index == 0, is_further=index >= first_further) for index, config in enumerate(distinct.values())
    ]
    if not choices:
        return "offers no config for this problem"
    for key, text in pinned.items():
        if values := [choice.config[key] for choice in choices if key in choice.config]:
            texts, listed = pinned_texts(text, values), ", ".join(dict.fromkeys(map(as_typed, values)))
            choices = [
                replace(each, point=(*each.point, places[0]))
                for each in choices
                if key in each.config
                and (places := [place for place, one in enumerate(texts) if matches(each.config[key], one)])
            ]
            if not choices:
                return f"has no config with {key}={text} here; it offers {listed}"
    choices.sort(key=attrgetter("point"))
    most = {"off": 1, "quick": kernel.quick_configs, "full": None}[tune]
    return [choice for _, rivals in groupby(choices, attrgetter("point")) for choice in islice(rivals, most)]


def all_configs(kernel: Kernel, problem: Problem, target: Target, pinned: Mapping[str, str]) -> list[Config]:
    """Best guess first. It raises Unsupported if there are none."""
    choices = choose(kernel, problem.lowered(), target, "full", pinned)
    if isinstance(choices, str):
        raise Unsupported(choices)
    return [choice.config for choice in choices]


def require_deterministic(kernel: Kernel) -> None:
    if not kernel.traits.deterministic:
        raise Unsupported("it is not known to be deterministic")


def require_workspace_within(built: Built, most_bytes: int | None) -> None:
    if most_bytes is not None and built.workspace_bytes > most_bytes:
        raise Unsupported(f"needs {built.workspace_bytes:,} bytes of workspace, and the limit is {most_bytes:,}")
