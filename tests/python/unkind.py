"""Random layers on unkind data, large enough that the planner picks fast algorithms and folds."""

import copy
import math
import random

import torch
import torch.nn.functional as F
from helpers import model_of
from torch import nn


def share_of_tolerance(got, exact):
    return ((got - exact).abs() / (1e-4 + 1e-4 * exact.abs())).max().item()


def in_float64(model, x):
    return copy.deepcopy(model).double()(x.double())


def zero_mean(layer):
    """Filters that ignore a constant, as edge detectors do."""
    taps = tuple(range(2, layer.weight.dim())) if layer.weight[0, 0].numel() > 1 else 1
    layer.weight -= layer.weight.mean(taps, keepdim=True)
    return layer


def kaiming(layer):
    nn.init.kaiming_normal_(layer.weight)
    return layer


def _binary(layer):
    layer.weight.copy_(layer.weight.sign() * layer.weight.std())
    return layer


def _one_sign(layer):
    layer.weight.abs_()
    return layer


def of(function):
    return model_of(lambda m, x: function(x))


def _positions(x):
    """One number for each position, the same in all channels."""
    return torch.rand(x.shape[0], 1, *x.shape[2:])


def _per_channel(x):
    return torch.randn(1, x.shape[1], *[1] * (x.dim() - 2))


DATA = {
    "normal": lambda x: x,
    "after a ReLU": F.relu,
    "pixels": lambda x: torch.randint_like(x, 256),
    "signs": torch.sign,
    "a mask": lambda x: (x > 0).float(),
    "flat": torch.ones_like,
    "flat in each channel": lambda x: _per_channel(x).expand_as(x).clone(),
    "nearly flat": lambda x: 1 + 1e-3 * x,
    "half flat": lambda x: torch.where(torch.arange(x.shape[-1]) < x.shape[-1] // 2, 0.7, x),
    "sparse": lambda x: x * (torch.rand_like(x) < 0.02),
    "few positions": lambda x: x * (_positions(x) < 0.05),
    "a large mean": lambda x: x + 50,
    "uneven channels": lambda x: x * (1.5 * _per_channel(x)).exp(),
    "uneven positions": lambda x: x * 10 ** (-4 * _positions(x)),
}


def _layer(rng, rank, ins, outs):
    if rank == 0:
        layer = nn.Linear(ins, outs)
    elif rng.random() < 0.2:
        layer = getattr(nn, f"ConvTranspose{rank}d")(ins, outs, 4 if rank < 3 else 3, 2, 1)
    else:
        taps = rng.choice([3, 3, 3, 5, 7, 1][: {1: 5, 2: 6, 3: 3}[rank]])
        mode = rng.choice(["zeros", "zeros", "reflect", "replicate"])
        padding = rng.choice([0, taps // 2, taps // 2])
        layer = getattr(nn, f"Conv{rank}d")(ins, outs, taps, padding=padding, padding_mode=mode)
    for change, chance in ((kaiming, 0.4), (_binary, 0.1), (_one_sign, 0.05), (zero_mean, 0.4)):
        layer = change(layer) if rng.random() < chance else layer
    if rng.random() < 0.3:
        layer.bias = None
    return layer


def _batch_norm(rng, rank, channels):
    norm = getattr(nn, f"BatchNorm{max(rank, 1)}d")(channels)
    norm.running_var.uniform_(0.5, 2)
    norm.running_var[:: rng.choice([1, 7, channels])] = 10 ** rng.uniform(-5, 0)
    return norm


def _instance_norm(rank, channels):
    norm = getattr(nn, f"InstanceNorm{rank}d")(channels, affine=True)
    norm.bias.normal_(0, 0.5)
    return norm


def _between(rng, rank, channels):
    """Something that keeps the shape."""
    gain = 10 ** rng.uniform(0, 2.5)
    choices = [
        *(nn.ReLU(), nn.GELU(), nn.Tanh(), nn.LeakyReLU(0.2), nn.SiLU(), nn.Softmax(1)),
        *(_batch_norm(rng, rank, channels), nn.GroupNorm(rng.choice([1, 4]), channels)),
        *(of(lambda x: x * gain), of(lambda x: F.normalize(x, eps=1e-30))),
        *(of(lambda x: x * x), of(lambda x: x * x.mean(-1, keepdim=True).sigmoid())),
        of(lambda x: F.layer_norm(x, x.shape[-1:])),
        *([_instance_norm(rank, channels)] * 2 if rank else []),
    ]
    return rng.choice(choices)


def _end(rng, rank):
    positions = tuple(range(2, rank + 2)) or 0
    choices = [nn.Identity(), nn.Identity(), of(lambda x: 255 * x)]
    choices += [of(lambda x: x.sum(1)), of(lambda x: x.sum(positions))]
    choices += [of(lambda x: x.mean(positions))]
    if rank:
        choices += [getattr(nn, f"AvgPool{rank}d")(rng.choice([2, 4]))]
        choices += [getattr(nn, f"MaxPool{rank}d")(2)]
    return rng.choice(choices)


def draw(seed):
    """A model, its input, and a name for the kind of data."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank = rng.choice([0, 1, 2, 2, 2, 2, 3, 3])
    widths = [1024, 1280] if rank == 0 else [16, 32] if rank == 3 else [32, 48, 64]
    channels = rng.choice(widths)
    extent = {0: 0, 1: 900, 2: 36, 3: 12}[rank]
    shape = [2 if rank else 512, channels, *(extent + rng.randrange(6) for _ in range(rank))]
    data = rng.choice(list(DATA))
    scale = rng.choice([1, 1, 1, 10, 10 ** rng.uniform(-12, 6)])
    x = scale * DATA[data](torch.randn(shape))

    parts = []
    for _ in range(rng.choice([1, 1, 2, 3] if rank in (1, 2) else [1, 1, 2])):
        parts.append(_layer(rng, rank, channels, channels := rng.choice(widths)))
        parts += [_between(rng, rank, channels) for _ in range(rng.randrange(3))]
    model = nn.Sequential(*parts, _end(rng, rank)).eval()
    return model, x, f"{data}, times 1e{math.log10(scale):.1f}"
