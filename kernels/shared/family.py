"""The one way in which the built-in kernels choose, build and bind their configs.

A `Family` of methods has the `configs`, `build` and `bind` of the kernel contract. For a dynamic problem, it ranks the
plans at the stated shape. It then builds one with symbols in its problem, once for each range of shapes that needs code
of its own.
"""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from operator import itemgetter
from threading import Lock
from typing import TypeVar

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
    in_order,
    launcher,
    traced,
)

from .boxes import Box
from .gemm import Filters, GemmShape
from .given import Given, giving
from .hardware import Hardware
from .patches import operands_for
from .planning import DeviceFunction, Outputs, Plan
from .ranges import ranges_of
from .statistics import reading_clocks, statistics_functions
from .structs import Struct, structs_header

_Compiler = Callable[..., Binary]
_Result = TypeVar("_Result")

_OPTIONS = ("-default-device",)  # NVRTC otherwise takes a generic lambda for host code
_REPEAT_PENALTY = 1.03
_SHARED_STRUCTS = (GemmShape, Filters, Box, Outputs)  # which the headers in this folder define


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
        best |= {variant: _clocks(variant) for plan in best for variant in plan.variants}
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
            ranges = [(shapes, json.dumps(each), target) for shapes, each in self._ranges(problem, config, target)]
            programs = [pool.submit(copy_context().run, partial(self._compiled_program, *each)) for each in ranges]
        return DynamicBuild.built([each.result() for each in programs], problem)

    @cached_property
    def _compiled_program(self) -> Callable[[ShapeRange, str, Target], Program]:
        """It takes the config as JSON. Configs share the programs of the ranges that they leave to others."""
        return _once(lambda shapes, config, target: self._program(shapes, json.loads(config), target, compile_cuda))

    def _ranges(self, problem: Problem, config: Config, target: Target) -> Iterator[tuple[ShapeRange, Config]]:
        """From the narrowest to the whole, each with its config."""
        is_whole = self.plan(problem, Hardware.of(target), config).takes(problem)
        stated, *others = (problem,) if is_whole else (*self.narrowed(problem), problem)
        for shapes in ranges_of(stated):
            is_taken = not self.mixes_configs or self._takes(shapes, config, target)
            yield shapes, config if is_taken else self._first_choice(shapes, target)
        for part in others:
            ranges = ranges_of(part)
            if part is not problem:  # one build is enough for it, but must take every size
                ranges = [replace(each, width_multiple=1) for each in ranges if each.problem == part]
            yield from ((shapes, self._first_choice(shapes, target)) for shapes in ranges)

    @cached_property
    def _first_choice(self) -> Callable[[ShapeRange, Target], Config]:
        def first(shapes: ShapeRange, target: Target) -> Config:
            for plan in self.ranked(shapes.problem, Hardware.of(target)):
                if self._takes(shapes, plan.config, target):
                    return plan.config
            raise Unsupported("it has no config for a part of the range")

        return _once(first)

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
            headers = {"structs.cuh": structs, **own}
            return function, compiler(function.source, target, headers=headers, options=_OPTIONS), given

        functions = (*plan.before, plan, *plan.after, *statistics_functions(problem, plan))
        prepare, launch = ([*map(compiled, each)] for each in (plan.preparing, functions))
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


def _once(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Cached. Configs are built side by side, so a thread waits for a result that another is working out."""
    cached, lock_for = lru_cache(maxsize=64)(function), lru_cache(maxsize=64)(lambda *_: Lock())

    def call(*arguments: Hashable) -> _Result:
        with lock_for(*arguments):
            return cached(*arguments)

    return call


def _clocks(plan: Plan) -> float:
    return plan.estimate_clocks() + reading_clocks(plan)


def _scored(plans: Iterable[Plan]) -> list[tuple[Plan, float]]:
    """From the best score, which is the estimate with the penalty for faster plans of the same kind."""
    seen: Counter[Hashable] = Counter()
    scored: dict[Hashable, tuple[Plan, float]] = {}
    for plan, clocks in sorted(((plan, _clocks(plan)) for plan in plans), key=itemgetter(1)):
        if (equivalent := plan.equivalent) not in scored:
            scored[equivalent] = plan, clocks * _REPEAT_PENALTY ** seen[kind := plan.kind]
            seen[kind] += 1
    return sorted(scored.values(), key=itemgetter(1))
