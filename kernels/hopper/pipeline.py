"""What all the plans share: the GEMM, the pipeline stages of pipeline.cuh, and the costs of their parts."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil, prod
from typing import ClassVar

from convprof.kernel import ELEMENTS, Config, Problem, types_header

from ..shared import planning
from ..shared.gemm import Gemm
from ..shared.hardware import HopperCosts
from ..shared.packing import GemmPlan
from ..shared.structs import constants
from .gather import Gather
from .load_modes import LoadMode, can_load, gemm_of

MOST_STAGES = 12
SWIZZLE_BYTES = 1024
BARRIERS_BYTES = 16 * MOST_STAGES
OVERHEAD_BYTES = BARRIERS_BYTES + 384 + SWIZZLE_BYTES  # with the tile queue of schedule.cuh, and room to align
# By the numbers of producers and consumers: registers of a thread of each, out of a block's 65,536.
_REGISTERS = {(1, 2): (40, 232), (1, 3): (32, 160), (2, 2): (88, 168)}
_ADDRESSING_REGISTERS = 32  # of a gathering thread
_MOST_GATHERED_WORDS = 72
_MOST_ACCUMULATORS_WITHOUT_SETMAXNREG = 64

overlapped = partial(planning.overlapped, power=4)


@dataclass(frozen=True)
class PipelinePlan(GemmPlan):
    mode: LoadMode
    tile_m: int
    tile_n: int
    consumers: int

    copies_lines: ClassVar[bool] = False  # whether it is the method of the configs with `planes`

    @classmethod
    def serves(cls, problem: Problem, config: Config) -> bool:
        return super().serves(problem, config) and bool(config.get("planes")) == cls.copies_lines

    def takes_range(self) -> bool:
        fixes_taps = self.mode.reuse or self.mode.block > 1
        if fixes_taps and self._varies("filter", "stride"):
            return False
        return self.stages >= self.fewest_stages and can_load(self.gemm)

    def _varies(self, *fields: str) -> bool:
        return any(each in self.problem.dynamic for each in fields)

    @property
    def producers(self) -> int:
        return 2 if self.mode.gather else 1

    @property
    def threads(self) -> int:
        return (self.producers + self.consumers) * 128

    @property
    @abstractmethod
    def cluster(self) -> int:
        """The blocks that add their accumulators through distributed shared memory."""

    @property
    def is_crowded(self) -> bool:
        """Whether a thread starts with only 128 registers. ptxas fits each instruction into those."""
        return self.threads > 384

    @property
    @abstractmethod
    def accumulator_registers(self) -> int: ...

    @property
    def registers(self) -> tuple[int, int]:
        """Of a producer thread and of a consumer thread after setmaxnreg, or zeros without it."""
        is_needed = self.accumulator_registers > _MOST_ACCUMULATORS_WITHOUT_SETMAXNREG
        return _REGISTERS.get((self.producers, self.consumers), (0, 0)) if is_needed else (0, 0)

    @property
    def fewest_stages(self) -> int:
        """The registers of a gathering producer serve as one more."""
        return 2 if self.mode.gather else 3

    @property
    def promotes(self) -> bool:
        """Whether each step's products are added to the accumulators outside the tensor cores."""
        return self.problem.dtype == "fp32"

    @property
    def products(self) -> int:
        """Of bf16 parts, for each product of elements."""
        return self.gemm.parts * (self.gemm.parts + 1) // 2

    @cached_property
    def x_gather(self) -> Gather:
        gemm = self.gemm
        axes = [replace(axis, rows=own.rows) for axis, own in zip(gemm.window, gemm.axes, strict=True)]
        return Gather.of(self.problem, gemm.source.tensor, axes, gemm.fold)

    @property
    def team(self) -> int:
        """The threads that gather one stage."""
        return 256

    def box_words(self, rows: int, team: int) -> int:
        """The registers in which a gathering thread holds a box of the source, with its halo."""
        return sum(self.x_gather.words(each, self.mode.row_bytes, self.gemm.dtype, team) for each in (rows, self.halo))

    @property
    def most_words(self) -> int:
        return self.registers[0] - _ADDRESSING_REGISTERS if self.registers[0] else _MOST_GATHERED_WORDS

    @cached_property
    def gemm(self) -> Gemm:
        return gemm_of(self.problem, self.mode)

    @property
    def width_bytes(self) -> int:
        return self.gemm.source.width * ELEMENTS[self.gemm.dtype].bytes

    @property
    def chunks(self) -> int:
        """The number of rows in shared memory that one tap of one pixel takes."""
        return ceil(self.width_bytes / self.mode.row_bytes)

    @property
    def inner_taps(self) -> int:
        return self.gemm.axes[2].taps if self.mode.reuse else 1

    @property
    def halo(self) -> int:
        return self.gemm.axes[2].reach if self.mode.reuse else 0

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + OVERHEAD_BYTES

    @property
    def buffer_bytes(self) -> int:
        return self.hardware.shared_bytes - OVERHEAD_BYTES

    @property
    @abstractmethod
    def stages(self) -> int: ...

    @property
    @abstractmethod
    def barriers_at(self) -> int: ...

    def headers_with(self, values: dict[str, int], macros: dict[str, object], wgmma: str) -> dict[str, str]:
        gemm = self.gemm
        values = values | dict(zip(("producer_registers", "consumer_registers"), self.registers, strict=True))
        values |= {"consumers": self.consumers, "row_bytes": self.mode.row_bytes, "rank": self.problem.rank}
        values |= {"pointwise": gemm.is_pointwise, "gathers": self.mode.gather, "operand_parts": gemm.parts}
        values |= {"x_loaded": self.x_gather.loaded, "x_along_row": self.x_gather.along_row}
        values["planes"] = self.mode.planes
        values |= self.values_of("shared_bytes", "chunks", "inner_taps", "barriers_at", "team", "promotes", "cluster")
        macros = macros | {"KERNEL": self.function, "GEMM": gemm.shape.constant(), "Fed": gemm.dtype}
        macros["CLUSTER_DIMS"] = f"__cluster_dims__({self.cluster})" if self.cluster > 1 else ""
        macros["X_GATHER"] = self.x_gather.constant()
        return {"constants.cuh": constants(values, macros), "wgmma.cuh": wgmma, **types_header(self.problem)}

    @property
    def function(self) -> str:
        return f"hopper_{self.problem.op}"

    @property
    def costs(self) -> HopperCosts:
        return self.hardware.costs.hopper

    def wgmma_clocks(self, columns: int) -> float:
        """The time for 64 rows and 32 bytes along K. The bandwidth of shared memory limits narrow tiles."""
        return max(self.costs.wgmma_slowdown * 2 * columns, self.costs.shared_read_slowdown * (64 + columns)) / 4

    def fetch_clocks(self, rows: float, row_bytes: int, blocks: int) -> float:
        costs = self.costs
        return rows * max(costs.row_clocks, row_bytes / min(costs.sm_fetch_rate, costs.gpu_fetch_rate / blocks))

    def gather_clocks(self, words: int) -> float:
        """The time between two stages, if each thread of a team holds so many registers of one."""
        costs, gather = self.costs, self.x_gather
        is_scattered = gather.loaded == 1 and (gather.along_row or gather.fold)
        word = costs.word_clocks * (costs.scattered_slowdown if is_scattered else 1)
        word += costs.split_clocks * (self.gemm.parts - 1)
        return (costs.gather_latency_clocks + words * word) * self.team / (128 * self.producers)

    @property
    def mode_slowdown(self) -> float:
        return self.costs.gather_slowdown if self.mode.gather else 1

    @property
    def memory_clocks(self) -> float:
        problem, source = self.problem, self.gemm.source
        pixels = problem.n * prod(axis.size for axis in self.gemm.window)
        read = pixels * problem.shape(source.tensor)[1] * ELEMENTS[problem.dtype].bytes
        return (problem.bytes + max(0, source.copy_bytes - read)) / self.hardware.memory_rate

    @property
    def copy_clocks(self) -> float:
        """The time to pack the source into the workspace."""
        size = self.gemm.source.copy_bytes
        return size and size / self.costs.copy_rate + self.costs.launch_clocks
