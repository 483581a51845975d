"""Which of a kernel's configs to try on a problem."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from convprof.devices.target import Target
from convprof.kernel.contract import Built, Kernel, Unsupported
from convprof.problems.problem import Problem
from convprof.results.case import Config, as_typed, config_key


@dataclass(frozen=True, slots=True)
class Choice:
    config: Config
    default: bool  # the kernel's own first choice


def choose(
    kernel: Kernel, problem: Problem, target: Target, tune: str, pinned: Mapping[str, str]
) -> list[Choice] | str:
    """The configs for a plain problem, best guess first, or the reason for none."""
    if target.kind not in kernel.traits.devices:
        return f"runs on {kernel.traits.devices[0]}, and the device is {target.kind}"
    if kernel.traits.missing:
        return kernel.traits.missing
    if lacking := [feature for feature in problem.features if feature not in kernel.features]:
        return (
            f"does not take {' or '.join(lacking)}; {'numpy' if target.kind == 'cpu' else 'direct'} takes this problem"
        )
    offered = kernel.configs(problem, target)
    if isinstance(offered, str):
        return offered
    if offered is None or isinstance(offered, Mapping) or not all(isinstance(each, Mapping) for each in offered):
        raise TypeError("configs() must return a list of dicts, or a line saying why there are none")
    # Through JSON, so that a config is the same whether it is fresh or comes back from a stored run.
    distinct = {config_key(dict(config)): json.loads(json.dumps(dict(config))) for config in offered}
    choices = [Choice(config, index == 0) for index, config in enumerate(distinct.values())]
    if not choices:
        return "offers no config for this problem"
    for key, text in pinned.items():
        if any(key in choice.config for choice in choices):
            values = dict.fromkeys(as_typed(choice.config[key]) for choice in choices if key in choice.config)
            choices = [each for each in choices if key in each.config and _matches(each.config[key], text)]
            if not choices:
                return f"has no config with {key}={text} here; it offers {', '.join(values)}"
    return choices[: {"off": 1, "quick": kernel.quick_configs, "full": None}[tune]]


def require_workspace_within(built: Built, most_bytes: int | None) -> None:
    if most_bytes is not None and built.workspace_bytes > most_bytes:
        raise Unsupported(f"needs {built.workspace_bytes:,} bytes of workspace, and the limit is {most_bytes:,}")


def _matches(value: object, text: str) -> bool:
    if isinstance(value, str):
        return value == text
    try:
        return bool(json.loads(text.lower() if isinstance(value, bool) else text) == value)
    except ValueError:
        return False
