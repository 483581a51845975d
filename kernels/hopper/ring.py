"""What the plans of both kernels share: the product, and the ring of stages that ring.cuh keeps."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from convprof.kernel import ELEMENTS, Problem, Target
from convprof.kernel.gemm import Passes, Product, constants, initializer

from .feeds import Feed, product_of

MOST_STAGES = 12
SWIZZLE_BYTES = 1024
BARRIERS_BYTES = 16 * MOST_STAGES
OVERHEAD_BYTES = BARRIERS_BYTES + 128 + SWIZZLE_BYTES  # with the posts of schedule.cuh, and room to align
# By the number of consumers: registers of a producer thread and of a consumer thread, out of a block's 65,536.
_REGISTERS = {1: (0, 0), 2: (40, 232), 3: (32, 160)}
_MOST_SUMS_WITHOUT_MORE_REGISTERS = 64


@dataclass(frozen=True)
class Ring(ABC):
    problem: Problem
    feed: Feed
    target: Target

    @cached_property
    def product(self) -> Product:
        return product_of(self.problem, self.feed)

    @cached_property
    def passes(self) -> Passes:
        return Passes(self.product, self.target)

    @property
    def width_bytes(self) -> int:
        return self.product.source.width * ELEMENTS[self.problem.dtype].bytes

    @property
    def chunks(self) -> int:
        """Rows in shared memory for one tap of one pixel."""
        return ceil(self.width_bytes / self.feed.row_bytes)

    @property
    def inner_taps(self) -> int:
        return self.product.axes[2].taps if self.feed.reuse else 1

    @property
    def halo(self) -> int:
        return self.product.axes[2].reach if self.feed.reuse else 0

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + OVERHEAD_BYTES

    @property
    def workspace_bytes(self) -> int:
        """Beside what its passes need."""
        return 0

    @property
    def room(self) -> int:
        return self.target.shared_bytes - OVERHEAD_BYTES

    @property
    @abstractmethod
    def barriers_at(self) -> int: ...

    def header(self, consumers: int, sums: int, values: dict[str, int], macros: dict[str, object]) -> str:
        """constants.cuh."""
        product = self.product
        registers = _REGISTERS[consumers] if sums > _MOST_SUMS_WITHOUT_MORE_REGISTERS else (0, 0)
        values = values | dict(zip(("PRODUCER_REGISTERS", "CONSUMER_REGISTERS"), registers, strict=True))
        values |= {"CONSUMERS": consumers, "ROW_BYTES": self.feed.row_bytes, "RANK": self.problem.rank}
        values |= {"POINTWISE": product.is_pointwise}
        values |= {"CHUNKS": self.chunks, "INNER_TAPS": self.inner_taps, "BARRIERS_AT": self.barriers_at}
        macros = macros | {"KERNEL": self.function, "PRODUCT": initializer(product.fields())}
        return constants(values, macros)

    @property
    def function(self) -> str:
        return f"hopper_{self.problem.op}"
