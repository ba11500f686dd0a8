"""Attention in each of PyTorch's forms, and whole transformers."""

import math

import judge
import pytest
import torch
import torch.nn.functional as F
from eager_twin import assert_same_gradients
from helpers import assert_close, assert_same_tensors, fused, model_of
from torch import nn

import tailfuse

sdpa = F.scaled_dot_product_attention


def spelled_out(q, k, v, mask):
    k, v = (x[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    scores = 5 * torch.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / 5)
    return scores.masked_fill(~mask, torch.finfo(q.dtype).min).softmax(-1) @ v


# Each takes [2, 4, 5 queries or 7 keys, 8], and a mask whose first row hides every key.
FORMS = [
    lambda q, k, v, mask: sdpa(q, k, v),
    lambda q, k, v, mask: sdpa(q, k, v, mask, scale=0.7),
    lambda q, k, v, mask: sdpa(q, k, v, mask[0, 0].log() + q[..., :1]),
    lambda q, k, v, mask: sdpa(q, k, v, is_causal=True),
    lambda q, k, v, mask: sdpa(k, q, q, is_causal=True),
    lambda q, k, v, mask: sdpa(q, k[:, :2], v[:, 2:], mask[:, :, 1:2], enable_gqa=True),
    lambda q, k, v, mask: sdpa(q, k, v[..., :3], mask),
    lambda q, k, v, mask: sdpa(q[0], k[0], v[0], mask[0]),
    lambda q, k, v, mask: sdpa(q[0, 0], k[0, 0], v[0, 0], is_causal=True),
    lambda q, k, v, mask: sdpa(q[None], k[None, :1], v[None, :1]),
    spelled_out,
]


def operands():
    mask = torch.rand(2, 1, 5, 7) < 0.7
    mask[:, :, 0] = False
    return *(torch.randn(2, length, 4, 8).transpose(1, 2) for length in (5, 7, 7)), mask


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_form_is_one_fused_stage(form):
    q, k, v, mask = operands()
    assert_same_tensors(fused(form)(q, k, v, mask), form(q, k, v, mask))
    assert "attend(" in str(tailfuse.explain(form, q, k, v, mask))


@pytest.mark.parametrize("form", [FORMS[0], FORMS[7]])
@torch.no_grad()
def test_a_nan_is_not_taken_for_a_masked_row(form):
    q, k, v, mask = operands()
    q[0, 1, 2, 3] = math.nan
    assert fused(form)(q, k, v, mask | True).isnan().sum() == 8


@pytest.mark.parametrize("form", [FORMS[i] for i in (1, 3, 5, 7, 10)])
def test_gradients_pass_through_a_fused_forward_pass(form):
    _, k, v, mask = operands()
    model = model_of(
        lambda m, x: form(m.fc(x), m.k, m.v, mask).tanh(), fc=nn.Linear(8, 8), k=k, v=v
    )
    assert_same_gradients(model, torch.randn(2, 4, 5, 8), strict=True)


def test_attention_with_dropout_draws_what_eager_draws():
    model = model_of(lambda m, x: sdpa(m.fc(x), x, x, dropout_p=0.3), fc=nn.Linear(8, 8))
    assert_same_gradients(model, torch.randn(2, 4, 5, 8))


PADDING = torch.arange(6) >= torch.tensor([[6], [4], [1]])
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    "named",
    [
        {},
        {"need_weights": False, "key_padding_mask": PADDING},
        {"average_attn_weights": False, "attn_mask": FUTURE, "key_padding_mask": PADDING},
    ],
)
@pytest.mark.parametrize("batch_first", [False, True])
@torch.no_grad()
def test_multihead_attention(batch_first, named):
    layer = nn.MultiheadAttention(16, 4, batch_first=batch_first).eval()
    layer.in_proj_bias.normal_()
    x = torch.randn(3, 6, 16) if batch_first else torch.randn(6, 3, 16)
    assert_close(fused(layer)(x, x, x, **named), layer(x, x, x, **named))


@pytest.mark.parametrize(("mask", "kind"), [(None, None), (FUTURE, 0), (PADDING, 1), (~PADDING, 1)])
@pytest.mark.filterwarnings("ignore:Converting mask")
@torch.no_grad()
def test_the_fast_path_of_multihead_attention(mask, kind):
    layer, x = nn.MultiheadAttention(16, 4), torch.randn(3, 6, 16)
    weights = layer.in_proj_weight, torch.randn(48), layer.out_proj.weight, torch.randn(16)

    def function(x):
        return torch._native_multi_head_attention(x, x, x, 16, 4, *weights, mask, True, True, kind)

    assert_same_tensors(fused(function)(x), function(x))


@pytest.mark.parametrize(
    ("named", "masks"),
    [
        ({}, {}),
        ({"norm_first": True, "activation": "gelu"}, {"src_key_padding_mask": PADDING}),
        (
            {"layer_norm_eps": 0.1},
            {"mask": FUTURE, "is_causal": False, "src_key_padding_mask": PADDING},
        ),
        ({"bias": False}, {"mask": FUTURE, "is_causal": True}),
    ],
)
@pytest.mark.parametrize("gradients", [False, True])
def test_a_transformer_encoder_is_one_region(named, masks, gradients, torch_translations):
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, **named)
    stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = model_of(lambda m, x: m.stack(x, **masks), stack=stack).eval()
    x = torch.randn(3, 6, 16)
    with torch.set_grad_enabled(gradients):
        assert_same_tensors(fused(model)(x), model(x))
    assert len(torch_translations) == 1


@torch.no_grad()
def test_a_growing_cache_of_keys_has_one_variant(torch_translations):
    def step(x, keys):
        keys = torch.cat([keys, fc(x).view(1, 1, 2, 8).transpose(1, 2)], 2)
        seen = torch.arange(keys.shape[2]) > keys.shape[2] - 6
        return sdpa(x.view(1, 2, 1, 8), keys, keys, seen[None]), keys

    fc, keys, fast = nn.Linear(16, 16), torch.randn(1, 2, 3, 8), fused(step)
    for _ in range(40):
        x = torch.randn(1, 1, 16)
        got, expected = fast(x, keys), step(x, keys)
        assert_same_tensors(got, expected)
        keys = got[1]
    assert len(torch_translations) == 2  # Dynamo takes the first length for fixed.


def pretrained(kind, name, attention):
    transformers = pytest.importorskip("transformers")
    named = {"attn_implementation": attention, "dtype": torch.float32}
    return getattr(transformers, kind).from_pretrained(name, **named).eval()


def padded_tokens(batch, length):
    mask = torch.arange(length) < torch.linspace(length, 3, batch)[:, None]
    return torch.randint(1000, 20000, (batch, length)) * mask, mask.long()


@pytest.mark.long
@pytest.mark.usefixtures("collected")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("name", "batch", "length"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 16, 128),
        ("distilbert/distilgpt2", 1, 256),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2, 48),
    ],
)
@torch.no_grad()
def test_a_text_model_is_one_region(name, batch, length, attention, torch_translations):
    def forward(m, ids, mask):
        return m.net(input_ids=ids, attention_mask=mask).last_hidden_state

    model = model_of(forward)
    model.net, inputs = pretrained("AutoModel", name, attention), padded_tokens(batch, length)
    assert judge.judge(fused(model)(*inputs), model, inputs) <= 1
    assert len(torch_translations) == 1


@pytest.mark.long
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_whispers_encoder_is_one_region(attention, torch_translations):
    model, x = model_of(lambda m, x: m.net(x).last_hidden_state), torch.randn(1, 80, 3000) / 2
    model.net = pretrained("AutoModel", "openai/whisper-tiny", attention).encoder
    assert judge.judge(fused(model)(x), model, (x,)) <= 1
    assert len(torch_translations) == 1


@pytest.mark.long
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generate_gives_the_same_tokens_from_few_variants(attention, torch_translations):
    model = pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", attention)
    ids, mask = padded_tokens(1, 9)
    named = {"attention_mask": mask, "max_new_tokens": 80, "min_new_tokens": 80, "do_sample": False}
    expected = model.generate(ids, **named)
    model.forward = fused(model.forward)
    assert torch.equal(model.generate(ids, **named), expected)
    assert len(torch_translations) <= 3  # The prompt, the first step, and all later ones.
