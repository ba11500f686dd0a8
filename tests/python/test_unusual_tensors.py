"""Tensors that eager accepts, but whose memory cannot be read as it lies."""

import contextlib
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, fused, model_of
from torch import nn

import tailfuse
from gpu_tools import emulation
from tailfuse import _cuda, _tensors

GRAPH = """
    x = input f32[3, 8]
    w = param f32[16, 8]
    b = param f32[16]
    y = linear(x, w, b)
    z = tanh(y)
    return z"""


def unaligned(x):
    file = bytearray(1) + x.detach().numpy().tobytes()
    return torch.frombuffer(file, dtype=torch.float32, offset=1).view(x.shape)


KINDS = {
    "unaligned": unaligned,
    "unaligned with gaps": lambda x: unaligned(torch.stack([x, -x], -1))[..., 0],
    "unaligned and expanded": lambda x: unaligned(x[:1]).expand(x.shape),
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "negated and unaligned": lambda x: unaligned(x)._neg_view(),
    "zero": lambda x: torch._efficientzerotensor(x.shape),
    "expanded": lambda x: x[..., :1].expand(x.shape),
    "overlapping": lambda x: x.as_strided(x.shape, [1] * x.dim()),
    "copy on write": lambda x: x._lazy_clone(),
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def load(tmp_path):
    def load(text=GRAPH, **options):
        (tmp_path / "net.tfg").write_text(text)
        return tailfuse.load(tmp_path / "net.tfg", options=options)

    return load


def operands():
    return [torch.randn(3, 8), torch.randn(16, 8), torch.randn(16)]


def expected(*tensors):
    return F.linear(*(torch.zeros(x.shape).copy_(x) for x in tensors)).tanh()


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_as_input_and_weights_of_a_compiled_model(kind, freeze):
    plain = operands()
    for odd in range(3):
        x, w, b = (KINDS[kind](x) if i == odd else x for i, x in enumerate(plain))
        model = model_of(lambda m, x: F.linear(x, m.w, m.b).tanh(), w=w, b=b)
        torch.compiler.reset()
        fast = fused(model, freeze=freeze)
        for _ in range(2):
            assert_close(fast(x), expected(x, w, b))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_as_input_and_params_of_a_loaded_graph(load, kind, freeze):
    program, plain = load(freeze=freeze), operands()
    for odd in range(3):
        tensors = [KINDS[kind](x) if i == odd else x for i, x in enumerate(plain)]
        for _ in range(2):
            assert_close(torch.from_numpy(program(*tensors)), expected(*tensors))


@pytest.mark.parametrize("freeze", [False, True])
def test_fields_of_a_packed_record_array(load, freeze):
    tensors = operands()
    arrays = [np.zeros(x.shape, "u1, f4")["f1"] for x in tensors]
    program = load(freeze=freeze)
    for _ in range(2):
        for array, tensor in zip(arrays, tensors, strict=True):
            array[...] = tensor.neg_().numpy()
        assert_close(torch.from_numpy(program(*arrays)), expected(*tensors))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("kind", ["negated", "zero"])
def test_lazy_tensors_on_a_gpu(load, kind, freeze, tmp_path, monkeypatch):
    monkeypatch.setenv("TAILFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda _: (2, 0))
    (x, w, b), out, resolved = operands(), torch.empty(3, 16), _tensors.resolved
    w = KINDS[kind](w)

    def resolved_on_the_gpu(tensor):
        memory.enter_context(emulation.adopted([copy := resolved(tensor)]))
        return copy

    for module in (_cuda, _tensors):
        monkeypatch.setattr(module, "resolved", resolved_on_the_gpu)
    with emulation.gpu(), emulation.cpu_tensors_as_cuda(), contextlib.ExitStack() as memory:
        memory.enter_context(emulation.adopted([x, b, out]))
        load(freeze=freeze)(x, w, b, out=out)
        with pytest.raises(tailfuse.Error, match="input x is a negated view or a zero tensor"):
            load()(KINDS[kind](x), w, b, out=out, stream=0)
    assert_close(out, expected(x, w, b))


@pytest.mark.parametrize(
    ("kind", "message"),
    [("unaligned", "is not aligned"), ("negated", "is a negated view"), ("zero", "a zero tensor")],
)
def test_as_output_it_is_refused(load, kind, message):
    with pytest.raises(tailfuse.Error, match=f"output z .*{message}"):
        load()(*operands(), out=KINDS[kind](torch.zeros(3, 16)))


def test_a_frozen_weight_is_copied_once_for_all_calls_shapes_and_programs(load):
    linear = nn.Linear(1024, 1024, bias=False)
    linear.weight = nn.Parameter(unaligned(linear.weight))
    fast = fused(linear, dynamic=False, freeze=True)
    text = "x = input f32[2, 1024]\nw = param f32[1024, 1024]\ny = linear(x, w)\nreturn y"
    program = load(text, freeze=True)
    fast(torch.ones(2, 1024))
    tracemalloc.start()
    try:
        for rows in (2, 3, 2, 3):
            x = torch.randn(rows, 1024)
            assert_close(fast(x), linear(x))
            assert_close(torch.from_numpy(program(x[:2], linear.weight)), linear(x[:2]))
        assert tracemalloc.get_traced_memory()[1] < linear.weight.nbytes
    finally:
        tracemalloc.stop()
    linear.weight.neg_()
    assert_close(fast(x), linear(x))


def test_unaligned_weights_are_read_where_they_lie():
    model = nn.Sequential(nn.Embedding(1024, 512), nn.Linear(512, 1024))
    for layer in model:
        layer.weight = nn.Parameter(unaligned(layer.weight))
    fast, ids = fused(model), torch.randint(1024, (3,))
    odd_ids = torch.frombuffer(bytearray(4) + ids.numpy().tobytes(), dtype=torch.int64, offset=4)
    fast(ids)
    model[1].weight.data.neg_()
    tracemalloc.start()
    try:
        assert_close(fast(odd_ids), model(ids))
        assert tracemalloc.get_traced_memory()[1] < model[1].weight.nbytes / 2
    finally:
        tracemalloc.stop()


def test_unaligned_running_statistics_are_followed():
    model = nn.Sequential(nn.Conv2d(3, 80, 3), nn.BatchNorm2d(80)).eval()
    model[1].running_mean = unaligned(model[1].running_mean)
    fast, x = fused(model, freeze=True), torch.randn(4, 3, 8, 8)
    for channel in range(0, 80, 3):
        model[1].running_mean.data[channel] += 1
        assert_close(fast(x), model(x))


@pytest.mark.long
@pytest.mark.usefixtures("collected")
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    ("kind", "name", "draw"),
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2", lambda: torch.randint(50000, (1, 12))),
        ("AutoModelForCTC", "facebook/wav2vec2-base-960h", lambda: torch.randn(1, 8000)),
    ],
    ids=["distilgpt2", "wav2vec2"],
)
def test_pretrained_model_mapped_from_its_file(kind, name, draw, freeze):
    import transformers  # Only the long tests install it.

    model, x = getattr(transformers, kind).from_pretrained(name).eval(), draw()
    assert any(weight.data_ptr() % 4 for weight in model.parameters())
    fast = fused(model, strict=False, freeze=freeze)
    got = [fast(x).logits for _ in range(2)]
    assert torch.equal(*got)
    assert_close(got[0], model.double()(x.double() if x.is_floating_point() else x).logits)
