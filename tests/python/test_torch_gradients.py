"""A backward pass that computes values again still gives eager's gradients."""

import pytest
import torch
import torch.nn.functional as F
from eager_twin import assert_same_gradients, saved_sizes
from helpers import assert_close, fused, model_of
from torch import nn
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("tailfuse_tests::peak", mutates_args=())
def peak(x: torch.Tensor) -> torch.Tensor:
    return x.amax(1, keepdim=True)


peak.register_fake(lambda x: x.new_empty(x.shape[0], 1))
peak.register_autograd(
    lambda ctx, gradient: gradient * torch.eq(*ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output),
)


class Middle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.abs().median(1, keepdim=True).values
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * ((x == y).float() - (x == -y).float())


def scatter_max(h):
    target = (torch.arange(h.shape[0]) % 6)[:, None].expand_as(h)
    return h.new_zeros(6, 32).scatter_reduce(0, target, h, "amax", include_self=False)


def with_aminmax(compare):
    is_old = torch.__version__ < "2.12"
    return pytest.param(compare, marks=pytest.mark.skipif(is_old, reason="it has no derivative"))


COMPARING = [
    scatter_max,
    peak,
    Middle.apply,
    with_aminmax(lambda h: torch.sub(*torch.aminmax(h.unflatten(1, (4, 8)).mT, dim=2))),
    lambda h: torch.cdist(h, torch.linspace(-0.2, 0.2, 160).view(5, 32), p=torch.inf),
    lambda h: h.median() + h.nanmedian() + h.norm(-torch.inf, 1),
    with_aminmax(
        lambda h: torch.aminmax(h.amax(1)).min + torch.aminmax(F.max_pool1d(h, 2), dim=1).min
    ),
    lambda h: (h - h.topk(4).values[:, -1:].detach()).relu(),
    lambda h: h.clamp(max=h.abs().kthvalue(30, keepdim=True).values.detach()),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("compare", COMPARING)
def test_values_that_are_compared_have_the_same_bits(compare, dynamic):
    model = model_of(lambda m, x: compare(m.fc(x).tanh()), fc=nn.Linear(64, 32))
    inputs = [torch.randn(rows, 64) for rows in (96, 80)[: 1 + dynamic]]
    assert_same_gradients(model, *inputs, dynamic=dynamic)


def test_comparing_inside_a_checkpoint():
    def forward(m, x):
        h = m.fc(x).tanh()
        return checkpoint(lambda h: scatter_max(h) + peak(h * 3).sum(), h, use_reentrant=False)

    assert_same_gradients(model_of(forward, fc=nn.Linear(64, 32)), torch.randn(96, 64))


def test_a_fallback_unfuses_no_more_than_its_own_input():
    def forward(m, x):
        return m.fc(F.max_pool2d(m.conv(x).relu(), 4).erfc().logcumsumexp(1))

    model = model_of(forward, conv=nn.Conv2d(2, 16, 3, padding=1), fc=nn.Linear(8, 3))
    x = torch.randn(4, 2, 32, 32)
    assert max(saved_sizes(fused(model, strict=False), x)) == x.numel()


def test_residual_added_in_place_after_a_graph_break():
    def forward(m, x):
        h = m.stem(x)
        torch._dynamo.graph_break()
        branch = m.fc(h.relu())
        torch._dynamo.graph_break()
        h += branch
        return h

    model = model_of(forward, stem=nn.Linear(8, 8), fc=nn.Linear(8, 8))
    assert_same_gradients(model, torch.randn(3, 8))


@pytest.mark.parametrize("rows", [2, 300])
@pytest.mark.parametrize("changed", ["queue", "fc.bias", "fc.weight"])
def test_state_that_eager_does_not_save_may_change(changed, rows):
    def step(call, x):
        y = call(x)
        call.state_dict()[f"_orig_mod.{changed}" if hasattr(call, "_orig_mod") else changed].zero_()
        return y

    model = model_of(lambda m, x: (m.fc(x).tanh() @ m.queue.clone()).tanh(), fc=nn.Linear(8, 4))
    model.register_buffer("queue", torch.randn(4, 16))
    assert_same_gradients(model, torch.randn(rows, 8), step=step, strict=True)


@pytest.mark.parametrize(
    "first", [torch.erfc, lambda h: h.logcumsumexp(1), lambda h: h.mT @ h, torch.exp2]
)
def test_a_result_that_eager_does_not_save_may_change(first):
    def forward(m, x):
        h = first(m.fc(x)) * 1
        kept = h.flip(0)
        return kept, kept.tanh()

    def step(call, x):
        kept, y = call(x)
        return y + kept.add_(1)

    assert_same_gradients(model_of(forward, fc=nn.Linear(8, 4)), torch.randn(3, 8), step=step)


def test_large_frozen_weights_are_not_copied():
    model = nn.Sequential(nn.Linear(300, 200).requires_grad_(False), nn.ReLU(), nn.Linear(200, 2))
    assert max(saved_sizes(fused(model), torch.randn(3, 300))) == 3 * 200


def test_as_strided_of_a_slice_that_the_call_changes():
    def forward(m, state):
        y = m.fc(state.as_strided((4, 8), (16, 1)) * 2).tanh()
        state.add_(1)
        return y

    model = model_of(forward, fc=nn.Linear(8, 8))
    assert_same_gradients(model, torch.randn(4, 16), step=lambda call, x: call(x[:, :8]))


def test_buffer_that_both_passes_update():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.count = count
            count.add_(1)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            ctx.count.add_(gradient.sum())
            return gradient * 2, None

    model = model_of(lambda m, x: Counted.apply(m.fc(x), m.count).tanh(), fc=nn.Linear(8, 4))
    model.register_buffer("count", torch.zeros(()))
    assert_same_gradients(model, torch.randn(3, 8), torch.randn(3, 8))


DRAWS = [
    lambda h: F.dropout(h),
    lambda h: F.dropout1d(h),
    lambda h: F.rrelu(h, training=True),
    lambda h: h * torch.randn(h.shape) * torch.bernoulli(h.detach().sigmoid()),
]


@pytest.mark.parametrize("budget", [0.0, 0.3, None])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_is_made_once_under_a_memory_budget_or_a_checkpoint(draw, budget):
    def forward(m, x):
        def block(x):
            return m.b(draw(m.a(x)).erfc())

        return checkpoint(block, x, use_reentrant=False) if budget is None else block(x)

    model = model_of(forward, a=nn.Linear(16, 64), b=nn.Linear(64, 4))
    with torch._functorch.config.patch(activation_memory_budget=1.0 if budget is None else budget):
        assert_same_gradients(model, torch.randn(8, 16))


def test_a_checkpoint_or_a_budget_saves_no_fallback_and_dropout_only_its_mask():
    model = model_of(
        lambda m, x: m.b(F.dropout(m.a(x).erfc())), a=nn.Linear(4, 64), b=nn.Linear(64, 4)
    )
    x = torch.randn(50, 4)
    assert saved_sizes(fused(model, strict=False), x).count(50 * 64) == 3
    wrapped = fused(lambda x: checkpoint(model, x, use_reentrant=False), strict=False)
    assert saved_sizes(wrapped, x).count(50 * 64) == 1
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert saved_sizes(fused(model, strict=False), x).count(50 * 64) == 1


def test_a_draw_in_the_backward_pass_stays_there():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.rand(4)

    model = model_of(lambda m, x: Noisy.apply(m.fc(x) * torch.rand(4)), fc=nn.Linear(8, 4))
    assert_same_gradients(model, torch.randn(3, 8), step=lambda call, x: call(x) * torch.rand(4))


def test_a_layer_kept_out_of_autocast():
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            return m.fc(x).tanh()

    def step(call, x):
        with torch.autocast("cpu"):
            return call(x)

    assert_same_gradients(model_of(forward, fc=nn.Linear(64, 32)), torch.randn(4, 64), step=step)


def test_autocast_around_the_backward_pass_changes_nothing():
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(4, 64)
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    loss = fused(model)(x).sum()
    with torch.autocast("cpu"):
        assert_close(torch.autograd.grad(loss, model.parameters()), expected)


def test_a_result_that_overlaps_itself():
    model = model_of(lambda m, x: m.fc(x).tanh().as_strided((2, 3), (2, 1)), fc=nn.Linear(8, 4))
    assert_same_gradients(model, torch.randn(3, 8))


def test_the_result_of_a_batched_product_may_change():
    model = model_of(lambda m, x: x @ m.w, w=torch.randn(8, 4))
    assert_same_gradients(model, torch.randn(2, 3, 8), step=lambda call, x: call(x).mul_(2))


@pytest.mark.parametrize("last", [torch.tanh, torch.exp, lambda h: h.softmax(1).t()])
def test_the_result_of_a_checkpoint_may_change(last):
    """Eager saves nothing that a checkpoint makes, though its last op would save its result."""

    def forward(m, x):
        y = checkpoint(lambda x: last(m.fc(x)), x, use_reentrant=False)
        return y, (y + 1).prod(1)

    def step(call, x):
        y, products = call(x)
        loss = (y * y.new_tensor([1.0, 2.0, 3.0])).sum() + products.sum()
        y.detach().fill_(3)
        return loss

    assert_same_gradients(model_of(forward, fc=nn.Linear(8, 3)), torch.randn(3, 8), step=step)


def test_a_graph_may_be_retained_after_one_that_was_not():
    model, x = nn.Sequential(nn.Linear(8, 4), nn.Dropout(), nn.Tanh()), torch.randn(3, 8)
    fast = fused(model)
    fast(x).sum().backward()
    loss = fast(x).sum()
    first = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
    assert_close(torch.autograd.grad(loss, model.parameters()), first)
