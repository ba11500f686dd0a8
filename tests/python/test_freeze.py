"""Frozen weights that move or change, through each way in."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, fused, model_of
from torch import nn

import tailfuse
from gpu_tools import emulation
from tailfuse import _core

GRAPH = """
    x = input f32[2, 8, 6, 6]
    w = param f32[8, 8, 3, 3]
    b = param f32[8]
    y = conv(x, w, b)
    return y"""


def negate_in_new_memory_twice(w):
    """The second may land where the first was."""
    values = -w.detach().numpy()
    w.data = torch.empty(0)
    w.data = torch.tensor(values)


def refill(w):
    values, storage = -w.detach(), w.untyped_storage()
    storage.resize_(2 * storage.nbytes())
    w.data.copy_(values)


CHANGES = {
    "in place": lambda w: w.mul_(-2),
    "one element": lambda w: w[(1,) * w.dim()].add_(5),
    "share_memory_": lambda w: w.share_memory_().data.neg_(),
    "data": lambda w: setattr(w, "data", torch.randn_like(w)),
    "data twice": negate_in_new_memory_twice,
    "set_": lambda w: w.set_(torch.randn_like(w)),
    "resize_": refill,
    "transposed": lambda w: setattr(w, "data", w.data.transpose(0, min(1, w.dim() - 1))),
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def program(tmp_path):
    (tmp_path / "net.tfg").write_text(GRAPH)
    return tailfuse.load(tmp_path / "net.tfg", options={"freeze": True})


@pytest.fixture(params=["compile", "load"])
def layer(request, program):
    """A convolution, and a frozen function that follows it."""
    conv = nn.Conv2d(8, 8, 3)
    if request.param == "compile":
        return conv, fused(conv, freeze=True)
    return conv, lambda x: torch.from_numpy(program(x, conv.weight, conv.bias))


def image():
    return torch.randn(2, 8, 6, 6)


def pooled_bytes():
    gc.collect()
    return _core.memory_use().in_use


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(layer, change):
    (conv, fast), x = layer, image()
    fast(x)
    for weight in (conv.weight, conv.bias, conv.weight):
        CHANGES[change](weight)
        assert_close(fast(x), conv(x))


def deep():
    """With enough parameters for them to cross to the engine only once, though not frozen."""
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(9)))


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_shows_without_freeze(change):
    model, x = deep(), torch.randn(3, 8)
    fast = fused(model)
    for weight in (model[8].weight, model[8].bias, model[7].weight):
        for _ in range(3):
            fast(x)
        CHANGES[change](weight)
        for _ in range(3):
            assert_close(fast(x), model(x))
        weight.data.mul_(3)  # Nothing counts this write.
        assert_close(fast(x), model(x))


def test_models_that_share_a_region_keep_their_own_weights_and_free_them():
    models, x = [deep(), deep()], torch.randn(3, 8)
    fast = fused(lambda model, x: model(x))
    for i in (0, 0, 0, 1, 0, 1, 1, 1):
        assert_close(fast(models[i], x), models[i](x))
    memory = weakref.ref(models[1][0].weight.untyped_storage())
    models[1][0].weight.data = torch.randn(8, 8)
    gc.collect()
    assert memory() is None
    assert_close(fast(models[1], x), models[1](x))


@pytest.mark.parametrize("change", ["in place", "data twice", "share_memory_"])
def test_a_change_is_noticed_on_a_gpu(change, tmp_path, monkeypatch):
    monkeypatch.setenv("TAILFUSE_CACHE_DIR", str(tmp_path))
    linear, x = nn.Linear(16, 8), torch.randn(3, 16)
    with emulation.gpu(), emulation.cpu_tensors_as_cuda():
        fast = fused(linear, freeze=True)
        for _ in range(2):  # The second call takes the short way.
            assert_close(fast(x), linear(x))
        CHANGES[change](linear.weight)
        assert_close(fast(x), linear(x))


def test_weights_that_stay_are_packed_once(layer):
    (conv, fast), x = layer, image()
    before = fast(x)
    conv.weight.data.zero_()  # PyTorch does not count this write.
    assert torch.equal(fast(x), before)
    torch.autograd.graph.increment_version(list(conv.parameters()))
    assert_close(fast(x), conv(x))


def test_old_weights_and_their_packed_copies_go_without_another_call(layer):
    (conv, fast), x = layer, image()
    before = pooled_bytes()
    fast(x)
    packed = pooled_bytes()
    assert packed > before
    for change in ("in place", "share_memory_", "data"):
        CHANGES[change](conv.weight)
        fast(x)
        assert pooled_bytes() == packed
    old = weakref.ref(conv.weight.untyped_storage())
    conv.double()
    assert (pooled_bytes(), old()) == (before, None)


def test_a_weight_whose_storage_was_emptied_is_refused(layer):
    (conv, fast), x = layer, image()
    fast(x)
    conv.weight.untyped_storage().resize_(0)
    with pytest.raises(tailfuse.Error, match="has no memory"):
        fast(x)


def test_an_optimiser_step_is_noticed():
    conv, x = nn.Conv2d(8, 8, 3), image()
    fast, optimiser = fused(conv, freeze=True), torch.optim.SGD(conv.parameters(), 0.01)
    for _ in range(3):
        with torch.enable_grad():
            y = fast(x)
            assert_close(y, conv(x))
            y.square().sum().backward()
        optimiser.step()


def test_a_parameter_of_dynamic_shape_may_shrink_where_it_lies():
    model, x = model_of(lambda m, x: F.linear(x, m.w), w=torch.randn(9, 5)), torch.randn(3, 5)
    with torch._dynamo.config.patch(force_parameter_static_shapes=False):
        fast = fused(model, dynamic=True, freeze=True)
        for rows in (9, 7, 4):
            model.w.data = model.w.data[:rows]
            assert_close(fast(x), model(x))


def test_a_checkpoint_is_noticed_in_weights_made_in_inference_mode():
    with torch.inference_mode():
        conv, x = nn.Conv2d(8, 8, 3), image()
        fast = fused(conv, freeze=True)
        for _ in range(3):
            assert_close(fast(x), conv(x))
            conv.load_state_dict(nn.Conv2d(8, 8, 3).state_dict())


def test_arrays_that_are_overwritten_or_given_new_memory_are_noticed(program):
    x, w, b = image(), np.zeros((8, 8, 3, 3), "f"), np.ones(8, "f")
    for change in (np.copyto, lambda old, new: old.__setstate__(new.__reduce__()[2])) * 2:
        change(w, torch.randn(w.shape).numpy())
        expected = F.conv2d(x, torch.tensor(w), torch.tensor(b))
        assert_close(torch.from_numpy(program(x, w, b)), expected)


def test_a_weight_written_as_another_programs_output_is_noticed(layer, tmp_path):
    (conv, fast), x = layer, image()
    (tmp_path / "neg.tfg").write_text("w = input f32[8, 8, 3, 3]\nv = neg(w)\nreturn v")
    fast(x)
    tailfuse.load(tmp_path / "neg.tfg")(conv.weight.clone(), out=conv.weight)
    assert_close(fast(x), conv(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_another_thread_may_replace_weights_during_calls(freeze):
    """They are large enough to be unmapped when freed, and are read where they lie."""
    linear, x = nn.Linear(4096, 2100, bias=False), torch.ones(16, 4096)
    linear.weight.fill_(1)
    fast = fused(linear, freeze=freeze, rewrites={"stream_weights": True})
    fast(x)

    def replace():
        for _ in range(20):
            linear.weight.data = torch.ones(2100, 4096)

    replacer = threading.Thread(target=replace)
    replacer.start()
    while replacer.is_alive():
        assert (fast(x) == 4096).all()
