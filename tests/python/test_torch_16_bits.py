"""bfloat16 and float16 under PyTorch: converted models, mixed ones, and autocast."""

import copy
import functools
import itertools
import math
import random

import level2
import pytest
import test_torch_ops as ops
import test_torch_types as types
import torch
import torch.nn.functional as F
from helpers import fused, layouts, model_of, network, sampled, through_engine
from narrow import CONVERTED, MODES, NARROW, assert_within_rule, check_model, converted
from pointwise_calls import CALLS
from torch import nn

import tailfuse

each_type = pytest.mark.parametrize("dtype", NARROW, ids=str)
each_mode = pytest.mark.parametrize("mode", MODES, ids=str)
FLOATS = torch.float32, *NARROW


def one_in(step, cases):
    return sampled(cases, keep=cases[::step])


def assert_same_numbers(got, expected):
    """Zeros keep their signs."""
    torch.testing.assert_close(got, expected, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), expected.signbit() | expected.isnan())


def every_value(dtype):
    return torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)


@each_type
def test_every_value_is_cast_as_in_eager(dtype):
    x = every_value(dtype)
    for to in (*FLOATS, torch.bool):
        assert_same_numbers(through_engine(lambda x, to=to: x.to(to, copy=True), x), x.to(to))
    whole = x[x.float().abs() < 2**31]
    assert torch.equal(through_engine(lambda x: x.int(), whole), whole.int())


@each_type
def test_floats_and_integers_round_to_the_nearest_even_value(dtype):
    values = every_value(dtype).double()
    ties = ((values[1:] + values[:-1]) / 2).float()
    largest = torch.finfo(dtype).max
    edges = [largest * (1 + share * torch.finfo(dtype).eps) for share in (0.2, 0.25, 0.26, 0.5)]
    near = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    x = torch.cat([values.float(), ties, *near, torch.tensor(edges)])
    for given in (x, torch.arange(-70000, 70000)):
        stored, spelled = through_engine(lambda x: (x.to(dtype), x.to(dtype).float() * 1), given)
        assert_same_numbers(stored, given.to(dtype))
        assert_same_numbers(spelled, given.to(dtype).float())


@each_type
def test_a_comparison_sees_what_eager_would(dtype):
    def function(x, scalar):
        return x == 0.1, x > scalar, x * 3 >= 1.1, (x * 7).floor(), (x * x).isinf()

    x = every_value(dtype)
    given = x[x.float().abs() > 1e-4], torch.tensor(0.3)
    for got, expected in zip(through_engine(function, *given), function(*given), strict=True):
        assert_same_numbers(got, expected)


@each_type
def test_a_scalar_or_a_size_is_not_rounded_before_it_multiplies(dtype):
    def function(x, scalar):
        return x * scalar, x / x.shape[0]

    x, scalar = torch.randn(2049, 3).to(dtype), torch.tensor(1 + torch.finfo(dtype).eps / 2)
    exact = function(x.double(), scalar.double())
    assert_within_rule(fused(function, dynamic=True)(x, scalar), function(x, scalar), exact)


NAMESAKES = [
    eval("lambda x: " + call.format(x="x", y="x.flip(0)")) for op in CALLS for call in CALLS[op]
]


@pytest.mark.parametrize("mode", CONVERTED, ids=str)
@pytest.mark.parametrize("function", one_in(3, [*ops.POINTWISE, *ops.REDUCTIONS, *NAMESAKES]))
def test_function(function, mode):
    check_model(function, [layouts(torch.randn(8, 6, 7, 9))[1]], mode, fused)


@each_mode
@pytest.mark.parametrize("function", one_in(8, types.FUNCTIONS))
@torch.no_grad()
def test_indexing_stores_and_products(function, mode):
    check_model(function, [torch.randn(4, 6, 5, 7), torch.tensor([2, 0, 3, 1])], mode, fused)


@each_mode
@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("loss", one_in(7, types.LOSSES))
def test_loss(loss, mode):
    def function(x, y):
        each = loss(x, y, reduction="none").flatten()
        return torch.cat([each, *(loss(x, y, reduction=how)[None] for how in ("mean", "sum"))])

    check_model(function, list(torch.randn(2, 6, 4, 5)), mode, fused)


LAYERS = [
    *(lambda make=make: (make(), (4, 6, 7, 9)) for make in ops.LAYERS_2D),
    *(lambda make=make: (make(), (2, 6, 4, 5, 7)) for make in ops.LAYERS_3D),
    *(lambda make=make: (make(), (8, 6, 11)) for make in ops.LAYERS_1D),
]


@each_mode
@pytest.mark.parametrize("make", one_in(13, LAYERS))
@torch.no_grad()
def test_layer(make, mode):
    layer, shape = make()
    model = model_of(lambda m, x: m.layer(x).tanh(), layer=layer)
    for x in layouts(torch.randn(shape))[:2]:
        check_model(model, [x], mode, functools.partial(fused, dynamic=False))


@each_type
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_norms_take_16_bits_with_float32_parameters(dtype, training):
    def forward(m, x):
        return *(norm(x) for norm in m.norms), F.group_norm(x, 2, None, m.norms[0].bias)

    norms = [nn.BatchNorm2d(64), nn.GroupNorm(4, 64), nn.LayerNorm(5)]
    norms.append(nn.InstanceNorm2d(64, affine=True, track_running_stats=True))
    model = model_of(forward, norms=nn.ModuleList(norms)).train(training)
    x = (torch.randn(3, 64, 4, 5) + 3).to(dtype)
    own, twin, wide = copy.deepcopy(model), copy.deepcopy(model), converted(model, torch.float64)
    assert_within_rule(fused(own)(x), twin(x), wide(x.double()))
    torch.testing.assert_close(list(own.buffers())[:3], list(twin.buffers())[:3])


@pytest.mark.parametrize("mode", sampled(MODES, keep=MODES[::3]), ids=str)
@torch.no_grad()
def test_a_network_at_several_sizes(mode, torch_translations):
    def at_sizes(model):
        return lambda *images: [model(x) for x in images]

    images = [torch.randn(2, 3, size, size) for size in (12, 20, 32)]
    model, images = mode.convert((network(), images))
    exact = at_sizes(converted(model, torch.float64))(*converted(images, torch.float64))
    with mode.context():
        got = at_sizes(fused(model, dynamic=True, freeze=mode in MODES[::2]))(*images)
        assert_within_rule(got, at_sizes(model)(*images), exact)
    assert len(torch_translations) < len(images)


@each_mode
@torch.no_grad()
def test_attention(mode):
    def forward(m, x, hidden):
        q = m.project(x).unflatten(-1, (4, 8)).transpose(1, 2)
        least = torch.zeros_like(hidden, dtype=q.dtype).masked_fill(
            hidden, torch.finfo(q.dtype).min
        )
        weights = (q @ q.mT / 3 + least).softmax(
            -1, dtype=torch.promote_types(q.dtype, torch.float)
        )
        return (
            F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], is_causal=True, enable_gqa=True),
            F.scaled_dot_product_attention(q, q, q, ~hidden),
            F.scaled_dot_product_attention(q, q, q, least),
            weights.to(q.dtype) @ q,
            m.heads(x, x, x, need_weights=False)[0],
            m.layer(m.project(x)),
        )

    model = model_of(
        forward,
        project=nn.Linear(32, 32),
        heads=nn.MultiheadAttention(32, 4, batch_first=True),
        layer=nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
    )
    hidden = torch.ones(20, 20, dtype=torch.bool).triu(3)
    check_model(model.eval(), [torch.randn(2, 20, 32), hidden], mode, fused)


@each_type
@torch.no_grad()
def test_autocast_inside_the_function_and_outputs_from_the_pool(dtype):
    def forward(m, x):
        with torch.autocast("cpu", dtype):
            y = m.conv(x).relu_()
        return y, y + x[:, :1]

    model = model_of(forward, conv=nn.Conv2d(2, 32, 1))
    x = layouts(torch.randn(1, 2, 256, 256))[1]
    assert_within_rule(fused(model)(x), model(x), converted(model, torch.float64)(x.double()))


@each_type
def test_an_input_changes_in_place_and_keeps_its_type(dtype):
    def function(x, y):
        x.mul_(y).add_(y[0], alpha=0.3)[1:, ::2] = y[1:, ::2].exp()
        return x.sum(1)

    x, y = torch.randn(64, 40).to(dtype), torch.randn(64, 40)
    xs = x.clone(), x.clone(), x.double()
    sums = fused(function)(xs[0], y), function(xs[1], y), function(xs[2], y.double())
    assert_within_rule(*zip(xs, sums, strict=True))


@each_mode
def test_training_draws_eagers_masks_and_finds_its_gradients(mode):
    def step(net):
        def run(x):
            y = net(x)
            slopes = (torch.arange(y.numel()) % 7 - 3).view(y.shape).to(y.dtype)
            with torch.autocast("cpu", enabled=False):
                gradients = torch.autograd.grad(y, list(net.parameters()), slopes)
            return y, torch.cat([each.flatten() for each in gradients]), torch.randint(99, (5,))

        return run

    layers = nn.Conv2d(4, 32, 3), nn.BatchNorm2d(32), nn.GELU(), nn.Dropout(0.3), nn.Linear(8, 16)
    model, x = mode.convert((nn.Sequential(*layers), torch.randn(8, 4, 10, 10)))
    wide, wide_x = converted((model, x), torch.float64)
    seen = []
    for net, given in ((fused(copy.deepcopy(model)), x), (model, x), (wide, wide_x)):
        torch.manual_seed(1)
        with mode.context():
            seen.append((step(net)(given), list(net.buffers())))
    assert_within_rule(*seen)


def unaligned(x):
    memory = bytearray(x.nbytes + 1)
    return torch.frombuffer(memory, dtype=x.dtype, offset=1).view(x.shape).copy_(x)


@each_type
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_unaligned_and_negated_tensors(dtype, freeze):
    def forward(m, ids, x):
        return m.norm(m.fc(m.words(ids) * x))

    parts = {"words": nn.Embedding(9, 48), "fc": nn.Linear(48, 80), "norm": nn.LayerNorm(80)}
    model = model_of(forward, **parts).to(dtype)
    ids, x = torch.tensor([3, 8, 0]), torch.randn(48, 3).to(dtype).t()
    expected = fused(copy.deepcopy(model), freeze=freeze)(ids, x)
    for weight in model.parameters():
        weight.data = unaligned(weight)
    fast = fused(model, freeze=freeze)
    for given in (unaligned(x.t()).t(), torch._neg_view(-x)):
        assert torch.equal(fast(ids, given), expected)


@torch.no_grad()
def test_precision_bf16_is_no_worse_than_rounded_operands():
    model, x = nn.Linear(256, 128, bias=False), torch.randn(96, 256)
    exact = F.linear(x.double(), model.weight.double())
    rounded = F.linear(x.bfloat16().float(), model.weight.bfloat16().float())
    assert_within_rule(fused(model, precision="bf16")(x), rounded, exact)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn, torch.int8], ids=str)
def test_the_summary_names_a_type_that_the_engine_lacks(dtype):
    def function(x, w):
        return F.linear(x, w.to(x.dtype)).relu()

    x, w = torch.randn(4, 8).bfloat16(), torch.randn(3, 8).to(dtype)
    report = tailfuse.explain(function, x, w)
    assert report.fallback_ops == ["aten._to_copy.default"]
    assert f"it uses {dtype}, not " in report.summary


STEPS = [
    *(torch.tanh, F.gelu, F.silu, F.relu, F.hardswish, lambda x: x * 1.7 - 0.3, F.normalize),
    *(lambda x: x.softmax(1), lambda x: x - x.mean(-1, True), lambda x: x * x.flip(1).sigmoid()),
    *(lambda x: F.max_pool2d(x, 3, 1, 1), lambda x: F.avg_pool2d(x, 2, 1), lambda x: x.mT),
    *(lambda x: F.pad(x, (1, 0, 0, 1), value=0.1), lambda x: x.cumsum(2) / 3, lambda x: x[..., 1:]),
    *(lambda x: x @ x.mT / 8, lambda x: torch.cat([x, x.sin().exp2()], 2), nn.Dropout(0.2)),
]


class RandomModel(nn.Module):
    """Layers of all three types, with a cast before each, and sums of values of any two."""

    def __init__(self, rng):
        super().__init__()
        makers = [
            lambda: nn.Conv2d(8, 8, 3, padding=1, groups=rng.choice([1, 2, 8])),
            lambda: nn.ConvTranspose2d(8, 8, 2),
            lambda: nn.GroupNorm(2, 8),
            lambda: nn.BatchNorm2d(8, track_running_stats=False),
        ]
        dtypes = [rng.choice(NARROW), *rng.choices(FLOATS, k=rng.randint(1, 2))]
        self.layers = nn.ModuleList(rng.choice(makers)().to(dtype) for dtype in dtypes)
        self.tails = [rng.choices(STEPS, k=rng.randint(1, 3)) for _ in dtypes]
        self.skips = [rng.random() < 0.4 for _ in dtypes]

    def forward(self, x):
        for layer, tail, skips in zip(self.layers, self.tails, self.skips, strict=True):
            y = layer(x.to(layer.weight.dtype))
            x = y + x[:, :, :1, :1] if skips else y
            for step in tail:
                x = step(x)
        return x


@pytest.mark.parametrize("seed", sampled(range(200), keep=range(12)))
@torch.no_grad()
def test_random_model_of_mixed_types(seed):
    rng = random.Random(seed)
    model = RandomModel(rng)
    x = rng.choice(layouts(torch.randn(4, 8, 12, 14))).to(model.layers[0].weight.dtype)
    fast = fused(model, freeze=rng.random() < 0.3, dynamic=rng.random() < 0.1)
    seen = []
    for call, given in ((fast, x), (model, x), converted((model, x), torch.float64)):
        torch.manual_seed(1)
        seen.append(call(given))
    assert_within_rule(*seen)


@pytest.mark.long
@pytest.mark.usefixtures("collected")
@torch.no_grad()
def test_a_language_model_as_it_loads_generates_in_the_engine(torch_translations):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert model.dtype == torch.bfloat16
    ids, count = torch.randint(1000, 20000, (1, 9)), 12
    model.forward, eager = fused(model.forward), model.forward
    named = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    got = model.generate(ids, output_logits=True, return_dict_in_generate=True, **named)
    assert len(torch_translations) <= 3  # The prompt, the first step, and all later ones.

    def logits():
        return eager(got.sequences[:, :-1]).logits[0, -count:]

    ours, expected = torch.cat(got.logits).bfloat16(), logits()
    model.double()
    assert_within_rule(ours, expected, logits())


PROBLEMS = list(itertools.product(range(1, 101), MODES))
QUICK = list(zip((6, 11, 82, 94), MODES, strict=True))


@pytest.mark.parametrize("case", sampled(PROBLEMS, keep=QUICK), ids="{0[0]}-{0[1]}".format)
@pytest.mark.usefixtures("collected")
@torch.no_grad()
def test_level2_problem(case):
    number, mode = case
    net, (x, *others) = level2.load(number)
    # One error says little, so a problem with few outputs gets more inputs.
    outputs = len(x) * math.prod(level2.problems()[number]["output"]["shape"][1:])
    more = [torch.empty_like(x).uniform_(-1, 1) for _ in range(min(7, 128 // outputs))]
    xs = [x, *more]

    def forward(own, *inputs):
        return torch.stack([own.net(each, *inputs[len(xs) :]) for each in inputs[: len(xs)]])

    def compile_net(own):
        own.net = fused(own.net)
        return own

    check_model(model_of(forward, net=net), [*xs, *others], mode, compile_net)
