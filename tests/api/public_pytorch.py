"""A pytest plugin that makes convprof resolve PyTorch's names as if every private one were missing.

PyTorch's own public functions call the private ones, so they are removed only while convprof looks for them.
"""

import re
from importlib import import_module
from operator import attrgetter

import pytest
import torch

from tests.sample_kernels import ROOT

paths = re.findall(r'_private\(\s*"([\w.]+)"', (ROOT / "convprof/backends/pytorch.py").read_text())
import_module("convprof.backends")
with pytest.MonkeyPatch.context() as patch:
    for owner, _, name in (path.rpartition(".") for path in paths):
        patch.delattr(attrgetter(owner)(torch) if owner else torch, name, raising=False)  # a CPU build lacks CUDA's
    pytorch = import_module("convprof.backends.pytorch")
assert pytorch.is_tracing is torch.jit.is_tracing and pytorch.has_dispatch_mode()
pytorch.input_padding = lambda layer, fallback, real=pytorch.input_padding: real(None, fallback)
