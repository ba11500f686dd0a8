"""Integers, masks and the ops that come with them, against eager: types, values and strides."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from eager_twin import assert_same_gradients, saved_sizes
from helpers import assert_same_tensors, fused, layouts, model_of, sampled, through_engine
from narrow import assert_within_rule, converted
from torch import nn
from torch.utils import _pytree as pytree

import tailfuse
from tailfuse.torch import dtypes

TYPES = list(dtypes.NAMES)
UNARY = [
    *(torch.neg, torch.abs, torch.sign, torch.relu, torch.exp, torch.sin, torch.reciprocal),
    *(torch.floor, torch.round, torch.bitwise_not, torch.logical_not, torch.isnan, torch.isinf),
    *(torch.sum, torch.prod, torch.max, torch.any, torch.all, torch.argmax, torch.argmin),
    *(torch.triu, torch.tril, torch.nan_to_num, torch.zeros_like, torch.ones_like, torch.square),
    *(lambda x, to=to: x.to(to, copy=True) for to in TYPES),
    lambda x: (x.sum(1), x.amin(0), x.any(1, True), x.all((0, 1)), x.prod(0, True)),
    lambda x: (x.sum(0, dtype=torch.int32), x.mean(1, dtype=torch.float32), x.logsumexp(1)),
    lambda x: (x.cumsum(1), x.cumprod(0), x.cumsum(-1, dtype=torch.float32)),
    lambda x: (*x.max(1), *x.min(0, keepdim=True)),
    lambda x: (x.argmax(1), x.argmin(0, True), x.argmax(keepdim=True)),
    lambda x: (x.flip(0, -1), x.roll((1, -7, 2), (1, 0, -1)), x.roll(5), x.triu(-1), x.tril(2)),
    lambda x: (F.pad(x, (1, 2, 0, -1), value=1), x.repeat(2, 1, 3), x.t().contiguous()),
    lambda x: (x**0.5, x**3, x**5, x**1, x**0, 2**x, 1.5**x),
    lambda x: (x**-1.0, x**-2.0, x**1.7, x.exp2()),
    lambda x: (x.clamp(1, 2), x.clamp(0.5, 2), x.clamp(max=1), F.hardtanh(x, 1, 2)),
    lambda x: (x.masked_fill(x > 1, 1), x.masked_fill(x < 2, x[0, 0]), torch.where(x > 1, 2, x)),
    lambda x: (torch.where(x > 1, 2, 3), torch.where(x > 1, 0.5, x), torch.full_like(x, 1.5)),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.floor_divide, torch.remainder, torch.fmod),
    *(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.maximum, torch.minimum),
    *(torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, torch.logical_and, torch.logical_xor),
    *(torch.logical_or, torch.xlogy, torch.bitwise_left_shift, torch.bitwise_right_shift),
    lambda x, y: torch.add(x, y, alpha=3),
    lambda x, y: torch.rsub(x, y),
    lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    lambda x, y: torch.div(x, y, rounding_mode="floor"),
    lambda x, y: (x << y, x >> y),
    lambda x, y: torch.where(x > 1, x, y),
    lambda x, y: torch.cat([x, y[None]]),
    lambda x, y: x.clone().copy_(y),
    lambda x, y: torch.addcmul(x, x, y, value=2),
]


def drawn(dtype, shape, least=-3):
    """Without zeros if `least` is 1."""
    whole = torch.randint(least if dtype.is_signed else max(least, 0), 4, shape)
    return (whole * 1.25 if dtype.is_floating_point else whole).to(dtype)


def compare_where_eager_accepts(function, cases):
    compared = 0
    for arguments in cases:
        try:
            expected = function(*arguments)
        except (RuntimeError, TypeError, IndexError):
            continue
        tensors = [x for x in arguments if torch.is_tensor(x)]
        numbers = arguments[len(tensors) :]
        got = through_engine(lambda *given, rest=numbers: function(*given, *rest), *tensors)
        for i, (x, y) in enumerate(zip(*map(pytree.tree_leaves, (got, expected)), strict=True)):
            if y.dtype in dtypes.NARROW:  # Eager rounds more often, so the two may differ.
                exact = pytree.tree_leaves(function(*converted(arguments, torch.float64)))
                assert_within_rule(x, y, exact[i])
            else:
                assert_same_tensors(x, y)
        compared += 1
    assert compared


@pytest.mark.parametrize("function", UNARY)
def test_one_operand_of_each_type(function):
    compare_where_eager_accepts(function, [(drawn(dtype, (5, 3)).t(),) for dtype in TYPES])


@pytest.mark.parametrize("function", BINARY)
def test_two_operands_are_promoted_as_in_eager(function):
    others = [drawn(dtype, shape, least=1) for dtype in TYPES for shape in ([5], [])]
    cases = itertools.product([drawn(dtype, (3, 5)) for dtype in TYPES], [*others, 2, 1.5, True])
    compare_where_eager_accepts(function, cases)


def test_large_integers_never_pass_through_a_float():
    def function(x):
        return x * 3 + 1, x // 7, x.cumsum(0), x == x + 1, x.max(), x.argmax(), x.int()

    x = torch.tensor([2**62 + 1, 2**62 + 2, -(2**53) - 1])
    assert_same_tensors(fused(function)(x), function(x))
    assert_same_tensors(fused(lambda x: x + (2**53 + 1), strict=False)(x), x + (2**53 + 1))


def assigned(x, key, values):
    y = x.clone()
    y[key] = values
    return y


# x has shape [4, 6, 5, 7], and `i` holds four different indices below 4.
FUNCTIONS = [
    lambda x, i: F.embedding(i.view(2, 2).t(), x[0, 0], padding_idx=1).tanh(),
    lambda x, i: (x.index_select(2, i.int()), x.index_select(-1, i[0])),
    lambda x, i: x.gather(1, i.view(1, 2, 1, 2).expand(3, -1, 2, -1)),
    lambda x, i: (x[i], x[:, i - 4], x[:, i[:, None], i], x[i, :, i.int()], x[..., i, 2]),
    lambda x, i: (x[:, i, :, i[:, None]], x.take_along_dim(x.argmax(2, True), 2)),
    lambda x, i: (assigned(x, (slice(None), i), 3.0), assigned(x, (i, ..., i - 4), x[0, :, :, 0])),
    lambda x, i: x.index_put((i // 2,), x * 2, accumulate=True),
    lambda x, i: (assigned(x, x > 0, 0.5), assigned(x, (slice(None), x[0, :, :, 0] > 0), 2.0)),
    lambda x, i: (assigned(x, 1, x[0]), assigned(x, (..., slice(1, None, 2)), i[:3])),
    lambda x, i: (assigned(x, (slice(None), slice(-2), -1), 0), assigned(x, slice(3, 3), 1)),
    lambda x, i: (x.index_copy(1, i, x[:, 2:]), x.index_add(0, i // 2, x, alpha=2)),
    lambda x, i: (x.index_fill(2, i[:2] - 5, 7), F.one_hot(i.view(2, 2), 5)),
    lambda x, i: (
        x.scatter(3, i.expand(2, 6, 3, 4), x * 2) + x.scatter(0, i[0].expand(1, 2, 2, 2), 9)
    ),
    lambda x, i: x.scatter_add(1, (i // 2).view(1, 4, 1, 1).expand(4, 4, 5, 7), x),
    lambda x, i: (x.flip(1, 3), x.roll((1, -2), (1, 2)), x.triu(1), x.cumsum(1), x.cumprod(3)),
    lambda x, i: (*x.max(1), x.argmin(2), *torch.var_mean(x, 1), x.bool(), (x * 3).long()),
    lambda x, i: (x.masked_fill(x[0] > 0, -math.inf), torch.where(x < 0, x[0], i[1]), x.frac()),
    lambda x, i: (x.lerp(x[0], 0.3), x.lerp(x[0], 0.8), x.lerp(x[0], x[1]), x.addcdiv(x, x.exp())),
    lambda x, i: ((x / x.relu()).nan_to_num(1), x.log().isfinite(), (x / 0).isneginf()),
    lambda x, i: x + torch.arange(7) + torch.arange(13, -1, -2.0) + torch.arange(0.5, 2.25, 0.25),
    lambda x, i: x * torch.eye(5, 7) + torch.full((7,), 2) + x.new_ones(5, 1) - torch.zeros(1),
    lambda x, i: (x @ x.mT, x[0] @ x[:, :1].mT, x @ x[0, 0, 0], x[0, 0, 0] @ x[1, 0, 0]),
    lambda x, i: torch.baddbmm(x[0, 0, :, :1], x[0], x[1].mT, beta=0.5, alpha=2),
    lambda x, i: (torch.einsum("bijl,kl->bijk", x, x[0, 0]), torch.einsum("bijl,bkjl->bik", x, x)),
    lambda x, i: (F.pad(x, (2, 1, 0, 5), "circular"), F.pad(x, (-1, 2, 1, 0), "circular")),
    lambda x, i: F.interpolate(x, scale_factor=2, mode="bilinear"),
    lambda x, i: F.interpolate(x, (3, 11), mode="bilinear", align_corners=True),
    lambda x, i: F.interpolate(x, scale_factor=(1.1, 0.7), mode="bicubic"),
    lambda x, i: F.interpolate(x, (9, 1), mode="bicubic", align_corners=True),
    lambda x, i: F.interpolate(x[0], scale_factor=1.7, mode="linear"),
    lambda x, i: F.interpolate(x[None], scale_factor=(1.1, 2, 0.5), mode="trilinear"),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@torch.no_grad()
def test_function(function):
    fast, i = fused(function, dynamic=False), torch.tensor([2, 0, 3, 1])
    for x in layouts(torch.randn(4, 6, 5, 7))[:3]:
        assert_same_tensors(fast(x, i), function(x, i))


def classes(y):
    return (y > 0).long() + 2 * (y > 1)


LOSSES = [
    *(F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss),
    lambda x, y, **how: (
        F.huber_loss(x, y, delta=0.3, **how) + F.smooth_l1_loss(x, y, beta=2, **how)
    ),
    lambda x, y, **how: F.binary_cross_entropy(x.clamp(0, 1), y.sigmoid(), y[0].abs(), **how),
    lambda x, y, **how: F.binary_cross_entropy_with_logits(30 * x, y.sigmoid(), **how),
    lambda x, y, **how: F.binary_cross_entropy_with_logits(x, y, y[0], pos_weight=y[1], **how),
    lambda x, y, **how: F.kl_div(x.log_softmax(1), y.relu(), **how),
    lambda x, y, **how: F.cross_entropy(x, classes(y[:, 0]), **how),
    lambda x, y, **how: F.cross_entropy(x, y.softmax(1), label_smoothing=0.1, **how),
    lambda x, y, **how: F.cross_entropy(x[..., 0], classes(y[:, 0, 0]), label_smoothing=0.1, **how),
    lambda x, y, **how: F.nll_loss(
        x, classes(y[:, 0]) - 1, y[0, :, 0].exp(), ignore_index=-1, **how
    ),
    lambda x, y, **how: F.nll_loss(x[0, 0], classes(y[0, 0, 0]), **how),
    lambda x, y, **how: F.nll_loss(x[..., 0], classes(y[:, 0, 0]) * 0 - 100, **how),
    lambda x, y, **how: F.margin_ranking_loss(x, y, y.sign(), **how),
    lambda x, y, **how: F.hinge_embedding_loss(x, y.sign(), **how),
    lambda x, y, **how: F.cosine_embedding_loss(x[0], y[0], y[1, :, 0].sign(), **how),
    lambda x, y, **how: F.triplet_margin_loss(x, y, x * y, **how),
    lambda x, y, **how: F.poisson_nll_loss(x, y.abs(), **how),
]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("loss", LOSSES)
def test_loss(loss):
    def function(x, y):
        return [loss(x, y, reduction=how) for how in ("none", "mean", "sum")]

    x, y = torch.randn(2, 6, 4, 5)
    assert_same_tensors(fused(function)(x, y), function(x, y))


@pytest.mark.parametrize(
    ("function", "op", "wrong"),
    [
        (lambda x, i: F.embedding(i, x), "embedding", (5, -1)),
        (lambda x, i: x.index_select(0, i), "index_select", (7, -1)),
        (lambda x, i: x.gather(1, i[None]), "gather", (5, -2)),
        (lambda x, i: x[:, i], "index", (1 << 40, -6)),
        (lambda x, i: assigned(x, i, x[0]), "index_put", (5, -6)),
        (lambda x, i: x.scatter(0, i[None], 1), "scatter", (5, -1)),
        (lambda x, i: x.index_add(0, i, x[:2]), "index_add", (5, -1)),
        (lambda x, i: F.cross_entropy(x[:2], i), "nll_loss", (5, -1)),
    ],
)
def test_an_index_out_of_range_is_named_and_caught_as_eagers_is(function, op, wrong):
    fast, x, good = fused(function), torch.randn(5, 5), torch.tensor([1, 4])
    for index in wrong:
        with pytest.raises((IndexError, RuntimeError)) as eagers:
            function(x, torch.tensor([1, index]))
        with pytest.raises(tailfuse.Error, match=rf"aten\.{op}.*index {index} is out") as ours:
            fast(x, torch.tensor([1, index]))
        assert isinstance(ours.value, eagers.type)
        assert_same_tensors(fast(x, good), function(x, good))


def test_other_failures_name_their_op_and_module():
    model = model_of(lambda m, i: m.words(i), words=nn.Embedding(3, 4))
    with pytest.raises(IndexError, match=r"aten\.embedding\.default in words: index 3"):
        fused(model)(torch.tensor([3]))
    with pytest.raises(tailfuse.Error, match=r"aten\.remainder.* by 0"):
        fused(lambda x: 7 % x)(torch.arange(3))
    with pytest.raises(tailfuse.Error, match=r"binary_cross_entropy.* between 0 and 1"):
        fused(lambda x: F.binary_cross_entropy(x.sigmoid(), x))(torch.tensor([0.5, 1.5]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (torch.log(x / 8) / math.log(16) * 8).long(),  # T5's buckets of distances.
        lambda x: (torch.log(x / 16) / math.log(8) * 16).long(),
        lambda x: ((x / 49).floor(), x / 41 == 1, (x * 0.1 * 10).ceil(), (x * 0.1 + 0.7).trunc()),
    ],
)
def test_a_value_that_lies_on_a_step_falls_to_eagers_side(function):
    x = torch.arange(1.0, 600)
    assert_same_tensors(fused(function)(x), function(x))


def test_gradients_pass_through_indices_masks_and_a_loss():
    def forward(m, i):
        x = m.fc(m.words(i) + torch.arange(8).sin()).cumsum(1)
        best, where = x.max(-1, keepdim=True)
        x = torch.where(x > 0.1, x, x.gather(-1, (where + 1) % 8) * best).roll(1, 1).tril(3)
        x = F.interpolate(x, size=9, mode="linear") * (4 * x[..., :1]).round()
        return F.cross_entropy(x.mT, i, ignore_index=2, reduction="none")

    model = model_of(forward, words=nn.Embedding(9, 8, padding_idx=0), fc=nn.Linear(8, 8))
    assert_same_gradients(model, torch.randint(9, (3, 5)), strict=True)


def test_the_backward_pass_keeps_the_choices_of_the_forward_pass():
    model = model_of(
        lambda m, x: m.experts[m.router(x).argmax(1)],
        router=nn.Linear(8, 3),
        experts=torch.randn(3, 4),
    )
    assert saved_sizes(fused(model), torch.randn(5, 8)) == [5]


@torch.no_grad()
def test_an_integer_input_is_data_and_so_is_a_size(torch_translations):
    def function(x, step):
        angles = step[None, None] * torch.exp(-torch.arange(4) / 4)
        places = torch.arange(x.shape[1]) + x.shape[1]
        return x * angles.cos().sum() + places / x.shape[0]

    fast = fused(function, dynamic=True)
    for step, length in zip((999, 500, 1, 0), (5, 9, 30, 7), strict=True):
        arguments = torch.randn(length + 1, length), torch.tensor(step)
        assert_same_tensors(fast(*arguments), function(*arguments))
    assert len(torch_translations) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "shape", sampled([(), (1,), (0,), (0, 3), (2, 0), (2, 0, 1, 4)], keep=[(), (2, 0)])
)
def test_scalars_and_empty_tensors(shape):
    def first(x):
        return torch.zeros_like(x, dtype=torch.int64)

    functions = [
        *UNARY,
        lambda x: (x.roll(1), x.flip(0), x.cumsum(0), x.any(0), x.prod(0)),
        lambda x: (x.gather(0, first(x)), x.scatter(0, first(x), x), x.scatter(0, first(x), 1)),
        lambda x: (x.index_select(0, first(x).flatten()), x.index_fill(0, first(x).flatten(), 1)),
        lambda x: (F.embedding(first(x), torch.ones(2, 3)), torch.arange(x.numel()), x.argmax(-1)),
        lambda x: (F.mse_loss(x, x), F.binary_cross_entropy(x.sigmoid(), x * 0)),
        lambda x: F.cross_entropy(x, first(x).sum(1)),
        lambda x: (x @ x.mT, F.scaled_dot_product_attention(x, x, x)),
    ]
    for function, dtype in itertools.product(functions, (torch.float32, torch.int64)):
        x = drawn(dtype, shape)
        try:
            expected = function(x)
        except (RuntimeError, IndexError, ValueError):
            continue
        got = through_engine(function, x, may_fall_back=True)
        torch.testing.assert_close(got, expected, equal_nan=True)
