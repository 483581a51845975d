"""fprop with few input channels, read in place in either layout, on tensor cores."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from math import ceil

from convprof.kernel import (
    Bound,
    Built,
    Config,
    Launch,
    Operands,
    Problem,
    Target,
    bind_scaled,
    compile_cuda,
    launcher,
    types_header,
)
from convprof.kernel.gemm import (
    COUNTER_BYTES,
    OPTIONS,
    can_claim,
    round_up,
    unmet_tensor_core_need,
    with_fixed_shares_among,
)

from . import squares
from .plan import Plan, Tiling

DEVICE = "cuda"
FEATURES = ("epilogue", "view", "filter_scale")
DETERMINISTIC = True
PRIORITY = 2
QUICK_CONFIGS = 4
ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")

_MOST_CHANNELS = 8
_TEAMS = [(4, 4, 64), (8, 2, 64), (4, 2, 64), (4, 2, 128), (4, 1, 64)]  # warps, bands, and the most filters at a time
_MOST_PREFETCHED = 48
_MOST_CONFIGS = 12


def configs(problem: Problem, target: Target) -> Sequence[Config] | str:
    if problem.op != "fprop" or problem.groups > 1 or problem.c > _MOST_CHANNELS:
        return f"takes only dense fprop with up to {_MOST_CHANNELS} input channels"
    if need := unmet_tensor_core_need(problem, target):
        return f"needs {need}; direct takes this problem"
    kinds = (dict.fromkeys(_tilings(problem.k)), squares.tilings(problem, target))
    plans = [plan for tilings in kinds for plan in _best(_plan(problem, tiling, target) for tiling in tilings)]
    claiming = (plan for plan in plans if can_claim(plan.tiles * plan.sets, plan.grid))
    plans += [replace(plan, tiling=replace(plan.tiling, dynamic=True)) for plan in claiming]
    offered = with_fixed_shares_among(QUICK_CONFIGS, [asdict(plan.tiling) for plan in _ranked(plans)])
    return offered or "needs its filters and a patch to fit in shared memory; mma takes this problem"


def _ranked(plans: Iterable[Plan]) -> list[Plan]:
    return sorted(plans, key=lambda plan: plan.estimate_clocks())


def _best(plans: Iterable[Plan]) -> list[Plan]:
    return _ranked(filter(_fits, plans))[:_MOST_CONFIGS]


def _fits(plan: Plan) -> bool:
    has_room = plan.shared_bytes <= plan.target.shared_bytes and plan.prefetched <= _MOST_PREFETCHED
    return has_room and not plan.product.unmet_limit()


def _tilings(k: int) -> list[Tiling]:
    return [
        Tiling(tile_w, round_up(ceil(k / ceil(k / most)), 16), warps, bands, prefetch)
        for warps, bands, most in _TEAMS
        for prefetch in (True, False)
        for tile_w in (8, 16, 32, 64, 128, 256)
        if tile_w <= warps * bands * 16
    ]


def _plan(problem: Problem, tiling: Tiling, target: Target) -> Plan:
    return (squares.SquaresPlan if tiling.wgmma else Plan)(problem, tiling, target)


def build(problem: Problem, config: Config, target: Target) -> Built:
    plan = _plan(problem, Tiling(**config), target)
    headers = {"constants.cuh": plan.header(), **types_header(problem)}
    binary = compile_cuda(plan.source, target, headers=headers, options=OPTIONS)
    workspace_bytes = plan.tiling.dynamic * plan.sets * COUNTER_BYTES
    return plan.passes.built(Built(plan, [binary], workspace_bytes, shared_bytes=plan.shared_bytes), problem)


@bind_scaled
def bind(built: Built, operands: Operands) -> Bound:
    plan: Plan = built.state

    def multiply(operands: Operands) -> Launch:
        pointers = operands.pointers("a", "b", "a_offset", "out", "bias", "residual", "out_offset", "workspace")
        return launcher(
            built.binaries[0],
            "stem_fprop",
            plan.grid,
            32 * plan.tiling.warps,
            [pointers],
            plan.shared_bytes,
            plan.target.starts_early,
        )

    return plan.passes.bound(built, operands, multiply)
