"""Times whole models under torch.compile, with Inductor and with convprof's back end, on a GPU. It needs timm.

python -m benchmarks.compiled_models decoder resnet50 efficientnet_b0 convnext_tiny hifi_gan
python -m benchmarks.compiled_models resnet50 --train
python -m benchmarks.compiled_models resnet18 --weights model.safetensors
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial

import timm
import torch
from torch import nn

from benchmarks.models import hifi_gan, latent_decoder
from benchmarks.swapped_models import as_graph, interleaved_ms
from convprof.report.tables import write_table

BACK_ENDS = ("inductor", "convprof")
DEVICE = "cuda"
FRAMES = range(200, 940, 37)  # 20 lengths, from 2 to 10 s of speech


def model_and_inputs(name: str, batch: int, weights: str | None) -> tuple[nn.Module, list[torch.Tensor]]:
    if name == "decoder":
        return latent_decoder(), [torch.randn(1, 4, 128, 128)]
    if name == "hifi_gan":
        return hifi_gan(), [torch.randn(1, 80, frames) for frames in FRAMES]
    model, images = timm.create_model(name, checkpoint_path=weights), torch.randn(batch, 3, 224, 224)
    if weights:
        return model.eval(), [images]
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1)  # some start at zero, which would hide their branches
            layer.momentum = 1  # so that one call sets the statistics, and the signal neither dies nor grows
    return model, [images]


def inference(model: nn.Module, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    with torch.no_grad():
        return [model(x) for x in inputs]


def training_step(model: nn.Module, inputs: list[torch.Tensor], mixed: bool) -> list[torch.Tensor]:
    model.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, mixed, cache_enabled=False):
        outputs = [model(x) for x in inputs]
    sum(y.float().square().mean() for y in outputs).backward()
    return [y.detach() for y in outputs]


def relative_error(found: Iterable[torch.Tensor], exact: Iterable[torch.Tensor]) -> str:
    ours, right = (torch.cat([each.double().flatten() for each in side]) for side in (found, exact))
    return f"{(ours - right).norm() / right.norm():.1e}"


def times_text(steps: list[Callable[[], object]]) -> str:
    theirs, ours = interleaved_ms(steps)
    return f"{theirs:.2f} / {ours:.2f} = {theirs / ours:.2f}"


def compare(name: str, batch: int, weights: str | None, train: bool, mixed: bool) -> dict[str, str]:
    model, inputs = model_and_inputs(name, batch, weights)
    layout = torch.channels_last if mixed and inputs[0].dim() == 4 else torch.preserve_format
    model, *inputs = (each.to(DEVICE, memory_format=layout) for each in (model, *inputs))
    inference(model, inputs)
    if mixed and not train:
        model, *inputs = (each.bfloat16() for each in (model, *inputs))
    run = partial(training_step, mixed=mixed) if train else inference
    reference = copy.deepcopy(model.train(train)).double()
    exact = run(reference, [x.double() for x in inputs])  # autocast leaves fp64 alone
    row, steps, is_fixed = {"model": name}, [], len(inputs) == 1
    for back_end in BACK_ENDS:
        own = copy.deepcopy(model)
        compiled = torch.compile(own, backend=back_end, dynamic=not is_fixed, options={"freezing": not train})
        steps.append(partial(run, compiled, inputs))
        began = time.perf_counter()
        row[f"{back_end} error"] = relative_error(steps[-1](), exact)
        row[f"{back_end} first call s"] = f"{time.perf_counter() - began:.0f}"
        if train:
            gradients = ([each.grad for each in side.parameters()] for side in (own, reference))
            row[f"{back_end} gradient error"] = relative_error(*gradients)
    row["no graph, ms"] = times_text(steps)
    if is_fixed:
        row["graph, ms"] = times_text([as_graph(step) for step in steps])
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="decoder, hifi_gan, or one of timm's names")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--weights", metavar="FILE", help="pretrained ones, for a model of timm's")
    parser.add_argument("--train", action="store_true", help="forward and backward")
    parser.add_argument("--fp32", action="store_true", help="fp32 with channels first, not bf16 with channels last")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    for name in options.models:
        row = compare(name, options.batch, options.weights, options.train, not options.fp32)
        write_table(list(row), [row], sys.stdout)
        torch.compiler.reset()


if __name__ == "__main__":
    main()
