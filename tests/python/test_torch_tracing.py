"""Where PyTorch's tracing differs from eager, a compiled model follows eager."""

import pytest
import torch
import torch.nn.functional as F
from eager_twin import assert_same_gradients, assert_same_result
from helpers import assert_close, fused, model_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import tailfuse


@torch.library.custom_op("tailfuse_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x.mT.contiguous().mT * 2


doubled.register_fake(lambda x: x.new_empty(x.shape))


# Each takes channels that lie innermost.
OTHER_STRIDES = [
    lambda x: F.max_pool1d(x, 2),
    lambda x: F.batch_norm(x, None, None, training=True),
    lambda x: F.batch_norm(x.double(), None, None, training=True).float(),
    lambda x: F.group_norm(x.unflatten(2, (2, -1)), 2).flatten(2),
    lambda x: F.logsigmoid(x),
    lambda x: F.rrelu(x, training=True),
    lambda x: x.cumsum_(2),
    lambda x: F.dropout(x, inplace=True),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("op", OTHER_STRIDES)
def test_contiguous_and_masks_follow_eager_strides(op, dynamic):
    def forward(m, x):
        y = op(m.fc(x).mT).mT
        frames = y.contiguous().as_strided((2, 2, 16), (24, 8, 1)).relu()
        return F.dropout(y.contiguous()).flatten(1) + F.dropout(y).flatten(1) + frames.sum()

    model = model_of(forward, fc=nn.Linear(8, 16))
    inputs = [torch.randn(3, 6, 8), torch.randn(2, 10, 8)][: 1 + dynamic]
    assert_same_result(model, *inputs, dynamic=dynamic)


@pytest.mark.parametrize("tail", [lambda y: y, lambda y: y.mT.contiguous(), lambda y: y.flatten(1)])
@pytest.mark.parametrize("op", OTHER_STRIDES[:2])
def test_results_have_eager_strides_and_nothing_falls_back(op, tail):
    model = model_of(lambda m, x: tail(op(m.fc(x).mT)), fc=nn.Linear(8, 16))
    assert_same_result(model, torch.randn(2, 6, 8), strict=True)


@pytest.mark.parametrize("op", OTHER_STRIDES)
def test_backward_through_channels_that_lie_innermost(op):
    model = model_of(
        lambda m, x: m.b(op(m.a(x).mT * 2).mT.relu()), a=nn.Linear(8, 16), b=nn.Linear(16, 4)
    )
    assert_same_gradients(model, torch.randn(2, 6, 8))


def test_a_custom_op_whose_fake_has_other_strides():
    def forward(m, x):
        return doubled(x.tanh()).contiguous().as_strided((2, 4), (3, 1)) + 1

    assert_same_result(model_of(forward), torch.randn(3, 5))


@pytest.mark.parametrize("shape", [(3, 20, 1), (3, 1, 1), (1, 20, 1), (3, 1, 4)])
def test_conv1d_with_an_axis_of_one_element(shape):
    model = model_of(lambda m, x: m.conv(x.mT).relu(), conv=nn.Conv1d(shape[2], 12, 3, padding=1))
    assert_same_result(model, torch.randn(shape), strict=True)


def test_strides_that_the_model_asks_for_are_eagers():
    def forward(m, x):
        y = F.batch_norm(x.mT, None, None, training=True)
        return y.as_strided((2, 3, 4), y.stride())

    model, x = model_of(forward), torch.randn(2, 6, 8)
    with pytest.warns(RuntimeWarning, match="runs in eager.*as_strided"):
        assert_same_result(model, x)
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"strict is set.*as_strided"):
        fused(model)(x)


def test_a_forward_pass_whose_backward_pass_cannot_be_traced():
    model, x = model_of(lambda m, x: m.fc(x).sigmoid().mul_(2), fc=nn.Linear(8, 4)), torch.ones(8)
    with pytest.warns(Warning, match="runs in eager|Error detected"):
        assert_close(fused(model, strict=False)(x), model(x))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("mode", "rank"),
    [("nearest", 2), ("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)],
)
def test_a_scale_that_keeps_or_doubles_the_size(mode, rank, dynamic):
    def forward(m, x):
        return F.interpolate(x * m.gain, scale_factor=(1.1, 2.15, 1.1)[:rank], mode=mode)

    model = model_of(forward, gain=torch.ones(()))
    inputs = [torch.randn(2, 3, *[size] * rank) for size in (5, 12)[: 1 + dynamic]]
    assert_same_gradients(model, *inputs, dynamic=dynamic)


def test_an_interpolation_falls_back_as_one_op():
    x = torch.randn(1, 2, 3, 3).double()
    report = tailfuse.explain(nn.UpsamplingBilinear2d(scale_factor=2), x)
    assert report.fallback_ops == ["aten.upsample_bilinear2d.default"]


def test_other_backends_trace_as_they_did():
    x = torch.randn(1, 2, 3, 3)
    tables = dict(torch.ops.aten.upsample_nearest2d.vec.py_kernels)
    dispatch = torch._subclasses.FakeTensorMode.dispatch
    fused(nn.Upsample(scale_factor=2))(x)
    with pytest.raises(Exception, match="strict is set"):
        fused(lambda x: x.erfc())(x)
    assert torch.ops.aten.upsample_nearest2d.vec.py_kernels == tables
    assert torch._subclasses.FakeTensorMode.dispatch is dispatch
    assert not torch._inductor.config.fallback_random


@pytest.mark.parametrize(
    "unused",
    [
        F.dropout,
        F.dropout1d,
        torch.randn_like,
        lambda x: F.dropout(x, 1.0),
        lambda x: F.dropout(x.erfc()).erfc(),
        lambda x: checkpoint(F.dropout, x, use_reentrant=False),
    ],
)
def test_a_draw_whose_result_is_unused(unused):
    def forward(m, x):
        m.auxiliary(unused(x))
        return F.dropout(m.main(x))

    model = model_of(forward, auxiliary=nn.Linear(16, 4), main=nn.Linear(16, 32))
    assert_same_result(model, torch.randn(3, 16))
    assert_same_gradients(model, torch.randn(3, 16))


def test_a_view_and_its_detached_twin():
    def forward(m, x):
        y = m.fc(x).t()
        return y, y.detach()

    model, x = model_of(forward, fc=nn.Linear(8, 3)), torch.randn(3, 8)
    assert_close(fused(model)(x), model(x))


CUTS = {
    "apart": lambda x: (x[:2].clone(), x[1:3].clone()),
    "side by side": lambda x: (x[:2], x[2:]),
    "overlapping": lambda x: (x[:2], x[1:3]),
    "overlapping later": lambda x: (x[2:], x[1:3]),
    "overlapping, with no base": lambda x: (x[:2].detach(), x[1:3].detach()),
    "through NumPy": lambda x: (x[:2], torch.from_numpy(x.numpy()[1:3])),
    "the same": lambda x: (x[:2],) * 2,
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", CUTS)
@pytest.mark.filterwarnings("ignore:tailfuse")
def test_a_changed_input_that_overlaps_another_in_some_calls(first, dynamic, grad, request):
    if torch.__version__ < "2.12" and (first, dynamic, grad) == ("overlapping", False, True):
        reason = "AOTAutograd refuses the traced overlap when it comes again with no base"
        refusal = pytest.RaisesExc(AssertionError, match="non-differentiable view input mutations")
        request.applymarker(pytest.mark.xfail(reason=reason, raises=refusal, strict=True))
    model = model_of(lambda m, a, b: m.fc(a.mul_(2) + b), fc=nn.Linear(4, 3))
    fast = fused(model, strict=False, dynamic=dynamic)
    for cut in (CUTS[first], *CUTS.values()):
        ours, theirs = (torch.arange(16.0).view(4, 4) for _ in range(2))
        with torch.set_grad_enabled(grad):
            assert_close((fast(*cut(ours)), ours), (model(*cut(theirs)), theirs))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("cut", ["overlapping", "overlapping, with no base"])
@pytest.mark.filterwarnings("ignore:tailfuse")
def test_a_view_of_an_input_that_overlaps_a_changed_one(cut, grad):
    model = model_of(lambda m, a, b: (m.fc(a.mul_(2)), b[1], a.t()), fc=nn.Linear(4, 3))
    ours, theirs = (CUTS[cut](torch.arange(16.0).view(4, 4)) for _ in range(2))
    with torch.set_grad_enabled(grad):
        assert_close(fused(model, strict=False)(*ours), model(*theirs))


@torch.no_grad()
def test_strict_refuses_an_overlap_but_not_neighbours():
    fast, x = fused(lambda a, b: a.mul_(2) + b), torch.ones(4, 4)
    fast(*CUTS["apart"](x))
    assert_close(fast(*CUTS["side by side"](x)), torch.full((2, 4), 3))
    with pytest.raises(tailfuse.Error, match="overlaps another"):
        fast(*CUTS["overlapping"](x))
