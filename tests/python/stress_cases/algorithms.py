"""Cases for the fast algorithms and the rewrites."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from stress_cases.registry import Case, case, module_of, signed

# Winograd


@case
def winograd_ragged_tiles() -> Case:
    """Sizes that are no multiple of the tile or the vector width."""
    model = module_of(lambda m, x: F.relu(m.conv(x)), conv=nn.Conv2d(35, 41, 3, padding=(1, 0)))
    return model, (torch.randn(2, 35, 27, 33),)


@case
def winograd_outlier_pixel() -> Case:
    """One huge value must not cost accuracy outside its receptive field."""
    x = torch.randn(2, 64, 28, 36)
    x[1, 7, 13, 18] = 1e6
    return module_of(lambda m, x: F.relu(m.conv(x)), conv=nn.Conv2d(64, 48, 3, padding=1)), (x,)


@case
def winograd_nan_pixel() -> Case:
    """A NaN reaches its 3x3 neighbourhood, not the whole tile."""
    x = torch.randn(2, 48, 26, 32)
    x[0, 40, 9, 21] = math.nan
    return module_of(lambda m, x: torch.tanh(m.conv(x)), conv=nn.Conv2d(48, 64, 3, padding=1)), (x,)


@case
def winograd_inf_pixel() -> Case:
    """An Inf comes out as a signed Inf, not as Inf - Inf."""
    x = torch.randn(1, 64, 30, 26)
    x[0, 5, 14, 11] = math.inf
    return module_of(lambda m, x: m.conv(x) + 0.25, conv=nn.Conv2d(64, 40, 3, padding=1)), (x,)


# Strassen


@case
def strassen_nan_row() -> Case:
    """A NaN in one batch row leaves every other row alone."""
    x = torch.randn(512, 1024)
    x[37, 200] = x[37, 700] = math.nan
    return module_of(lambda m, x: F.relu(m.fc(x)), fc=nn.Linear(1024, 1280)), (x,)


@case
def strassen_huge_row() -> Case:
    """One row scaled by 1e6 costs the other rows no accuracy."""
    x = torch.randn(512, 1280)
    x[300] *= 1e6
    return module_of(lambda m, x: F.leaky_relu(m.fc(x), 0.1), fc=nn.Linear(1280, 1024)), (x,)


@case
def strassen_odd_sizes() -> Case:
    """Odd sizes leave a row and columns outside the halved blocks."""
    model = module_of(lambda m, x: F.gelu(m.fc(x)), fc=nn.Linear(1027, 1025))
    return model, (torch.randn(513, 1027),)


# Moving a max-pool forward


@case
def max_pool_after_mixed_sign_scale() -> Case:
    """Channels with a negative scale need the minimum, not the maximum."""
    model = module_of(
        lambda m, x: F.max_pool2d(torch.tanh(m.conv(x) * m.scale), 2),
        conv=nn.Conv2d(4, 14, 3),
        scale=signed(14, 1, 1),
    )
    return model, (torch.randn(2, 4, 12, 16),)


@case
def max_pool_after_gelu() -> Case:
    """GELU falls for negative inputs, so the pool cannot move before it."""
    model = module_of(
        lambda m, x: F.max_pool2d(F.gelu(m.conv(x) - 1.5), 2), conv=nn.Conv2d(5, 11, 3)
    )
    return model, (torch.randn(2, 5, 10, 16),)


@case
def max_pool_after_hardswish() -> Case:
    """Hardswish falls between -3 and -1.5, so the pool cannot move before it."""
    model = module_of(
        lambda m, x: F.max_pool1d(F.hardswish(m.conv(x) - 2.0), 3), conv=nn.Conv1d(7, 9, 5)
    )
    return model, (torch.randn(3, 7, 41),)


# Folding pools and constants into weights


@case
def avg_pool_fold_padded_borders() -> Case:
    """Pool padding adds zeros, not convolution outputs or biases."""
    model = module_of(
        lambda m, x: F.avg_pool2d(m.conv(x) + 1.5, 3, stride=2, padding=1),
        conv=nn.Conv2d(8, 13, 3, padding=1),
    )
    return model, (torch.randn(2, 8, 11, 16),)


@case
def global_mean_fold_cropped_deconv() -> Case:
    """Border pixels of a cropped transposed convolution reach fewer outputs."""
    up = nn.ConvTranspose2d(6, 10, (5, 4), stride=2, padding=(2, 1))
    return module_of(lambda m, x: m.up(x).mean((2, 3)), up=up), (torch.randn(3, 6, 4, 7) + 2.0,)


@case
def feature_sum_fold_with_inf() -> Case:
    """Summed weights hide the Inf - Inf that the unfolded sum turns into NaN."""
    x = torch.randn(9, 33)
    x[4, 20] = math.inf
    return module_of(lambda m, x: m.fc(x).sum(1, keepdim=True), fc=nn.Linear(33, 50)), (x,)


@case
def clamp_fires_before_avg_pool() -> Case:
    """A clamp that cuts on both sides blocks folding the pool and the scale past it."""
    model = module_of(
        lambda m, x: F.avg_pool2d(m.conv(x).clamp(-0.3, 0.4) * 2.5, 2), conv=nn.Conv2d(6, 10, 3)
    )
    return model, (torch.randn(2, 6, 10, 14),)


@case
def divide_by_three() -> Case:
    """Division by a non-power of two keeps full precision and applies to the bias too."""
    model = module_of(lambda m, x: F.leaky_relu(m.fc(x) / 3.0, 0.3), fc=nn.Linear(17, 45))
    return model, (60.0 * torch.randn(10, 17),)
