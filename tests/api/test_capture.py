import subprocess
import sys
from pathlib import Path

import pytest

import convprof
from convprof.errors import InputError
from convprof.problems.inline import to_inline
from tests.resnet import resnet50, shapes

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


def stated(captured):
    return [(problem.name, to_inline(problem), problem.count) for problem in captured.problems]


def test_resnet50_gives_the_shipped_set(cli):
    with torch.device("meta"), convprof.capture("out/model.yaml"):
        resnet50()(torch.empty(128, 3, 224, 224))
    found, shipped = (cli("problems", each, "--format", "json").rows for each in ("out/model.yaml", "resnet50"))
    assert shapes(found) == shapes(shipped)


def test_a_training_step_under_autocast_has_only_the_gradients_that_are_needed():
    shared = nn.Conv2d(8, 8, 3, padding=1, groups=2, bias=False).requires_grad_(False)
    model = nn.Sequential(nn.Conv2d(3, 8, (3, 1), 2), shared, shared).to(memory_format=torch.channels_last)
    with convprof.capture() as captured:
        with torch.autocast("cpu", torch.bfloat16):
            y = model(torch.ones(2, 3, 9, 7))
        y.sum().backward()
    first, second = "n=2 c=3 size=9x7 k=8 filter=3x1 stride=2", "n=2 c=8 size=4x4 k=8 filter=3 pad=1 groups=2"
    assert stated(captured) == [
        ("0", f"{first} dtype=bf16 epilogue={{bias:true}}", 1),
        ("1", f"{second} dtype=bf16", 2),
        ("1/dgrad", f"{second} op=dgrad dtype=bf16", 2),
        ("0/wgrad", f"{first} op=wgrad dtype=bf16", 1),
    ]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_functional_calls_of_every_rank(mode):
    with convprof.capture() as captured, mode():
        y = functional.conv1d(torch.ones(4, 10), torch.ones(6, 4, 3), padding="same", dilation=2)
        functional.conv_transpose3d(torch.ones(1, 4, 2, 3, 4), torch.ones(4, 3, 3, 3, 3), None, 2, 1, 1, 2)
    assert y[0, 5] == 12
    assert [text for _, text, _ in stated(captured)] == [
        "n=1 c=4 size=[10] k=6 filter=3 dilation=2 pad=2 dtype=fp32 layout=ncw",
        "n=1 c=4 size=2x3x4 k=6 filter=3 stride=2 pad=1 output_pad=1 groups=2 transposed=true dtype=fp32 layout=ncdhw",
    ]


def test_what_is_no_problem_is_named(capsys):
    with convprof.capture() as captured:
        for x in (torch.ones(1, 1, 4), torch.ones(0, 1, 4), torch.ones(1, 1, 4, dtype=torch.int64)):
            functional.conv1d(x, torch.ones(1, 1, 2, dtype=x.dtype))
        torch.conv_tbc(torch.ones(4, 1, 1), torch.ones(2, 1, 1), torch.ones(1))
    notes = capsys.readouterr().err
    assert len(captured.problems) == 1
    assert all(cause in notes for cause in ("empty tensor", "torch.int64", "conv_tbc"))


def test_nothing_is_written_after_an_error_or_without_a_convolution(tmp_path):
    path = tmp_path / "model.yaml"
    with pytest.raises(RuntimeError, match="channels"), convprof.capture(path):
        nn.Conv2d(3, 4, 1)(torch.ones(1, 5, 2, 2))
    with pytest.raises(InputError, match="no convolution ran"), convprof.capture(path):
        torch.ones(2).sum()
    assert not path.exists()
    assert not nn.modules.module._global_forward_pre_hooks


def test_importing_convprof_loads_nothing_else():
    code = "import sys, convprof; print([name for name in sys.modules if name.startswith(('convprof.', 'torch'))])"
    root = Path(convprof.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "[]\n"
