"""Each rule against eager: values, and strides for every input layout."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_close,
    assert_like_eager,
    layouts,
    model_of,
    significant_strides,
    through_engine,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from pointwise_calls import CALLS
from torch import nn

# What `test_namesake_of_a_pointwise_op` does not reach: other names, and ops of several steps.
POINTWISE = [
    *(torch.reciprocal, torch.clone, F.relu6, F.selu, F.hardtanh),
    *(F.softshrink, F.tanhshrink, F.softsign, F.logsigmoid, F.celu, F.rrelu),
    lambda x: F.celu(x, 0.3) + F.threshold(x, 0.2, -7) + F.glu(x, 1).sum(),
    lambda x: F.glu(x, 1),
    lambda x: x**0.5 + x**-0.5,
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.softplus(x, beta=-2, threshold=1),
    lambda x: F.elu(x, 0.3),
    lambda x: x.contiguous() * 2,
    lambda x: 2 - x**2 + x**3 / 7,
    lambda x: torch.add(x, x.tanh(), alpha=-2) + torch.sub(x, 3, alpha=2),
    lambda x: x.clamp(min=0.2) + x.clamp(max=-0.1) + x.clamp(1, -1) + x.clamp_min(0),
    lambda x: torch.maximum(x, x * x).minimum(torch.tensor(0.5)),
    lambda x: x.mean(1, keepdim=True) * x,
    lambda x: x.sum(0) - x,
]
REDUCTIONS = [
    lambda x: x.sum(),
    lambda x: x.mean(2).repeat(2, 1, 3, 1),
    lambda x: x.amax(1, keepdim=True).expand(3, -1, 4, -1, -1).tanh(),
    lambda x: x.mean((0, -1)),
    lambda x: x.amax((1, 2), keepdim=True),
    lambda x: x.amin(2) - x.min() + x.max(),
    lambda x: x.max(1).values + x.min(1)[0],
    lambda x: x.logsumexp(1),
    lambda x: x.var((1, 3)) + x.std(correction=0),
    lambda x: x.norm(dim=1) + x.norm(1, 1) + torch.linalg.vector_norm(x, torch.inf, 1) + x.norm(),
    lambda x: F.normalize(x),
    lambda x: F.softmin(x, 2),
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(-1),
    lambda x: x.transpose(1, 2).flatten(1).tanh(),
    lambda x: x.tanh().permute(0, 2, 3, 1).unsqueeze(1).exp().squeeze(1),
]
LAYERS_2D = [
    lambda: nn.Conv2d(6, 20, 3, padding=1),
    lambda: nn.Conv2d(6, 9, (2, 3), stride=(2, 1), dilation=(1, 2), groups=3, bias=False),
    lambda: nn.Conv2d(6, 4, 1).to(memory_format=torch.channels_last),
    lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, output_padding=1, groups=2),
    lambda: nn.Linear(9, 17),
    lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    lambda: nn.AdaptiveAvgPool2d((3, 4)),
    lambda: nn.AdaptiveAvgPool2d(1),
    lambda: nn.AdaptiveMaxPool2d((3, 4)),
    lambda: nn.AdaptiveMaxPool2d(1),
    lambda: nn.RMSNorm((7, 9)),
    lambda: nn.Softmax2d(),
    lambda: nn.LayerNorm((7, 9)),
    lambda: nn.GroupNorm(2, 6),
    lambda: nn.InstanceNorm2d(6),
    lambda: nn.BatchNorm2d(6),
    lambda: nn.BatchNorm2d(6).eval(),
    lambda: nn.BatchNorm2d(6, affine=False, track_running_stats=False),
    lambda: nn.PReLU(6),
    lambda: nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
]
LAYERS_3D = [
    lambda: nn.Conv3d(6, 5, 3, padding=1),
    lambda: nn.Conv3d(6, 6, 2, groups=2),
    lambda: nn.ConvTranspose3d(6, 5, 3, 2),
    lambda: nn.MaxPool3d(2, dilation=(1, 1, 2)),
    lambda: nn.AvgPool3d(2, padding=1),
    lambda: nn.AdaptiveAvgPool3d((2, 3, 2)),
    lambda: nn.AdaptiveMaxPool3d((2, 3, 9)),
    lambda: nn.GroupNorm(3, 6),
    lambda: nn.BatchNorm3d(6),
]
LAYERS_1D = [
    lambda: nn.Conv1d(6, 5, 3, 2, 4),
    lambda: nn.ConvTranspose1d(6, 5, 4, 3),
    lambda: nn.MaxPool1d(2),
    lambda: nn.AvgPool1d(3, 2),
    lambda: nn.AdaptiveMaxPool1d(4),
    lambda: nn.RMSNorm(11, eps=0.1, elementwise_affine=False),
    lambda: nn.BatchNorm1d(6),
    lambda: nn.GroupNorm(1, 6),
]


@pytest.mark.parametrize("function", POINTWISE + REDUCTIONS)
def test_function(function):
    model = model_of(lambda m, x: function(x))
    for x in layouts(torch.randn(2, 6, 7, 9)):
        assert_like_eager(model, x, dynamic=False)


@pytest.mark.parametrize("call", [call for calls in CALLS.values() for call in calls])
def test_namesake_of_a_pointwise_op(call):
    test_function(eval("lambda x: " + call.format(x="x", y="x.mean(0)")))


def test_every_namesake_is_called():
    assert [op for op in CALLS if hasattr(F, op) or hasattr(torch, op)] == [
        op for op in CALLS if CALLS[op]
    ]


@pytest.mark.parametrize(
    ("make", "shape"),
    [(make, (2, 6, 7, 9)) for make in LAYERS_2D]
    + [(make, (batch, 6, 4, 5, 7)) for make in LAYERS_3D for batch in (1, 2)]
    + [(make, (2, 6, 11)) for make in LAYERS_1D],
)
def test_layer(make, shape):
    model = model_of(lambda m, x: torch.tanh(m.layer(x)), layer=make())
    for x in layouts(torch.randn(shape)):
        assert_like_eager(model, x, dynamic=False)


@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (-0.5, 2), (0, 1)])
def test_addmm_factors(beta, alpha):
    addend = torch.randn(4, 1) if beta else torch.full((4, 1), torch.nan)
    model = model_of(
        lambda m, x: torch.addmm(m.c, x, m.w, beta=beta, alpha=alpha), c=addend, w=torch.randn(3, 5)
    )
    assert_like_eager(model, torch.randn(4, 3))


def test_norms_with_a_bias_but_no_weight():
    def forward(m, x):
        return F.layer_norm(x, [4], None, m.b) + F.group_norm(x, 2, None, m.b)

    assert_like_eager(model_of(forward, b=torch.randn(4)), torch.randn(3, 4, 4))


@st.composite
def scattered(draw, shape):
    shape = [draw(st.sampled_from([n, n, 1])) for n in shape][draw(st.integers(0, 1)) :]
    order = draw(st.permutations(range(len(shape))))
    base = torch.randn([shape[axis] * draw(st.sampled_from([1, 1, 2])) for axis in order])
    return base.permute([order.index(i) for i in range(len(shape))])[tuple(map(slice, shape))]


@given(st.data(), st.lists(st.integers(1, 4), min_size=2, max_size=5))
@settings(max_examples=150)
def test_pointwise_strides_follow_eager(data, shape):
    x, y = data.draw(scattered(shape)), data.draw(scattered(shape))

    def function(x, y):
        return (x * y + 1).tanh()

    got, expected = through_engine(function, x, y), function(x, y)
    assert_close(got, expected)
    assert significant_strides(got) == significant_strides(expected)


@given(st.data(), st.integers(1, 3), st.booleans())
@settings(max_examples=150)
def test_any_convolution_matches_pytorch(data, rank, transposed):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    groups, ins, outs = (data.draw(st.integers(1, most)) for most in (3, 4, 20))
    kernel, stride, padding, dilation = each(1, 4), each(1, 3), each(0, 2), each(1, 2)
    extra = [min(n, s - 1) * transposed for n, s in zip(each(0, 2), stride, strict=True)]
    x = torch.randn(data.draw(st.integers(1, 2)), groups * ins, *each(7, 9))
    w = torch.randn(*((groups * ins, outs) if transposed else (groups * outs, ins)), *kernel) / 4
    x, w = (data.draw(st.sampled_from(layouts(t)[:2])) for t in (x, w))
    inputs = x, w, torch.randn(groups * outs)

    def function(*tensors):
        return torch.convolution(*tensors, stride, padding, dilation, transposed, extra, groups)

    got = through_engine(function, *inputs)
    assert_close(got, function(*(t.double().contiguous() for t in inputs)))
    assert significant_strides(got) == significant_strides(function(*inputs))


def test_pool_geometries_match_pytorch():
    for size, window, stride, ceil in itertools.product(
        (4, 5, 7), (2, 3, 4), (1, 2, 3), (False, True)
    ):

        def function(x, window=window, stride=stride, ceil=ceil):
            largest = F.max_pool2d(x, window, stride, 1, ceil_mode=ceil)
            return largest, *(
                F.avg_pool2d(x, window, stride, 1, ceil, pad) for pad in (True, False)
            )

        x = torch.randn(1, 3, size, size + 1) - 3
        assert_close(through_engine(function, x), function(x))
