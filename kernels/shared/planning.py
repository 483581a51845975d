"""What a method of a built-in kernel is made of: a `Plan` class and a `.cu` file.

The class lists the plans that are worth trying for a problem, estimates the time of each, and says how its function is
compiled and launched. family.py does all the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from convprof.kernel import (
    Config,
    Operands,
    Problem,
    exceeds,
    maximum,
    typical_problem,
)

from .hardware import Hardware
from .structs import Pointer, Struct

Arguments = Sequence[Struct | bytes]


@dataclass(frozen=True, slots=True)
class Outputs(Struct):
    """The pointers of the epilogue in destination.cuh."""

    out: Annotated[int, Pointer("Out", "out")]
    bias: Annotated[int, Pointer("const Bias", "bias")]
    residual: Annotated[int, Pointer("const Out", "residual")]
    offset: Annotated[int, Pointer("const i64", "out_offset")]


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

    @property
    def statistics_parts(self) -> int:
        """How many parts of the problem's statistics it leaves in the workspace. With none, the output is reread."""
        return 0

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
        fits = self.hardware.fits_an_sm(self.threads, self.registers, self.shared_bytes)
        return fits and not exceeds(self.grid, 2**31 - 1)


def even_share(units: int, limit: int) -> int:
    """The least share that needs no more shares than the limit does."""
    return ceil(units / ceil(units / maximum(1, limit)))


def even_shares(units: int, limits: Iterable[int]) -> set[int]:
    return {even_share(units, limit) for limit in limits}


def overlapped(*clocks: float, power: int = 3) -> float:
    """The time of things that happen at once, which is a little over the longest of them."""
    return float(sum(each**power for each in clocks) ** (1 / power))
