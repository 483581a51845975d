"""Fits the constants of the built-in kernels' cost models to stored runs.

    python -m benchmarks.fit_cost_models reports/h100/*.jsonl [--kernel hopper] [--write]

A model only has to rank the configs of one problem, so the fit minimises the errors of its log times, less their mean
on each problem. It starts from the present constants and is held near them, as a search measures few slow configs.
Every fourth problem is left out of the fit, to show whether the new constants choose better on problems they never saw.
With --write, those that do replace the ones in kernels/shared/hardware.py.
"""

import re
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from importlib import import_module
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from convprof.backends.target import typical_target
from convprof.files import write_whole
from convprof.problems.problem import Problem
from convprof.store.case import Config
from convprof.store.run_file import read_run
from kernels.shared import hardware
from kernels.shared.hardware import Costs, Hardware

KERNELS = [each.name for each in fields(Costs)]
PULL = 0.3  # toward the present constants: to change one by 10% costs as much as one time that is 3% off
HELD_OUT_EVERY = 4


@dataclass(frozen=True)
class Measured:
    """The configs of one kernel that one run timed on one problem."""

    problem: Problem
    hardware: Hardware
    configs: Sequence[Config]
    log_us: np.ndarray


def read_measured(paths: Sequence[Path]) -> dict[str, list[Measured]]:
    found: dict[str, list[Measured]] = defaultdict(list)
    for path in paths:
        run, groups = read_run(path), defaultdict(list)
        for case in run.cases:
            is_modelled = case.kernel in KERNELS and not case.problem.dynamic
            if is_modelled and not case.repeat and (case.time_us or case.search_us):
                groups[case.kernel, case.device, case.id].append(case)
        for (kernel, device, _), cases in groups.items():
            machine = run.header.on(device).machine
            target = replace(typical_target(machine.arch), sm_count=machine.sm_count)
            log_us = np.log([case.time_us or case.search_us for case in cases])
            if len(cases) > 1:
                configs = [case.config for case in cases]
                found[kernel].append(Measured(cases[0].problem.lowered(), Hardware.of(target), configs, log_us))
    return found


def log_estimates(kernel: str, constants: dict[str, float], measured: Measured) -> np.ndarray:
    costs = replace(Costs(), **{kernel: replace(getattr(Costs(), kernel), **constants)})
    family, described = import_module(f"kernels.{kernel}").FAMILY, replace(measured.hardware, costs=costs)
    problem = family.restate(measured.problem)
    return np.log([family.plan(problem, described, each).estimate_clocks() for each in measured.configs])


def loss_percent(kernel: str, constants: dict[str, float], problems: Sequence[Measured]) -> float:
    """How much slower the config that the model ranks first is than the fastest, on the geometric mean."""
    losses = [each.log_us[log_estimates(kernel, constants, each).argmin()] - each.log_us.min() for each in problems]
    return 100 * float(np.expm1(np.mean(losses)))


def fit(kernel: str, present: dict[str, float], problems: Sequence[Measured], steps: int) -> dict[str, float]:
    def scaled(log_factors: np.ndarray) -> dict[str, float]:
        return {
            name: value * np.exp(factor) for (name, value), factor in zip(present.items(), log_factors, strict=True)
        }

    def residuals(log_factors: np.ndarray) -> np.ndarray:
        errors = (log_estimates(kernel, scaled(log_factors), each) - each.log_us for each in problems)
        return np.concatenate([*(each - each.mean() for each in errors), PULL * log_factors])

    best = least_squares(residuals, np.zeros(len(present)), loss="soft_l1", f_scale=0.05, max_nfev=steps).x
    return {name: float(f"{value:.3g}") for name, value in scaled(best).items()}


def rewritten(source: str, kernel: str, constants: dict[str, float]) -> str:
    """The text of hardware.py, with these constants in the kernel's class."""
    head, name, rest = source.partition(f"class {type(getattr(Costs(), kernel)).__name__}:")
    for key, value in constants.items():
        rest = re.sub(rf"(?m)^(    {key}: float = )\S+", rf"\g<1>{value:g}", rest, count=1)
    return head + name + rest


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--kernel", action="append", choices=KERNELS, help="repeatable; all if none is given")
    parser.add_argument("--steps", type=int, default=6, help="of the optimiser")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args(arguments)
    measured = read_measured(options.runs)
    for kernel in options.kernel or KERNELS:
        problems = list(dict.fromkeys(each.problem for each in measured[kernel]))
        if len(problems) < HELD_OUT_EVERY:
            print(f"{kernel}: these runs compare its configs on only {len(problems)} problems")
            continue
        unseen = set(problems[::HELD_OUT_EVERY])
        seen, held_out = (
            [each for each in measured[kernel] if (each.problem in unseen) == out] for out in (False, True)
        )
        present = asdict(getattr(Costs(), kernel))
        fitted = fit(kernel, present, seen, options.steps)
        losses = [loss_percent(kernel, each, part) for part in (seen, held_out) for each in (present, fitted)]
        print("{}: its first choice loses {:.1f}% → {:.1f}%; held out, {:.1f}% → {:.1f}%".format(kernel, *losses))
        print("".join(f"  {name} = {value:g} (was {present[name]:g})\n" for name, value in fitted.items()), end="")
        if options.write and losses[3] < losses[2]:
            path = Path(hardware.__file__)
            write_whole(path, [rewritten(path.read_text(encoding="utf-8"), kernel, fitted)])


if __name__ == "__main__":
    main()
