"""Whole PyTorch models: `capture` records their convolutions, and `swap` and `optimize` hand those to kernels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from convprof.api.arrays import library_of
from convprof.api.dispatch import AnyPath, Kernels, chooser_for, text, texts, warn
from convprof.api.geometry import Geometry
from convprof.backends.discovery import install_hint
from convprof.errors import InputError, MismatchError
from convprof.files import write_whole
from convprof.kernel.catalog import select
from convprof.problems.importers.findings import Findings
from convprof.problems.mistakes import Mistake, Mistakes
from convprof.problems.problem import Axes, Problem
from convprof.problems.sweeps import expand
from convprof.problems.yaml_file import yaml_lines

if TYPE_CHECKING:
    from convprof.api.compiler.optimize import Report


def _require_torch(function: str) -> None:
    if not find_spec("torch"):
        raise InputError(f"convprof.{function} needs PyTorch; {install_hint('torch')}")


class Capture:
    """The result of `capture`. Its `problems` are filled in when the block ends."""

    problems: tuple[Problem, ...] = ()


@contextmanager
def capture(path: str | PathLike[str] | None = None) -> Iterator[Capture]:
    """Record every convolution run in the block, forward and backward, and write them to a problem file.

        with convprof.capture("model.yaml"):
            model(images).sum().backward()

    Nothing is written if the block raises. A block that runs no convolution is an InputError.
    """
    _require_torch("capture")
    from convprof.api.torch_recorder import recording

    target = None if path is None else Path(path).absolute()
    if target and target.is_dir():
        raise InputError(f"{path} is a directory; name a file, as in {target / 'model.yaml'}")
    captured, findings = Capture(), Findings("capture", Mistakes())
    with recording(findings):
        yield captured
    findings.tell()
    try:
        entries = findings.entries()
    except Mistake:
        raise InputError("no convolution ran inside convprof.capture; call the model within the block") from None
    captured.problems = tuple(expand(entries, findings.mistakes))
    if target:
        write_whole(target, yaml_lines(captured.problems))


_Model = TypeVar("_Model")


def swap(model: _Model, table: AnyPath, *, kernels: Kernels = ()) -> _Model:
    """Let the winners in `table` compute the model's convolutions, forward and backward. The model changes in place.

    Parameters, hooks and the state dict stay as they are. A pass with no winner is still PyTorch's own.
    """
    _require_torch("swap")
    from torch.nn.parameter import is_lazy

    from convprof.api.tuned_layers import TUNED, Tuned, layer_geometry, set_tuned, weight_of

    layers = _layers(model, tuple(TUNED))
    # The paths are absolute, so that the model still works after a change of directory.
    path = str(Path(text(table)).absolute())
    pinned = tuple(f"{ref.name}={ref.path}" for ref in select(texts(kernels)) if not ref.groups)
    chooser, devices = chooser_for(path, pinned), {}
    weights = {name: weight_of(layer) for name, layer in layers.items()}
    for name, layer in layers.items():
        # A weight that a hook computes stays on the old device until the moved model has run.
        device = library_of(name, next(layer.parameters(), weights[name])).device
        chooser.named_kernels(device)  # a broken kernel is refused now, and not in the first step
        devices[name] = device.machine.device
    winners = [winner for winner in chooser.table.winners if winner.device in devices.values()]
    wanted = {(winner.device, *_signature(winner.problem)) for winner in winners if winner.kernel != "torch"}
    for name, layer in layers.items():
        layer.__dict__.pop("convprof_passes", None)
        if is_lazy(weight := weights[name]):
            warn(f"{name} is not swapped: it has no shape until the model has run once")
        elif (devices[name], tuple(weight.shape), layer_geometry(layer, weight)) not in wanted:
            set_tuned(layer, False)
        elif set_tuned(layer, True):
            layer.convprof_table, layer.convprof_kernels = path, pinned
        else:
            warn(f"{name} is not swapped: it is a {type(layer).__name__}, which convolves in a way of its own")
    if not any(isinstance(layer, Tuned) for layer in layers.values()):
        here = " or ".join(sorted(set(devices.values()))) or "a model without convolutions"
        why = "no layer has a winner other than PyTorch" if winners else f"it has no winner for {here}"
        warn(f"{table}: nothing was swapped: {why}")
    return model


def optimize(
    model: Any, *inputs: Any, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> tuple[Any, "Report"]:
    """Compile the model for these inputs with convprof's back end, and return it with a report that can be printed.

    If the result is not faster, the model is returned as it was. `mode` and `options` are those of torch.compile.
    """
    _require_torch("optimize")
    from convprof.api.compiler.optimize import optimized

    _require_module(model)
    return optimized(model, inputs, mode, options)


def _require_module(model: Any) -> None:
    if not hasattr(model, "named_modules"):
        raise MismatchError(f"model is a {type(model).__name__}; pass a torch.nn.Module")


def _layers(model: Any, kinds: tuple[type, ...]) -> dict[str, Any]:
    _require_module(model)
    return {name or "the model": each for name, each in model.named_modules() if isinstance(each, kinds)}


def _signature(p: Problem) -> tuple[Axes, Geometry]:
    """What a layer knows of its problems before it has seen an input."""
    return p.lowered().shape("w"), Geometry(p.stride, p.pad, p.dilation, p.groups, p.transposed, (0,) * p.rank)
