"""The one way in which the built-in kernels choose, build and bind their configs.

A method is a `Plan` class and a `.cu` file. The class lists the plans that are worth trying for a problem, estimates
the time of each, and says how its function is compiled and launched. A `Family` of methods does all the rest, and its
`configs`, `build` and `bind` are those of the kernel contract.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from math import ceil
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from convprof.kernel import (
    Binary,
    Bound,
    Built,
    Config,
    DynamicBuild,
    Launch,
    Operands,
    Problem,
    Program,
    ShapeRange,
    Target,
    Unsupported,
    bind_scaled,
    build_scaled,
    compile_cuda,
    exceeds,
    in_order,
    launcher,
    maximum,
    traced,
    typical_problem,
)

from .boxes import Box
from .gemm import Filters, GemmShape
from .given import Given, giving
from .hardware import Hardware
from .patches import operands_for
from .ranges import ranges_of
from .structs import Pointer, Struct, structs_header

Arguments = Sequence[Struct | bytes]
_Compiler = Callable[..., Binary]

_OPTIONS = ("-default-device",)  # NVRTC otherwise takes a generic lambda for host code
_REPEAT_PENALTY = 1.03


@dataclass(frozen=True, slots=True)
class Outputs(Struct):
    """The pointers of the epilogue in destination.cuh."""

    out: Annotated[int, Pointer("Out", "out")]
    bias: Annotated[int, Pointer("const Bias", "bias")]
    residual: Annotated[int, Pointer("const Out", "residual")]
    offset: Annotated[int, Pointer("const i64", "out_offset")]


_SHARED_STRUCTS = (GemmShape, Filters, Box, Outputs)  # which the headers in this folder define


class DeviceFunction(ABC):
    """One `__global__` function of a call: how it is compiled, and how it is launched."""

    @property
    @abstractmethod
    def source(self) -> Path: ...

    @property
    @abstractmethod
    def function(self) -> str: ...

    @property
    @abstractmethod
    def structs(self) -> Sequence[type[Struct]]:
        """Those that its source defines with FIELDS."""

    @abstractmethod
    def headers(self) -> dict[str, str]:
        """The text of the other generated headers, by name."""

    @property
    @abstractmethod
    def grid(self) -> int | tuple[int, ...]: ...

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @abstractmethod
    def arguments(self, operands: Operands) -> Arguments: ...

    @property
    def shared_bytes(self) -> int:
        return 0

    @property
    def workspace_bytes(self) -> int:
        return 0

    @property
    def prepared_bytes(self) -> int:
        return 0

    @property
    def starts_early(self) -> bool:
        """Whether it calls `wait_for_last_kernel`, and so may be launched while the kernel before it drains."""
        return True

    @property
    def scalars(self) -> int:
        """How many of the epilogue's scalars it is given. It is 0 unless it applies the epilogue."""
        return 0

    def passed_on(self, operands: Operands) -> Operands:
        """The operands of the functions after it. One that copies an input puts the copy in its place."""
        return operands


@dataclass(frozen=True)
class Plan(DeviceFunction):
    """One config of one method, for one problem. The fields that a subclass adds are the config, with those of a
    nested dataclass taken one by one.
    """

    problem: Problem
    hardware: Hardware

    ops: ClassVar[Sequence[str]] = ("fprop", "dgrad", "wgrad")  # that the method takes
    dynamic_fields: ClassVar[Sequence[str]] = ()  # that may be symbols in its problem

    @classmethod
    def takes(cls, problem: Problem) -> bool:
        return problem.op in cls.ops and set(problem.dynamic) <= set(cls.dynamic_fields)

    def takes_range(self) -> bool:
        """For a dynamic problem: whether this plan is right for every shape. It is asked with and without symbols."""
        return True

    @cached_property
    def usual(self) -> Self:
        """The same plan for the typical shape, to guide choices that change only the speed."""
        return replace(self, problem=typical_problem(self.problem)) if self.problem.dynamic else self

    @property
    def scalars(self) -> int:
        return len(self.problem.scalars)

    @classmethod
    @abstractmethod
    def candidates(cls, problem: Problem, hardware: Hardware) -> Iterable[Self]:
        """The plans that fit the hardware. There are none for a problem that this method does not take."""

    @abstractmethod
    def estimate_clocks(self) -> float: ...

    @classmethod
    def serves(cls, problem: Problem, config: Config) -> bool:
        """Whether a config of its family belongs to this method."""
        return problem.op in cls.ops

    @classmethod
    def pinnable(cls, problem: Problem, hardware: Hardware, ranked: Sequence[Self]) -> Iterable[Self]:
        """More plans, which follow the ranked ones so that `--config` can reach them."""
        return ()

    @property
    def variants(self) -> Sequence[Self]:
        """More plans to rank, if this one is among the best."""
        return ()

    @property
    def kind(self) -> Hashable:
        """A model errs alike on the plans of one kind, so each ranks a little later for every faster one of those."""
        return self

    @property
    def equivalent(self) -> Hashable:
        """Of the plans that are equal in this, only the fastest is offered."""
        return self

    @property
    def preparing(self) -> Sequence[DeviceFunction]:
        """The functions of `prepare`."""
        return ()

    @property
    def before(self) -> Sequence[DeviceFunction]:
        """The functions that each call launches before this plan's own."""
        return ()

    @property
    def after(self) -> Sequence[DeviceFunction]:
        return ()

    def values_of(self, *names: str) -> dict[str, int]:
        """These attributes by name, for the generated constants."""
        return {name: getattr(self, name) for name in names}

    @cached_property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = {}
        for each in fields(self)[2:]:
            value: Any = getattr(self, each.name)
            config |= asdict(value) if is_dataclass(value) and not isinstance(value, type) else {each.name: value}
        return config

    def has(self, values: Config) -> bool:
        return all(self.config.get(key) == value for key, value in values.items())

    @classmethod
    def from_config(cls, problem: Problem, hardware: Hardware, config: Config) -> Self:
        def values(wanted: Sequence[Any]) -> dict[str, Any]:
            kinds = {each.name: each.type for each in wanted if isinstance(each.type, type) and is_dataclass(each.type)}
            nested = {name: kind(**values(fields(kind))) for name, kind in kinds.items()}
            given = {each.name: config[each.name] for each in wanted if each.name in config}
            return nested | {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}

        return cls(problem, hardware, **values(fields(cls)[2:]))


class OccupancyPlan(Plan):
    """A plan whose blocks share an SM, as far as their registers and shared memory allow."""

    @property
    @abstractmethod
    def grid(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """How many registers a thread is likely to need."""

    @cached_property
    def blocks_per_sm(self) -> int:
        return self.hardware.blocks_per_sm(self.threads, self.registers, self.shared_bytes)

    def can_launch(self) -> bool:
        return self.hardware.fits_an_sm(self.threads, self.registers, self.shared_bytes) and not exceeds(
            self.grid, 2**31 - 1
        )


@dataclass(frozen=True)
class _Call:
    """The state of a `Built`."""

    hardware: Hardware
    restated: Problem | None
    prepare: Sequence[tuple[DeviceFunction, Binary, Given]]
    launch: Sequence[tuple[DeviceFunction, Binary, Given]]


@dataclass(frozen=True)
class Family:
    """The methods of one built-in kernel."""

    methods: Sequence[type[Plan]]
    refusal: Callable[[Problem, Target], str | None]  # why no method takes a problem, if that is known at once
    if_nothing_fits: str
    quick_configs: int
    most_configs: int | None = None
    most_of_each_method: int = 0  # that are offered even if they are not among those, so that `--config` can pin one
    restate: Callable[[Problem], Problem] = lambda problem: problem  # as an easier one that has the same memory
    always_tried: Sequence[Config] = ()  # a quick search has a plan with the values of each, if there is one
    # A dynamic problem's parts that are to have code of their own, the stated shape's first. Each is less dynamic.
    narrowed: Callable[[Problem], Sequence[Problem]] = lambda problem: ()
    mixes_configs: bool = False  # a range of shapes that a config does not take may get another config

    @cached_property
    def configs(self) -> Callable[[Problem, Target], Sequence[Config] | str]:
        return lru_cache(maxsize=64)(self._configs)

    def _configs(self, problem: Problem, target: Target) -> Sequence[Config] | str:
        problem = self.restate(problem)
        if refusal := self.refusal(problem, target):
            return refusal
        if not problem.dynamic:
            return [plan.config for plan in self.ranked(problem, Hardware.of(target))] or self.if_nothing_fits
        parts = (*self.narrowed(problem)[:1], problem)
        found = [each for part in parts for each in self._offered(part, target)]
        return found or f"has no config with dynamic={'+'.join(problem.dynamic)} here"

    def _offered(self, problem: Problem, target: Target) -> Iterator[Config]:
        """The configs for a dynamic problem. Where others can take the rest, they need take only the stated range."""
        ranges = [each for each in ranges_of(problem) if each.problem == problem or not self.mixes_configs]
        for plan in self.ranked(problem, Hardware.of(target)):
            if all(self._takes(each, plan.config, target) for each in ranges):
                yield plan.config

    def ranked(self, problem: Problem, hardware: Hardware) -> list[Plan]:
        """The plans that are offered, from the one that is likely to be the fastest."""
        methods = [method for method in self.methods if method.takes(problem)]
        candidates = (plan for method in methods for plan in method.candidates(problem, hardware))
        scored = _scored(plan for plan in candidates if not problem.dynamic or plan.takes_range())
        best = dict(scored[: self.most_configs])
        best |= (scored[index] for index in self._always_tried([plan for plan, _ in scored]))
        for method in methods:
            best |= [each for each in scored if type(each[0]) is method][: self.most_of_each_method]
        best |= {variant: variant.estimate_clocks() for plan in best for variant in plan.variants}
        plans = sorted(best, key=best.__getitem__)
        for method in () if problem.dynamic else methods:
            own = [plan for plan in plans if type(plan) is method]
            plans += [plan for plan in method.pinnable(problem, hardware, own) if plan not in best]
        needed = self._always_tried(plans)
        quick = sorted(range(len(plans)), key=lambda index: index not in needed)[: self.quick_configs]
        return [plans[index] for index in sorted(range(len(plans)), key=lambda index: index not in quick)]

    def _always_tried(self, plans: Sequence[Plan]) -> set[int]:
        """Where the first plan with the values of each of `always_tried` is."""
        found: set[int] = set()
        for values in self.always_tried:
            found.update(islice((index for index, plan in enumerate(plans) if plan.has(values)), 1))
        return found

    def plan(self, problem: Problem, hardware: Hardware, config: Config) -> Plan:
        method = next(method for method in self.methods if method.serves(problem, config))
        return method.from_config(problem, hardware, config)

    def build(self, problem: Problem, config: Config, target: Target) -> Built:
        if not problem.dynamic:
            return self._build(problem, config, target, compile_cuda)
        with ThreadPoolExecutor() as pool:
            ranges = self._ranges(problem, config, target)
            programs = [pool.submit(self._program, shapes, each, target, compile_cuda) for shapes, each in ranges]
        return DynamicBuild.built([each.result() for each in programs], problem)

    def _ranges(self, problem: Problem, config: Config, target: Target) -> Iterator[tuple[ShapeRange, Config]]:
        """From the narrowest to the whole, each with its config."""
        is_whole = self.plan(problem, Hardware.of(target), config).takes(problem)
        stated, *others = (problem,) if is_whole else (*self.narrowed(problem), problem)
        for part in (stated, *others):
            for shapes in ranges_of(part):
                if part is stated and (not self.mixes_configs or self._takes(shapes, config, target)):
                    yield shapes, config
                elif part is stated or part is problem or shapes.problem == part:
                    yield from ((shapes, each) for each in self._first_choice(shapes, target))

    @cached_property
    def _first_choice(self) -> Callable[[ShapeRange, Target], list[Config]]:
        """The best config for a range, if there is any."""

        def first(shapes: ShapeRange, target: Target) -> list[Config]:
            configs = (plan.config for plan in self.ranked(shapes.problem, Hardware.of(target)))
            return list(islice((each for each in configs if self._takes(shapes, each, target)), 1))

        return lru_cache(maxsize=64)(first)

    def _takes(self, shapes: ShapeRange, config: Config, target: Target) -> bool:
        """Nothing is compiled."""
        unscaled = replace(shapes, problem=replace(shapes.problem, filter_scale=False))
        try:
            self._program(unscaled, config, target, lambda source, *_, **__: Binary("", source, ()))
        except Unsupported:
            return False
        return True

    def _program(self, shapes: ShapeRange, config: Config, target: Target, compiler: _Compiler) -> Program:
        return traced(shapes, lambda problem: self._build(problem, config, target, compiler), _bind)

    def _build(self, problem: Problem, config: Config, target: Target, compiler: _Compiler) -> Built:
        plan = self.plan(self.restate(problem), Hardware.of(target), config)
        if problem.dynamic and (self.refusal(plan.problem, target) or not plan.takes_range()):
            raise Unsupported("this config does not take every shape in the range")

        def compiled(function: DeviceFunction) -> tuple[DeviceFunction, Binary, Given]:
            with giving(given := Given(function.function, function.scalars)):
                own = function.headers()
            structs = given.macros(bool(problem.dynamic)) + structs_header([*_SHARED_STRUCTS, *function.structs])
            return (
                function,
                compiler(function.source, target, headers={"structs.cuh": structs, **own}, options=_OPTIONS),
                given,
            )

        prepare, launch = ([*map(compiled, each)] for each in (plan.preparing, (*plan.before, plan, *plan.after)))
        binaries = dict.fromkeys(binary for _, binary, _ in (launch[len(plan.before)], *launch, *prepare))
        workspace_bytes = sum(each.workspace_bytes for each, *_ in launch)
        prepared_bytes = sum(each.prepared_bytes for each, *_ in prepare)
        call = _Call(plan.hardware, None if plan.problem == problem else plan.problem, prepare, launch)
        return build_scaled(
            Built(call, [*binaries], workspace_bytes, prepared_bytes, plan.shared_bytes), problem, target
        )

    @staticmethod
    def bind(built: Built, operands: Operands) -> Bound:
        return built.state.bind(operands) if isinstance(built.state, DynamicBuild) else _bind(built, operands)


@bind_scaled
def _bind(built: Built, operands: Operands) -> Bound:
    call: _Call = built.state
    operands = operands_for(call.restated, operands) if call.restated else operands
    prepare: list[Launch] = []
    launch: list[Launch] = []
    for functions, launches in ((call.prepare, prepare), (call.launch, launch)):
        for each, binary, given in functions:
            arguments = [it.packed() if isinstance(it, Struct) else it for it in each.arguments(operands)]
            how = (each.grid, each.threads, given.arguments(operands) + arguments, each.shared_bytes)
            launches.append(launcher(binary, each.function, *how, each.starts_early and call.hardware.starts_early))
            operands = each.passed_on(operands)
    return Bound(in_order(launch), in_order(prepare) if prepare else None)


def _scored(plans: Iterable[Plan]) -> list[tuple[Plan, float]]:
    """From the best score, which is the estimate with the penalty for faster plans of the same kind."""
    seen: Counter[Hashable] = Counter()
    scored: dict[Hashable, tuple[Plan, float]] = {}
    for plan, clocks in sorted(((plan, plan.estimate_clocks()) for plan in plans), key=itemgetter(1)):
        if (equivalent := plan.equivalent) not in scored:
            scored[equivalent] = plan, clocks * _REPEAT_PENALTY ** seen[kind := plan.kind]
            seen[kind] += 1
    return sorted(scored.values(), key=itemgetter(1))


def even_share(units: int, limit: int) -> int:
    """The least share that needs no more shares than the limit does."""
    return ceil(units / ceil(units / maximum(1, limit)))


def even_shares(units: int, limits: Iterable[int]) -> set[int]:
    return {even_share(units, limit) for limit in limits}


def overlapped(*clocks: float, power: int = 3) -> float:
    """The time of things that happen at once, which is a little over the longest of them."""
    return float(sum(each**power for each in clocks) ** (1 / power))
