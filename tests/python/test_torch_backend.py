"""A compiled model behaves like the model."""

import copy
import gc
import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_like_eager, fused, model_of
from torch import nn
from torch._dynamo.utils import counters

import tailfuse
from tailfuse import _core


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 20, 3)
        self.scale = nn.Parameter(torch.rand(20, 1, 1) + 0.5)

    def forward(self, x):
        return F.max_pool2d(torch.tanh(self.conv(x)) * self.scale, 2)


def image(batch=2, height=10, width=12):
    return torch.randn(batch, 3, height, width)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)


def test_backend_is_found_without_an_import():
    result = python(
        "import sys, torch\n"
        "y = torch.compile(torch.nn.ReLU(), backend='tailfuse')(torch.tensor([-1.0, 2.0]))\n"
        "print(y.tolist(), 'tailfuse._core' in sys.modules)"
    )
    assert result.stdout == "[0.0, 2.0] True\n", result.stderr


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda m: m.conv.weight.data.mul_(-2),
        lambda m: m.conv.weight.detach().numpy().fill(0.1),
        lambda m: m.load_state_dict(Net().state_dict()),
        lambda m: m.scale.data[::2].neg_(),
    ],
)
def test_changed_weights_are_seen(change):
    model, x = Net(), image()
    fast = fused(model)
    with torch.no_grad():
        before = fast(x)
        change(model)
        assert_close(fast(x), model(x))
        assert not torch.allclose(before, model(x))


def test_inference_mode():
    with torch.inference_mode():
        model, x = Net(), image()
        for freeze in (False, True):
            assert_close(fused(model, freeze=freeze)(x), model(x))


@torch.no_grad()
def test_frozen_instances_keep_their_own_weights_and_free_them():
    x = image()
    gc.collect()
    held = _core.memory_use().in_use
    models = [Net(), Net()]
    for i in (0, 1, 0, 1):
        assert_close(fused(models[i], freeze=True)(x), models[i](x))
    assert _core.memory_use().in_use > held
    for _ in range(5):  # New weights at the addresses of freed ones.
        models[0] = None
        gc.collect()
        models[0] = Net()
        assert_close(fused(models[0], freeze=True)(x), models[0](x))
    models.clear()
    gc.collect()
    assert _core.memory_use().in_use <= held


@torch.no_grad()
def test_freeze_packs_parameters_once_and_activations_always():
    model = model_of(lambda m, x, y: m.fc(x) @ y, fc=nn.Linear(4, 5))
    fast, x, y = fused(model, freeze=True), torch.randn(3, 4), torch.randn(5, 6)
    before = fast(x, y)
    y.mul_(2)
    model.fc.weight.data.zero_()
    assert_close(fast(x, y), 2 * before)


def trainable():
    def forward(m, x):
        y = F.max_pool2d(F.gelu(m.norm(m.conv(x))), 2)
        return m.group(F.dropout(y, 0.4, training=True) + y.mean(1, keepdim=True))

    return model_of(
        forward, conv=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8), group=nn.GroupNorm(2, 8)
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_statistics_and_dropout_equal_eager(dynamic, layout):
    model, inputs = trainable(), [image().contiguous(memory_format=layout) for _ in range(2)]
    twin = copy.deepcopy(model)
    seen = []
    for module, call in ((twin, twin), (model, fused(model, dynamic=dynamic))):
        torch.manual_seed(1)
        leaves = [x.clone().requires_grad_() for x in inputs]
        outputs = [call(x) for x in leaves]  # Two forward passes before one backward, as in a GAN.
        sum(y.sin().mean() for y in outputs).backward()
        seen.append(
            [outputs, [t.grad for t in (*leaves, *module.parameters())], list(module.buffers())]
        )
    assert_close(seen[1], seen[0])
    assert model.norm.num_batches_tracked == 2


@torch.no_grad()
@pytest.mark.parametrize(
    "dropout", [nn.Dropout, nn.Dropout2d, nn.AlphaDropout, nn.FeatureAlphaDropout]
)
def test_dropout_is_no_fallback_and_draws_what_eager_draws(dropout):
    def forward(m, x):
        y = m.drop(m.norm(m.net(x)))
        return m.drop(y.softmax(1)) + torch.empty_like(y).bernoulli_(0.5)

    model = model_of(forward, net=Net(), norm=nn.GroupNorm(2, 20), drop=dropout(0.3))
    for x in (image(), image().contiguous(memory_format=torch.channels_last)):
        seen = []
        for call in (model, fused(model)):
            torch.manual_seed(3)
            seen.append([call(x), call(x), torch.rand(3)])
        assert_close(*seen)


@torch.no_grad()
def test_shape_errors_are_raised_as_in_eager():
    model = Net()
    fast = fused(model, dynamic=True)
    fast(image())
    for x in (torch.randn(2, 4, 10, 12), image(2, 2, 12), image(2, 3, 12), torch.randn(3, 9)):
        for call in (model, fast):
            with pytest.raises(RuntimeError):
                call(x)
    x = image()
    assert_close(fast(x), model(x))


def test_forked_child_runs_the_compiled_model():
    result = python(
        "import os, torch\n"
        "torch.set_grad_enabled(False)\n"
        "fast = torch.compile(torch.nn.Conv2d(8, 32, 3), backend='tailfuse')\n"
        "x = torch.randn(4, 8, 64, 64)\n"
        "y = fast(x).numpy()\n"
        "if (child := os.fork()) == 0:\n"
        "    os._exit(0 if (fast(x).numpy() == y).all() else 1)\n"
        "print(os.waitpid(child, 0)[1])"
    )
    assert result.stdout == "0\n", result.stderr


def test_forward_with_grad_fuses_and_saves_no_intermediate():
    model, x = Net(), image(4, 40, 40)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        fast = fused(model)
        fast(x)
        saved.clear()
        y = fast(x)
    assert 0 < max(saved) <= x.numel() < 4 * 20 * 38 * 38
    y.add_(1).sum().backward()
    assert model.conv.weight.grad.abs().sum() > 0


def test_float64_falls_back():
    model, x = Net().double(), image().double()
    assert torch.equal(fused(model, strict=False)(x), model(x))
    assert "aten.convolution.default" in tailfuse.explain(model, x).fallback_ops


@torch.no_grad()
def test_many_sizes_add_no_recompilation():
    def forward(m, x):
        y = m.net(x)
        return y.view(y.shape[0], -1).softmax(1) * y.shape[2], y.shape[3] + 1

    model = model_of(forward, net=Net())

    def graphs_compiled_by(fast):
        torch.compiler.reset()
        before = counters["stats"]["unique_graphs"]
        for i in range(80):
            x = image(2 + i % 5, 8 + i, 9 + i % 7)
            assert_close(fast(x), model(x))
        return counters["stats"]["unique_graphs"] - before

    # Some releases of PyTorch add guards of their own while tracing.
    unavoidable = graphs_compiled_by(torch.compile(model, backend="aot_eager", dynamic=True))
    assert graphs_compiled_by(fused(model, dynamic=True)) == unavoidable < 8


@torch.no_grad()
def test_float_attribute_that_changes():
    model = model_of(lambda m, x: F.max_pool1d(x * m.factor, 2))
    fast, x = fused(model, strict=False), torch.randn(2, 3, 8)
    for model.factor in (2.0, -3.0, 0.5):
        assert_close(fast(x), model(x))


@torch.no_grad()
def test_pooled_outputs_stay_intact_and_are_reused():
    model = model_of(lambda m, x: x.tanh())
    fast, inputs = fused(model), [torch.randn(2, 4, 512, 512).permute(0, 3, 1, 2) for _ in range(3)]
    outputs = [fast(x) for x in inputs]
    assert_close(outputs, [x.tanh() for x in inputs])
    assert outputs[0].stride() == inputs[0].stride()
    address = outputs.pop().data_ptr()
    assert fast(inputs[0]).data_ptr() == address
    tailfuse.empty_cache()
    assert _core.memory_use().idle == 0


@torch.no_grad()
def test_mutation_and_aliasing():
    def forward(m, x):
        x.mul_(2)
        y = x.tanh()
        return y, y.t(), x[0]

    x = torch.randn(3, 4)
    original = x.clone()
    y, transposed, row = fused(model_of(forward))(x)
    assert_close([x, y], [original * 2, (original * 2).tanh()])
    assert (transposed.data_ptr(), row.data_ptr()) == (y.data_ptr(), x.data_ptr())


def test_four_threads_at_once():
    model, inputs = Net().requires_grad_(False), [image() for _ in range(40)]
    fast = fused(model)
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fast, inputs)), [model(x) for x in inputs])


def test_unsupported_op_runs_between_regions():
    model = model_of(lambda m, x: torch.logcumsumexp(m.net(x), 1)[:, 1:].relu(), net=Net())
    assert_like_eager(model, image(), strict=False)
    report = tailfuse.explain(model, image())
    assert report.fallback_ops == ["aten.logcumsumexp.default"]
    assert "region 2" in str(report)
    assert "aten.logcumsumexp.default: the engine has no such op" in str(report)
    with pytest.raises(Exception, match=r"strict is set.*aten\.logcumsumexp\.default"):
        fused(model)(image())


def test_pool_whose_indices_are_used_falls_back():
    model, x = model_of(lambda m, x: F.max_pool2d(x.tanh(), 2, return_indices=True)), image()
    assert_close(fused(model, strict=False)(x), model(x))
    assert tailfuse.explain(model, x).fallback_ops == ["aten.max_pool2d_with_indices.default"]


def test_empty_tensors():
    assert_like_eager(Net(), image(0))
    assert_like_eager(model_of(lambda m, x: x.sum(0)), torch.randn(0, 3), strict=False)


def test_explain_leaves_the_model_the_inputs_and_the_generator_alone():
    model, x = trainable(), image().requires_grad_() * 2
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for _ in range(10):
        report = tailfuse.explain(model, x)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    for fact in ("region 1", "kernels:", "conv(", "GFLOP", "MB"):
        assert fact in str(report)


def test_rewrites_option_reaches_the_engine():
    assert "hoist_max_pool" in str(tailfuse.explain(Net(), image()))
    off = {"rewrites": {"hoist_max_pool": False}}
    assert "hoist_max_pool" not in str(tailfuse.explain(Net(), image(), options=off))


def test_modes_change_nothing_on_the_cpu_and_an_unknown_one_is_refused():
    model, x = Net().eval(), image()
    expected = fused(model)(x)
    beside = {"fullgraph": True, "dynamic": False}
    if "name" in inspect.signature(torch.compile).parameters:
        beside["name"] = "mine"
    for mode in torch._inductor.list_mode_options():
        fast = torch.compile(model, backend="tailfuse", mode=mode, **beside)
        assert torch.equal(fast(x), expected)
    with pytest.raises(Exception, match="unknown mode 'fastest'"):
        torch.compile(model, backend="tailfuse", mode="fastest")(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": True}, "unknown option 'frozen'"),
        ({"freeze": "no"}, "option freeze must be True or False"),
        ({"precision": "fp16"}, "option precision must be 'fp32', 'tf32' or 'bf16'"),
        ({"rewrites": {"magic": True}}, "unknown rewrite 'magic'"),
        ({"rewrites": ["winograd"]}, "option rewrites must map names"),
    ],
)
def test_bad_option(options, message):
    with pytest.raises(Exception, match=message):
        fused(Net(), **options)(image())
