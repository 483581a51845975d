"""Compiles a model with the back end, measures it against the model as it was, and reports."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import StringIO
from statistics import median
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils.benchmark import Timer

from convprof.api.compiler.backend import LayerChoice, compile_graph
from convprof.report.tables import counted, figure, ratio_text, write_table

_ROUNDS, _ROUND_S = 3, 0.1
_LEAST_GAIN = 1.01


@dataclass(frozen=True, slots=True)
class Report:
    """What `optimize` found. Print it."""

    before_ms: float
    after_ms: float  # of the compiled model, whether or not that was returned
    backward: bool  # whether the times include the backward pass
    largest_difference: float  # between the two models' outputs
    largest_output: float
    layers: tuple[LayerChoice, ...]

    @property
    def is_faster(self) -> bool:
        return self.after_ms * _LEAST_GAIN < self.before_ms

    def __str__(self) -> str:
        text, what = StringIO(), "Forward and backward" if self.backward else "Forward"
        gain = f"{ratio_text(self.before_ms / self.after_ms)} as fast"
        verdict = gain if self.is_faster else "which is not faster, so the model is returned as it was"
        print(f"{what}: {figure(self.before_ms)} ms before and {figure(self.after_ms)} ms after, {verdict}.", file=text)
        difference, largest = f"{self.largest_difference:.3g}", f"{self.largest_output:.3g}"
        print(f"The outputs differ by at most {difference}, and the largest is {largest}.", file=text)
        taken = sum(bool(layer.kernel) for layer in self.layers)
        print(f"convprof's kernels take {taken} of {counted(len(self.layers), 'convolution')}.", file=text)
        rows = [
            {"layer": each.name, "op": each.op, "kernel": each.kernel or "Inductor"}
            | {"µs": each.time_us, "Inductor µs": each.inductor_us, "why": each.reason}
            for each in self.layers
        ]
        if rows:
            write_table(list(rows[0]), rows, text)
        return text.getvalue().rstrip()


def optimized(
    model: Any, inputs: tuple[Any, ...], mode: str | None, options: Mapping[str, Any] | None
) -> tuple[Any, Report]:
    layers: list[LayerChoice] = []
    backend = partial(compile_graph, mode=mode, options=options, tell=layers.append)
    compiled = torch.compile(model, backend=backend, dynamic=False)
    sources = [each for each in (*model.parameters(), *_tensors(inputs)) if each.requires_grad]
    backward = bool(model.training and sources and torch.is_grad_enabled())

    def step(candidate: Any) -> list[Any]:
        outputs = _tensors(candidate(*inputs))
        if backward and (ends := [each for each in outputs if each.requires_grad]):
            torch.autograd.grad(ends, sources, [torch.ones_like(each) for each in ends], allow_unused=True)
        return outputs

    results = []
    for candidate in (model, compiled):
        with _state_kept(model):
            results.append([each.detach().double().clone() for each in step(candidate) if each.numel()])
    with _state_kept(model):
        rounds = [[_milliseconds(partial(step, each)) for each in (model, compiled)] for _ in range(_ROUNDS)]
    before_ms, after_ms = map(median, zip(*rounds, strict=True))
    difference = _largest([old - new for old, new in zip(*results, strict=True)])
    report = Report(before_ms, after_ms, backward, difference, _largest(results[0]), tuple(layers))
    return compiled if report.is_faster else model, report


def _tensors(nested: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(nested, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _largest(tensors: list[Any]) -> float:
    """NaN if any element is."""
    return float(torch.tensor([0.0, *(float(each.abs().max()) for each in tensors)], dtype=torch.float64).max())


def _milliseconds(step: Callable[[], object]) -> float:
    timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
    return float(timer.blocked_autorange(min_run_time=_ROUND_S).median * 1e3)


@contextmanager
def _state_kept(model: Any) -> Iterator[None]:
    """Running statistics and the random generators are afterwards as they were."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.random.fork_rng(devices={each.device for each in model.parameters() if each.is_cuda}):
        try:
            yield
        finally:
            with torch.no_grad():
                for buffer, was in saved:
                    buffer.copy_(was)
