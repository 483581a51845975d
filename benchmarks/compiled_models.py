"""Times whole models under torch.compile, with Inductor and with convprof's back end, on a GPU. It needs timm.

python -m benchmarks.compiled_models decoder resnet50 efficientnet_b0 convnext_tiny
python -m benchmarks.compiled_models resnet50 --train
"""

import argparse
import copy
import sys
import time
from functools import partial

import timm
import torch
from torch import nn

from benchmarks.models import latent_decoder
from benchmarks.swapped_models import Step, as_graph, interleaved_ms
from convprof.report.tables import write_table

BACK_ENDS = ("inductor", "convprof")


def model_and_input(name: str, batch: int) -> tuple[nn.Module, torch.Tensor]:
    if name == "decoder":
        return latent_decoder(), torch.randn(1, 4, 128, 128)
    model = timm.create_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1)  # some start at zero, which would hide their branches
            layer.momentum = 1  # so that one call sets the statistics, and the signal neither dies nor grows
    return model, torch.randn(batch, 3, 224, 224)


def inference(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model(x)


def training_step(model: nn.Module, x: torch.Tensor, mixed: bool) -> torch.Tensor:
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, mixed, cache_enabled=False):
        y = model(x)
    y.float().square().mean().backward()
    return y.detach()


def compare(name: str, batch: int, train: bool, mixed: bool) -> dict[str, str]:
    layout = torch.channels_last if mixed else torch.contiguous_format
    model, x = (each.to("cuda", memory_format=layout) for each in model_and_input(name, batch))
    inference(model, x)
    if mixed and not train:
        model, x = model.bfloat16(), x.bfloat16()
    exact = inference(copy.deepcopy(model.train(train)).double(), x.double())
    row, steps = {"model": name}, list[Step]()
    for back_end in BACK_ENDS:
        compiled = torch.compile(copy.deepcopy(model), backend=back_end, dynamic=False, options={"freezing": not train})
        steps.append(partial(training_step, compiled, x, mixed) if train else partial(inference, compiled, x))
        began = time.perf_counter()
        error = float((steps[-1]().double() - exact).norm() / exact.norm())
        row |= {f"{back_end} first call s": f"{time.perf_counter() - began:.0f}", f"{back_end} error": f"{error:.1e}"}
    for how, timed in (("no graph", steps), ("graph", [as_graph(step) for step in steps])):
        theirs, ours = interleaved_ms(list(timed))
        row[f"{how}, ms"] = f"{theirs:.2f} / {ours:.2f} = {theirs / ours:.2f}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="decoder, or one of timm's names")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--train", action="store_true", help="forward and backward")
    parser.add_argument("--fp32", action="store_true", help="fp32 with channels first, not bf16 with channels last")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    for name in options.models:
        row = compare(name, options.batch, options.train, not options.fp32)
        write_table(list(row), [row], sys.stdout)
        torch.compiler.reset()


if __name__ == "__main__":
    main()
