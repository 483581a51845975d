"""The entry point of torch.compile(model, backend="convprof"), and the passes that it adds to Inductor."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from convprof.api.arrays import library_of
from convprof.api.compiler.batching import batch_small_operators
from convprof.api.compiler.graphs import value
from convprof.api.compiler.layers import Layer, Pass, drop_replaced, lay_out_filters, layer_of, passes_of
from convprof.api.compiler.timings import OWN, PYTORCH, Timing, sources_key, timings
from convprof.api.torch_library import allows_tf32
from convprof.backends.cuda.compilers import cache_key
from convprof.backends.pytorch import InductorHooks, plain_inductor
from convprof.errors import InputError
from convprof.problems.inline import to_inline
from convprof.text import printable

_LOG = logging.getLogger("convprof")
_LEAST_GAIN = 1.02  # a smaller one may be noise
_SPLIT_US = 25  # what the host pays when PyTorch computes one gradient of a layer, and convprof the other


@dataclass(frozen=True, slots=True)
class LayerChoice:
    """What became of one pass of one convolution."""

    name: str
    op: str  # "fprop", "dgrad" or "wgrad"
    kernel: str | None = None  # None if it was left to Inductor
    reason: str | None = None  # why it was
    problem: str | None = None  # with all that was fused, as `convprof run` takes it
    time_us: float | None = None  # of convprof's fastest kernel
    inductor_us: float | None = None  # of PyTorch's convolution, and the least for the passes that fusing saves


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    tell: Callable[[LayerChoice], None] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's. `tell` gets every choice, which rules out Inductor's cache."""
    try:
        hooks = InductorHooks()
    except (ImportError, AttributeError) as error:
        warnings.warn(
            f"convprof does not know the Inductor of PyTorch {torch.__version__} ({error}), and leaves the model to it",
            RuntimeWarning,
            stacklevel=2,
        )
        return plain_inductor(graph, inputs, mode, options)
    settings = hooks.settings(mode, options or {})
    trains = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)
    convolutions = _Convolutions(hooks, not trains, tell)
    rewrites: dict[str, Callable[[Graph], None]] = {"post_grad_custom_post_pass": convolutions.replace}
    if settings["freezing"] and not trains:
        rewrites["joint_custom_post_pass"] = lay_out_filters
    hooks.graph_pass.register(_GraphPass)
    passes = {name: _GraphPass(settings[name], rewrite, not tell) for name, rewrite in rewrites.items()}
    return hooks.compile(graph, inputs, settings | passes)


@dataclass
class _GraphPass:
    """A rewrite, as one of Inductor's custom passes."""

    users_passes: Any  # None, one pass, or a list of them
    rewrite: Callable[[Graph], None]
    may_be_cached: bool

    def __deepcopy__(self, memo: object) -> "_GraphPass":
        return self  # Inductor copies its settings

    def uuid(self) -> str | None:
        """Part of the key of Inductor's cache. None switches that off."""
        if self.users_passes or not self.may_be_cached:
            return None
        sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
        return cache_key(sources_key(), allows_tf32(), sources)

    def __call__(self, graph: Graph) -> None:
        passes = self.users_passes
        for users_pass in passes if isinstance(passes, list | tuple) else filter(None, [passes]):
            users_pass(graph)
        self.rewrite(graph)


@dataclass(frozen=True)
class _Convolutions:
    hooks: InductorHooks
    is_inference: bool
    tell: Callable[[LayerChoice], None] | None

    def replace(self, graph: Graph) -> None:
        channels_last = self.hooks.prefers_channels_last(graph.owning_module, is_inference=self.is_inference)
        by_device: dict[Any, dict[Pass, Layer]] = {}
        taken: set[Node] = set()
        for found in passes_of(graph):
            try:
                layer = layer_of(found, taken, channels_last, self.is_inference, self.hooks)
                by_device.setdefault(value(found.result).device, {})[found] = layer
                taken.update(layer.epilogue.nodes)
            except InputError as error:
                self._report(LayerChoice(found.name, found.op, reason=str(error)))
        replaced: dict[Node, Node] = {}
        for layers in by_device.values():
            self._race(layers, replaced)
        if replaced:
            drop_replaced(graph)
            if not self.is_inference:  # where all the converted filters would needlessly exist at once
                batch_small_operators(graph, self.hooks)
            self.hooks.keep_layout(channels_last)  # Inductor would decide again, from the convolutions that are left

    def _race(self, layers: Mapping[Pass, Layer], replaced: dict[Node, Node]) -> None:
        entrants = [each for layer in layers.values() for each in ((layer.fused, OWN), (layer.plain, PYTORCH))]
        try:
            device = library_of("input", value(next(iter(layers)).result)).device
            times = timings(entrants, device)
        except InputError as error:
            warnings.warn(f"convprof leaves the convolutions to Inductor: {error}", RuntimeWarning, stacklevel=2)
            for found in layers:
                self._report(LayerChoice(found.name, found.op, reason=str(error)))
            return
        fed = {node for layer in layers.values() for node in (layer.source.node, layer.epilogue.residual)}
        choices, bandwidth_gbps = dict[Pass, LayerChoice](), device.machine.bandwidth_gbps
        for found, layer in layers.items():
            saved_us = layer.saved_bytes(fed) / bandwidth_gbps / 1e3 if bandwidth_gbps else 0
            choices[found] = _judge(found, layer, times[layer.fused, OWN], times[layer.plain, PYTORCH], saved_us)
        left = {found.call for found, choice in choices.items() if not choice.kernel}
        for found, layer in layers.items():
            choice = _judge_split(choices[found]) if found.call in left else choices[found]
            if choice.kernel:
                layer.replace_by(choice.kernel, times[layer.fused, OWN].config, replaced, self.hooks)
            self._report(choice)

    def _report(self, choice: LayerChoice) -> None:
        _LOG.info("%s", printable(f"{choice.name} {choice.op}: {choice.kernel or f'left alone: {choice.reason}'}"))
        if self.tell:
            self.tell(choice)


def _judge(found: Pass, layer: Layer, ours: Timing, theirs: Timing, saved_us: float) -> LayerChoice:
    inductor_us = theirs.time_us and theirs.time_us + saved_us
    if not ours.time_us or not inductor_us:
        reason = ours.reason or theirs.reason
    else:
        reason = None if ours.time_us * _LEAST_GAIN < inductor_us else f"{ours.kernel} is not faster"
    kernel = None if reason else ours.kernel
    return LayerChoice(found.name, found.op, kernel, reason, to_inline(layer.fused), ours.time_us, inductor_us)


def _judge_split(choice: LayerChoice) -> LayerChoice:
    """For a layer whose other gradient is left to PyTorch, which would compute both in one call."""
    if choice.kernel and choice.time_us and choice.inductor_us and choice.inductor_us - choice.time_us < _SPLIT_US:
        return replace(choice, kernel=None, reason=f"{choice.kernel} saves less than a call of its own costs the host")
    return choice
