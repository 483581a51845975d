"""The back end of torch.compile. Each test puts many layers in one graph, since Inductor takes seconds for each."""

import copy
import logging
from functools import partial
from importlib.metadata import entry_points

import pytest

import convprof

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
on_each_device = pytest.mark.parametrize(
    ("device", "dtype", "layout"),
    [
        ("cpu", torch.float32, torch.contiguous_format),
        pytest.param("cuda", torch.float32, torch.contiguous_format, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, torch.channels_last, marks=pytest.mark.gpu),
    ],
    ids=["cpu", "cuda-tf32", "cuda-bf16"],
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def always_wins(monkeypatch):
    """On a CPU, PyTorch is faster than convprof's kernel."""
    monkeypatch.setattr("convprof.api.compiler.backend._LEAST_GAIN", 0)


@pytest.fixture
def freezing():
    """As an option of one compilation, it would come too late to make the weights constants."""
    from torch._inductor import config

    with config.patch(freezing=True):
        yield


def compiled(model):
    """The model, and the list that its choices will be added to."""
    from convprof.api.compiler.backend import compile_graph

    choices = []
    return torch.compile(model, backend=partial(compile_graph, tell=choices.append)), choices


def error(found, exact):
    return float((found.detach().double().cpu() - exact.detach()).norm() / exact.detach().norm())


def assert_as_accurate(ours, pytorchs, exact):
    for index, (found, theirs, right) in enumerate(zip(ours, pytorchs, exact, strict=True)):
        assert found.shape == right.shape
        least = 1e-3 if found.is_cuda else 1e-6  # on small layers, cuDNN may not use TF32
        assert error(found, right) <= max(1.5 * error(theirs, right), least), index


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


class Fusions(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("silu", "gelu", "leaky", "padded", "shared", "two_others", "filled"):
            self.add_module(name, nn.Conv2d(16, 16, 3, padding=1))
        self.main, self.skip = (nn.Conv2d(16, 16, size, padding=size // 2, bias=False) for size in (3, 1))
        self.norms = nn.ModuleList(norm(16) for _ in range(4))
        self.grown, self.stretched, self.uneven = (nn.Conv2d(16, 8 * each, 3, padding=1) for each in (2, 1, 1))
        self.transposed = nn.ConvTranspose2d(16, 16, 2, 2)
        self.weight_norm = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 8, 5, dilation=2))

    def forward(self, x):
        shared = self.shared(x)
        return (
            torch.relu(self.norms[0](self.main(x)) + self.norms[1](self.skip(x))),
            functional.silu(self.silu(x)),
            functional.gelu(self.gelu(x)),
            functional.leaky_relu(self.leaky(x), 0.25) + x,
            functional.relu6(self.padded(functional.pad(x, (0, 1, 2, 0)))),
            self.filled(functional.pad(x, (1, 1), value=1.0)),
            shared,
            shared.relu(),
            (self.two_others(x) + x) * x.flip(2),
            self.norms[2](self.grown(functional.interpolate(x, scale_factor=2))),
            self.stretched(functional.interpolate(x, scale_factor=(1, 3))),
            self.uneven(functional.interpolate(x, scale_factor=1.5)),
            self.norms[3](self.transposed(x)),
            self.weight_norm(x.flatten(2)).tanh(),
        )


# What each layer's problem must say.
FUSED = {
    "main": "relu(acc + bias + residual)",
    "skip": "acc + bias",
    "silu": "silu(acc + bias)",
    "gelu": "gelu(acc + bias)",
    "leaky": "where(acc + bias > 0, acc + bias, (acc + bias) * 0.25) + residual",
    "padded": "relu6(acc + bias)",
    "shared": "acc + bias",
    "two_others": "acc + bias + residual",
    "weight_norm": "tanh(acc + bias)",
}


@on_each_device
@pytest.mark.usefixtures("always_wins")
def test_what_surrounds_a_convolution_is_fused_into_it(device, dtype, layout):
    from convprof.problems.sources import load_problems

    model, x = Fusions().eval().to(dtype), torch.randn(2, 16, 10, 8).to(dtype)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
        model, x = model.to(device), x.to(device, memory_format=layout)
        fast, choices = compiled(model)
        assert_as_accurate(fast(x), model(x), exact)
    assert [each.reason for each in choices] == [None] * 14
    problems = {each.name: load_problems([each.problem])[0] for each in choices}
    assert {name: problems[name].epilogue.expr for name in FUSED} == FUSED
    assert (problems["padded"].size, problems["padded"].pad) == ((10, 8), ((3, 1), (1, 2)))
    assert [(problems[name].size, problems[name].filter) for name in ("grown", "stretched", "uneven", "filled")] == [
        ((10, 8), (4, 4)),
        ((10, 8), (3, 5)),
        ((15, 12), (3, 3)),
        ((10, 10), (3, 3)),
    ]


@pytest.mark.usefixtures("always_wins", "freezing")
def test_an_upsampling_is_also_folded_under_freezing_with_channels_last(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # or freezing replaces every convolution on a CPU
    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 6, 3, padding=1)).eval().bfloat16()
    x = torch.randn(2, 4, 5, 3).to(torch.bfloat16, memory_format=torch.channels_last)
    with torch.no_grad():
        fast, choices = compiled(model)
        torch.testing.assert_close(fast(x), model(x), atol=2e-2, rtol=2e-2)
    assert ["transposed=true" in each.problem for each in choices] == [True]


class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(8, 16, 3, 2, 1, bias=False), norm(16)
        self.depthwise, self.last = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ConvTranspose2d(16, 8, 3, 2)

    def forward(self, x):
        x = functional.silu(self.norm(self.first(x)))
        return self.last(torch.tanh(self.depthwise(x) + x))


@on_each_device
@pytest.mark.usefixtures("always_wins")
def test_training_gives_pytorchs_losses_gradients_and_running_statistics(device, dtype, layout):
    start, images = Trained().to(dtype), torch.randn(4, 8, 12, 9).to(dtype)

    def train(model, call, x):
        x, results = x.detach().requires_grad_(), []
        for _ in range(2):
            y = call(x)
            gradients = torch.autograd.grad(y.float().square().mean(), [x, *model.parameters()])
            with torch.no_grad():
                for parameter, gradient in zip(model.parameters(), gradients[1:], strict=True):
                    parameter -= 0.1 * gradient
            results += [y, torch.cat([each.flatten() for each in gradients])]
        return [*results, model.norm.running_var]

    exact = copy.deepcopy(start).double()
    ours, theirs = (copy.deepcopy(start).to(device, memory_format=layout) for _ in range(2))
    (fast, choices), x = compiled(ours), images.to(device, memory_format=layout)
    assert_as_accurate(train(ours, fast, x), train(theirs, theirs, x), train(exact, exact, images.double()))
    layers = ("first", "depthwise", "last")
    assert {(each.name, each.op, each.reason) for each in choices} == {
        (name, op, None) for name in layers for op in ("fprop", "dgrad", "wgrad")
    }
    assert next("residual" in each.problem for each in choices if (each.name, each.op) == ("depthwise", "dgrad"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_autocast_no_layer_has_a_launch_for_its_conversions_or_its_counter(monkeypatch, device):
    from convprof.api.compiler import backend, timings

    def slow_pytorch(entrants, device):  # which on a CPU has no 16-bit gradients to time
        ours = timings.timings([each for each in entrants if each[1] == timings.OWN], device)
        return dict.fromkeys(entrants, timings.Timing("torch", {}, 1e9, None)) | ours

    def batch(graph, hooks, rewrite=backend.batch_small_operators):
        rewrite(graph, hooks)
        batched.extend(len(node.args[0]) for node in graph.nodes if "foreach" in str(node.target))

    def gradients(call, model, x):
        with torch.autocast(device, torch.bfloat16):
            y = call(x)
        return torch.autograd.grad(y.float().sin().mean(), [model[0].first.weight, model[0].depthwise.weight])

    monkeypatch.setattr(backend, "timings", slow_pytorch)
    monkeypatch.setattr(backend, "batch_small_operators", batch)
    start, images, batched = nn.Sequential(Trained(), norm(8)), torch.randn(4, 8, 12, 9), []
    start[1].num_batches_tracked += 5
    exact = copy.deepcopy(start).double()
    model, x = (each.to(device, memory_format=torch.channels_last) for each in (start, images))
    fast, choices = compiled(model)
    found = gradients(fast, model, x)
    assert [int(each.num_batches_tracked) for each in (model[0].norm, model[1])] == [1, 6]
    assert_as_accurate(found, gradients(model, model, x), gradients(exact, exact, images.double()))
    assert batched == [5, 2]  # three filters and two biases; two counters
    wgrads = [(each.reason, "out_dtype=fp32" in each.problem) for each in choices if each.op == "wgrad"]
    assert wgrads == [(None, True)] * 3
    assert not any(torch.equal(each, each.bfloat16().float()) for each in found)


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("batch", "group", "instance", "layer"):
            self.add_module(name, nn.Conv2d(16, 64, 3, padding=1))
        self.norms = nn.ModuleList([norm(64), nn.GroupNorm(4, 64), nn.InstanceNorm2d(64)])

    def forward(self, x):
        batch = self.norms[0](self.batch(x))
        others = self.norms[1](self.group(x) + batch), self.norms[2](self.instance(x))
        return batch, *others, functional.layer_norm(self.layer(x), x.shape[-1:])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("always_wins")
def test_a_norm_gets_its_statistics_from_the_layer_before_it(device):
    from convprof.problems.sources import load_problems

    def step(call, model, x):
        with torch.no_grad():
            return [*call(x), model.norms[0].running_mean, model.norms[0].running_var]

    start, images = Norms().bfloat16(), torch.randn(3, 16, 10, 8).bfloat16() + 1
    exact = copy.deepcopy(start).double()
    ours, theirs = (copy.deepcopy(start).to(device, memory_format=torch.channels_last) for _ in range(2))
    (fast, choices), x = compiled(ours), images.to(device, memory_format=torch.channels_last)
    assert_as_accurate(step(fast, ours, x), step(theirs, theirs, x), step(exact, exact, images.double()))
    assert {each.name: (each.reason, load_problems([each.problem])[0].statistics) for each in choices} == {
        "batch": (None, "batch"),
        "group": (None, "image"),
        "instance": (None, "image"),
        "layer": (None, None),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("always_wins", "freezing")
def test_frozen_1d_layers_run_with_channels_last_and_no_copy_of_their_filters(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        monkeypatch.setattr("convprof.api.compiler.layers._needs_channels_last", lambda call: True)
    first = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 32, 3))
    model = nn.Sequential(first, nn.LeakyReLU(0.25), nn.ConvTranspose1d(32, 8, 4, 2)).eval().to(device)
    filters, operator = [], pytest.importorskip("convprof.api.compiler.operator")
    call = operator._LayerCall.__call__
    monkeypatch.setattr(operator._LayerCall, "__call__", lambda *given: filters.append(given[2]) or call(*given))
    with torch.no_grad():
        fast, choices = compiled(model)
        for length in (40, 53, 77):
            x = torch.randn(2, 16, length, device=device)
            torch._dynamo.mark_dynamic(x, 2)
            torch.testing.assert_close(fast(x), model(x), atol=5e-3, rtol=5e-3)
    assert [(each.reason, "ncw" in each.problem) for each in choices] == [(None, False)] * 2
    assert (len(filters), len({each.data_ptr() for each in filters})) == (6, 2)


@on_each_device
def test_the_operator_copies_tensors_that_do_not_lie_as_its_kernel_needs(device, dtype, layout):
    from convprof.api.compiler.operator import LAYER, Choice
    from convprof.problems.sources import load_problems

    (problem,) = load_problems(["n=2 c=8 size=6 k=8 filter=3 pad=1 dtype=fp32 epilogue={bias:true,beta:1}"])
    x, w, residual = (torch.randn(shape).to(device, memory_format=layout) for shape in map(problem.shape, "xwy"))
    bias = torch.randn(9, device=device)[1:]
    found = LAYER(x, w, bias, residual, [], Choice(problem, "numpy" if device == "cpu" else "direct", {}).text)
    exact = functional.conv2d(x.double(), w.double(), bias.double(), padding=1) + residual
    torch.testing.assert_close(found, exact.float(), atol=1e-4, rtol=0)


def test_a_gradient_is_taken_alone_only_if_it_wins_by_much_and_choices_are_cached(monkeypatch):
    from convprof.api.compiler import backend

    def timings(wgrad_us, entrants, device, measure=backend.timings):
        from msgspec.structs import replace

        rigged = {("own", "wgrad"): wgrad_us, ("own", "fprop"): 300.0}
        found = measure(entrants, device)
        return {key: replace(each, time_us=rigged.get((key[1], key[0].op), 200.0)) for key, each in found.items()}

    model, x = nn.Conv1d(4, 6, 3), torch.randn(2, 4, 9, requires_grad=True)
    for wgrad_us, verdict in [(100.0, "numpy"), (190.0, "numpy saves less than a call of its own costs the host")]:
        monkeypatch.setattr(backend, "timings", partial(timings, wgrad_us))
        fast, choices = compiled(model)
        found, wanted = (
            torch.autograd.grad(each(x).square().sum(), [x, *model.parameters()]) for each in (fast, model)
        )
        torch.testing.assert_close(found, wanted)
        assert {each.op: each.kernel or each.reason for each in choices} == {
            "fprop": "numpy is not faster",
            "dgrad": "numpy is not faster",
            "wgrad": verdict,
        }
        monkeypatch.setattr("convprof.api.compiler.timings.Supervisor", None)
        torch.compiler.reset()


class Resizable(Trained):
    def __init__(self):
        super().__init__()
        self.vocoder = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3, padding=2, dilation=2))

    def forward(self, x):
        y = super().forward(functional.pad(x, (0, 1))).flatten(2)
        return functional.leaky_relu(self.vocoder(y), 0.25) + y


@on_each_device
@pytest.mark.usefixtures("always_wins")
def test_other_batches_and_sizes_need_no_new_graph_or_build(monkeypatch, device, dtype, layout):
    from convprof.api.compiler.backend import compile_graph

    def step(call, model, x):
        y = call(x := x.detach().requires_grad_())
        gradients = torch.autograd.grad(y.float().square().mean(), [x, *model.parameters()])
        return y, gradients[0], torch.cat([each.flatten() for each in gradients[1:]])

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # with its layouts, Inductor itself fixes the width
    model, choices = Resizable().eval().to(dtype), []
    exact, model = copy.deepcopy(model).double(), model.to(device)
    fast = torch.compile(model, backend=partial(compile_graph, tell=choices.append), dynamic=True)
    for n, *size in [(4, 12, 9), (3, 7, 20), (7, 21, 5)]:
        images = torch.randn(n, 8, *size).to(dtype)
        x = images.to(device, memory_format=layout)
        assert_as_accurate(step(fast, model, x), step(model, model, x), step(exact, exact, images.double()))
        monkeypatch.setattr("convprof.backends.cuda.compilers.cached", None)
    assert [(each.reason, "dynamic=n+size" in each.problem) for each in choices] == [(None, True)] * 12


def test_the_name_alone_finds_the_back_end_and_a_dynamic_filter_is_left_to_inductor(caplog):
    assert [each.name for each in entry_points(group="torch_dynamo_backends", name="convprof")] == ["convprof"]
    seen = []
    options = {"post_grad_custom_post_pass": seen.append}
    fast = torch.compile(lambda x, w: functional.conv1d(x, w), backend="convprof", dynamic=True, options=options)
    with caplog.at_level(logging.INFO, "convprof"):
        x, w = torch.randn(2, 4, 9), torch.randn(6, 4, 3)
        torch.testing.assert_close(fast(x, w), functional.conv1d(x, w))
    assert (len(seen), caplog.text.count("left alone: its filter, stride or padding is dynamic")) == (1, 1)


def test_a_device_that_cannot_be_used_is_a_warning(monkeypatch):
    def refuse(*arguments):
        raise convprof.InputError("the GPU cannot be used")

    monkeypatch.setattr("convprof.api.compiler.timings.Supervisor", refuse)
    model, x = nn.Conv1d(4, 5, 3, bias=False), torch.randn(2, 4, 9)
    fast, choices = compiled(model)
    with pytest.warns(RuntimeWarning, match="to Inductor: the GPU cannot be used"), torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
    assert [each.reason for each in choices] == ["the GPU cannot be used"]


def test_with_other_hooks_the_model_is_left_to_inductor(monkeypatch):
    from torch._inductor import custom_graph_pass

    monkeypatch.delattr(custom_graph_pass, "CustomGraphPass")
    model, x = nn.Conv1d(4, 6, 3, bias=False), torch.randn(2, 4, 9)
    fast, choices = compiled(model)
    with pytest.warns(RuntimeWarning, match="does not know the Inductor of PyTorch .*CustomGraphPass"), torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
    assert choices == []


@pytest.mark.parametrize(("after_ms", "verdict"), [(1.0, "2.00× as fast."), (2.0, "is returned as it was.")])
def test_optimize_returns_the_faster_model_and_changes_no_state(monkeypatch, after_ms, verdict):
    times_ms = iter([2.0, after_ms] * 3)
    monkeypatch.setattr("convprof.api.compiler.optimize._milliseconds", lambda step: step() and next(times_ms))
    model, x = nn.Sequential(nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6)), torch.randn(2, 4, 9)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result, report = convprof.optimize(model, x)
    assert (result is model, str(report).splitlines()[0].endswith(verdict)) == (after_ms == 2, True)
    assert [(each.name, each.op) for each in report.layers] == [("0", "fprop"), ("0", "wgrad")]
    assert 0 <= report.largest_difference < 1e-5 < report.largest_output
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (state, generator), rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters())


def test_optimize_refuses_what_is_not_a_model():
    with pytest.raises(convprof.MismatchError, match="model is a str"):
        convprof.optimize("resnet50")


@pytest.mark.gpu
@pytest.mark.usefixtures("always_wins")
def test_optimize_with_cuda_graphs_reads_the_current_weights():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32), nn.SiLU())
    model, x = model.eval().cuda().half(), torch.randn(4, 3, 32, 32, device="cuda").half()
    with torch.no_grad():
        fast, report = convprof.optimize(model, x, mode="reduce-overhead")
        model[0].weight.mul_(2)
        torch.testing.assert_close(fast(x), model(x), atol=5e-3, rtol=5e-3)
    assert (all(each.kernel for each in report.layers), len(report.layers)) == (True, 2), report


@pytest.mark.gpu
@pytest.mark.usefixtures("always_wins")
def test_forbidding_tf32_after_compiling_gives_true_fp32(monkeypatch):
    model, x = nn.Conv2d(32, 32, 3).cuda(), torch.randn(4, 32, 16, 16, device="cuda")
    with torch.no_grad():
        exact, (fast, _) = copy.deepcopy(model).double()(x.double()).cpu(), compiled(model)
        with_tf32 = error(fast(x), exact)
        monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
        assert error(fast(x), exact) < 1e-6 < with_tf32
