"""States a problem as a batch of matrix products, in BLAS's column-major terms."""

from dataclasses import dataclass
from math import prod

from convprof.kernel import ROLES, Problem


@dataclass(frozen=True, slots=True)
class Matrix:
    """One of the operands, as it lies in memory: a column is contiguous."""

    operand: str  # "a", "b" or "out"
    rows: int
    columns: int
    is_batched: bool  # otherwise the whole batch shares it
    is_transposed: bool = False  # in the product


@dataclass(frozen=True, slots=True)
class Product:
    """out = left × right. If the batch shares `out`, that is the sum of the products."""

    left: Matrix
    right: Matrix
    out: Matrix
    batch: int

    @property
    def parts(self) -> int:
        """How many products add up to one output."""
        return 1 if self.out.is_batched else self.batch


def as_product(problem: Problem) -> Product | None:
    is_pointwise = problem.taps == prod(problem.stride) == 1
    covers_input = problem.filter == problem.size == problem.span
    if problem.groups > 1 or any(map(any, problem.pad)) or not (is_pointwise or covers_input):
        return None
    # A filter that covers its input has the same order in memory as an image, so its taps count as channels.
    pixels = prod(problem.out_size)
    is_planar = not problem.channels_last and pixels > 1
    batch = problem.n if is_planar else 1
    extents = {"c": problem.c * problem.taps, "k": problem.k, "p": pixels * problem.n // batch}
    axes = {"x": "pc", "y": "pk", "w": "ck"} if is_planar else {"x": "cp", "y": "kp", "w": "ck"}  # the inner one first
    roles = dict(zip(("a", "b", "out"), ROLES[problem.op], strict=True))
    rows, columns = tuple(axes[roles["out"]])

    def matrix(operand: str, is_transposed: bool = False) -> Matrix:
        inner, outer = tuple(axes[roles[operand]])
        return Matrix(operand, extents[inner], extents[outer], is_planar and roles[operand] != "w", is_transposed)

    left, right = ("a", "b") if rows in axes[roles["a"]] else ("b", "a")
    return Product(
        matrix(left, axes[roles[left]][0] != rows),
        matrix(right, axes[roles[right]][0] == columns),
        matrix("out"),
        batch,
    )
