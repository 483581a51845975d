"""Times whole models under torch.compile, with Inductor and with convprof's back end, on a GPU. It needs timm.

python -m benchmarks.compiled_models decoder resnet50 efficientnet_b0 convnext_tiny hifi_gan
python -m benchmarks.compiled_models resnet50 --train
python -m benchmarks.compiled_models resnet18 --weights model.safetensors
python -m benchmarks.compiled_models resnet50 --first-call convprof
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import timm
import torch
from torch import nn
from torch._inductor import config

from benchmarks.models import hifi_gan, latent_decoder
from benchmarks.swapped_models import as_graph, interleaved_ms
from convprof.report.tables import write_table

BACK_ENDS = ("inductor", "convprof")
DEVICE = "cuda"
FRAMES = range(200, 940, 37)  # 20 lengths, from 2 to 10 s of speech
TRAINING_STEPS, PROFILED_KERNELS = 10, 25
Tensors = list[torch.Tensor]


def model_and_inputs(name: str, batch: int, weights: str | None) -> tuple[nn.Module, Tensors]:
    if name == "decoder":
        return latent_decoder(), [torch.randn(1, 4, 128, 128)]
    if name == "hifi_gan":
        model = hifi_gan()
        for gain in (each for path, each in model.named_parameters() if path.endswith("original0")):
            gain.detach().mul_(2)  # or the output hardly depends on the input
        return model, [torch.randn(1, 80, frames) for frames in FRAMES]
    model, images = timm.create_model(name, checkpoint_path=weights), torch.randn(batch, 3, 224, 224)
    if weights:
        return model.eval(), [images]
    for layer in model.modules():  # some factors start at or near zero, which would hide their branches
        if isinstance(layer, nn.BatchNorm2d):
            most = 1 if layer.weight.any() else 0.1  # with more at a branch's end, rounding swamps the gradients
            nn.init.uniform_(layer.weight, most / 2, most)
            layer.momentum = 1  # so that one call sets the statistics, and the signal neither dies nor grows
        elif isinstance(scale := getattr(layer, "gamma", None), nn.Parameter):
            nn.init.uniform_(scale, 0.5, 1)
    return model, [images]


def inference(model: nn.Module, inputs: Tensors) -> Tensors:
    with torch.no_grad():
        return [model(x) for x in inputs]


def loss_of(outputs: Tensors) -> torch.Tensor:
    return sum(y.float().square().mean() for y in outputs)


def training_step(model: nn.Module, inputs: Tensors, mixed: bool) -> Tensors:
    model.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, mixed, cache_enabled=False):
        outputs = [model(x) for x in inputs]
    loss_of(outputs).backward()
    return [y.detach() for y in outputs]


@dataclass
class Side:
    """A copy of the model, with what its first step gave."""

    model: nn.Module
    step: Callable[[], Tensors]

    def __post_init__(self) -> None:
        began = time.perf_counter()
        self.results = {"outputs": self.step()}
        torch.cuda.synchronize()
        self.first_call_s = time.perf_counter() - began
        if self.model.training:
            self.results["gradients"] = [each.grad.clone() for each in self.model.parameters()]
            self.results["running statistics"] = [
                each.clone() for name, each in self.model.named_buffers() if "running" in name
            ]

    def trained_loss(self) -> float:
        optimiser = torch.optim.SGD(self.model.parameters(), 0.01)
        for _ in range(TRAINING_STEPS):
            outputs = self.step()
            optimiser.step()
        return float(loss_of(outputs))


def relative_error(found: Iterable[torch.Tensor], exact: Iterable[torch.Tensor]) -> float:
    ours, right = (torch.cat([each.double().flatten() for each in side]) for side in (found, exact))
    return float((ours - right).norm() / right.norm())


def write_profile(step: Callable[[], object]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)[:PROFILED_KERNELS]
    rows = [{"kernel": each.key[:90], "calls": each.count, "µs": each.device_time_total} for each in kernels]
    write_table(list(rows[0]), rows, sys.stdout)


def compare(sides: Sequence[Side], make_exact: Callable[[], Side], has_one_shape: bool) -> dict[str, Sequence[float]]:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        exact = make_exact().results
    figures: dict[str, Sequence[float]] = {
        f"error of the {name}": [relative_error(side.results[name], right) for side in sides]
        for name, right in exact.items()
        if right
    }
    torch.cuda.empty_cache()
    figures["ms, no graph"] = interleaved_ms([side.step for side in sides])
    if sides[0].model.training:
        figures[f"loss after {TRAINING_STEPS} steps"] = [side.trained_loss() for side in sides]
    if has_one_shape:
        figures["ms, in a graph"] = interleaved_ms([as_graph(side.step) for side in sides])
    return figures


def measure(name: str, options: argparse.Namespace) -> None:
    (model, inputs), mixed = model_and_inputs(name, options.batch, options.weights), not options.fp32
    layout = torch.channels_last if mixed and inputs[0].dim() == 4 else torch.preserve_format
    model, *inputs = (each.to(DEVICE, memory_format=layout) for each in (model, *inputs))
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        inference(model, [inputs[0][:8]])
    if mixed and not options.train:
        model, *inputs = (each.bfloat16() for each in (model, *inputs))
    model.train(options.train)
    run = partial(training_step, mixed=mixed) if options.train else inference
    if len(inputs) > 1:
        torch._dynamo.mark_dynamic(inputs[0], 2)

    def compiled(back_end: str) -> Side:
        own = copy.deepcopy(model)
        fast = torch.compile(own, backend=back_end)
        return Side(own, partial(run, fast, inputs))

    def exact() -> Side:
        own = copy.deepcopy(model).double()  # autocast leaves fp64 alone
        return Side(own, partial(run, own, [x.double() for x in inputs]))

    if options.first_call:
        print(
            f"{name}: the first call with {options.first_call} took {compiled(options.first_call).first_call_s:.1f} s"
        )
        return
    sides = [*map(compiled, BACK_ENDS)]
    rows = [
        {name: what, "Inductor": f"{theirs:.4g}", "convprof": f"{ours:.4g}", "ratio": f"{theirs / ours:.2f}"}
        for what, (theirs, ours) in compare(sides, exact, len(inputs) == 1).items()
    ]
    write_table(list(rows[0]), rows, sys.stdout)
    for side in sides if options.profile else ():
        write_profile(side.step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="decoder, hifi_gan, or one of timm's names")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--weights", metavar="FILE", help="pretrained ones, for a model of timm's")
    parser.add_argument("--train", action="store_true", help="forward and backward")
    parser.add_argument("--fp32", action="store_true", help="fp32 with channels first, not bf16 with channels last")
    parser.add_argument("--profile", action="store_true", help="list each back end's longest kernels")
    parser.add_argument("--first-call", choices=BACK_ENDS, help="time only that, as back ends share their warm-up")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, config.freezing = True, not options.train
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    for name in options.models:
        measure(name, options)
        torch.compiler.reset()


if __name__ == "__main__":
    main()
