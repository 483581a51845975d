"""A problem as a flat row of JSON values."""

from typing import Any

from convprof.problems.problem import Problem

# For the keys of rows, where there may be no row.
ANY_PROBLEM = Problem.from_stated({"c": 1, "k": 1, "size": [1], "filter": [1]})


def problem_row(problem: Problem) -> dict[str, Any]:
    """Transposed problems appear as the user stated them, not as kernels see them."""
    return {
        "name": problem.name,
        "id": problem.id,
        "op": problem.op,
        "dtype": problem.dtype,
        "out_dtype": problem.out_dtype,
        "layout": problem.layout,
        "n": problem.n,
        "c": problem.c,
        "k": problem.k,
        "size": list(problem.size),
        "filter": list(problem.filter),
        "pad": [list(pair) for pair in problem.pad],
        "stride": list(problem.stride),
        "dilation": list(problem.dilation),
        "groups": problem.groups,
        "transposed": problem.transposed,
        "output_pad": list(problem.output_pad),
        "epilogue": problem.epilogue.stated() if problem.epilogue else None,
        "filter_scale": problem.filter_scale,
        "view": problem.view.stated() if problem.view else None,
        "out_size": list(problem.out_size),
        "count": problem.count,
        "flops": problem.flops,
        "bytes": problem.bytes,
    }
