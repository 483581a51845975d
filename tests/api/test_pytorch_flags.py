"""The torch kernel computes in the problem's type whatever PyTorch's flags are, and leaves them as they were."""

import subprocess
import sys

import pytest

from tests.sample_kernels import ROOT

pytest.importorskip("torch")

# PyTorch cannot put a flag back to "never set", so this runs in a process of its own, with the settings adding up.
SCRIPT = """
import sys, torch, convprof
from torch.utils._python_dispatch import TorchDispatchMode

device, backends = sys.argv[1], torch.backends
backend = "cuda" if device == "cuda" else "mkldnn"
read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
LEVELS = [(name, op) for name in ("cuda", "mkldnn") for op in ("all", "conv", "rnn", "matmul")]
LEGACY = [lambda: backends.cudnn.allow_tf32, lambda: backends.cuda.matmul.allow_tf32, lambda: backends.cudnn.benchmark]

def legacy(flag):
    try:
        return flag()
    except RuntimeError:
        return "mixed"

def flags():
    "Also under each generic setting, which shows a level that no longer inherits."
    found = [read("generic", "all"), torch.is_autocast_enabled(device)]
    for generic in ("ieee", "tf32", found[0]):
        write("generic", "all", generic)
        found += [*(read(*level) for level in LEVELS), *map(legacy, LEGACY)]
    return found

class Watch(TorchDispatchMode):
    seen, fails = None, False
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if "convolution" in function.name():
            self.seen = {read(backend, "conv"), read(backend, "matmul")}
            if self.fails:
                raise ZeroDivisionError
        return function(*arguments, **keywords or {})

torch.manual_seed(0)
x, w = torch.randn(8, 64, 16, 16, device=device), torch.randn(64, 64, 1, 1, device=device)
exact = torch.nn.functional.conv2d(x.double(), w.double())
if device == "cuda":
    import cupy
    plan = convprof.ConvPlan(cupy.from_dlpack(x), cupy.from_dlpack(w), kernels="torch")
else:
    plan = convprof.ConvPlan(x, w, kernels="torch")
assert (plan.kernel, plan.problem.dtype) == ("torch", "fp32")

for setting in [
    "pass",
    "backends.cudnn.benchmark = True",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.allow_tf32 = False",
    "backends.fp32_precision = 'bf16'",
    "write(backend, 'all', 'tf32')",
    "backends.cudnn.conv.fp32_precision = 'tf32'; backends.mkldnn.conv.fp32_precision = 'bf16'",
    "backends.fp32_precision = 'ieee'",
    "torch.set_float32_matmul_precision('medium'); backends.cudnn.allow_tf32 = True",
    "backends.cudnn.enabled = backends.mkldnn.enabled = False",
    "torch.set_autocast_enabled(device, True); backends.disable_global_flags()",
]:
    exec(setting)
    before = flags()
    with Watch() as watch:
        y = plan(x)
        assert watch.seen <= {"ieee", "none"}, (setting, watch.seen)
        watch.fails = True
        try:
            plan(x)
        except ZeroDivisionError:
            print("failed")
    assert float((y - exact).abs().max()) < 1e-4, setting
    convprof.conv(x, w, kernels="torch")
    assert flags() == before, setting
"""


@pytest.mark.parametrize("prelude", ["", "import tests.api.public_pytorch"], ids=["private names", "public names"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_true_fp32_under_any_flags_which_stay_as_they_were(device, prelude):
    script = prelude + SCRIPT
    if prelude and device == "cuda":  # PyTorch has no public way to write cuDNN's flags once they are frozen
        script = script.replace("; backends.disable_global_flags()", "")
    command = [sys.executable, "-c", script, device]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "failed\n" * 11), done.stderr
