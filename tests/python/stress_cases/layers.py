"""Cases for geometry, extreme values, norms and layouts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stress_cases.registry import Case, case, module_of

# Transposed convolution


@case
def deconv2d_output_padding() -> Case:
    """Rows added by output_padding hold real sums, not zeros or the bias alone."""
    up = nn.ConvTranspose2d(10, 7, (3, 5), (2, 3), padding=(1, 2), output_padding=(1, 2))
    return module_of(lambda m, x: torch.tanh(m.up(x)), up=up), (torch.randn(2, 10, 6, 9),)


@case
def deconv2d_output_size_argument() -> Case:
    """An output_size given at call time overrides the module's output_padding."""
    model = module_of(
        lambda m, x: F.relu(m.up(x, output_size=(16, 21))),
        up=nn.ConvTranspose2d(6, 9, 3, stride=(2, 3), padding=1),
    )
    return model, (torch.randn(3, 6, 8, 7),)


@case
def deconv2d_stride_and_dilation() -> Case:
    """Stride and dilation together decide the output size and each tap's phase."""
    up = nn.ConvTranspose2d(5, 11, (4, 3), stride=(3, 2), padding=(2, 1), dilation=(2, 4))
    return module_of(lambda m, x: F.leaky_relu(m.up(x), 0.2), up=up), (torch.randn(2, 5, 7, 10),)


@case
def deconv2d_groups_batch_norm() -> Case:
    """Groups are concatenated, and a folded BatchNorm scales each group's own outputs."""
    model = module_of(
        lambda m, x: F.relu(m.norm(m.up(x))),
        up=nn.ConvTranspose2d(12, 15, 4, stride=2, padding=1, groups=3),
        norm=nn.BatchNorm2d(15),
    )
    return model, (torch.randn(2, 12, 5, 8),)


@case
def deconv2d_kernel_smaller_than_stride() -> Case:
    """Phases that no tap reaches still get the bias and the following ops."""
    up = nn.ConvTranspose2d(7, 10, (2, 1), stride=(3, 4), output_padding=(2, 1))
    return module_of(lambda m, x: torch.sigmoid(m.up(x)), up=up), (torch.randn(2, 7, 5, 6),)


@case
def deconv2d_inf_uneven_phases() -> Case:
    """Phases padded with zero taps must not turn an Inf into NaN."""
    x = torch.randn(2, 16, 9, 12)
    x[0, 3, 4, 5], x[1, 11, 2, 9] = math.inf, -math.inf
    up = nn.ConvTranspose2d(16, 24, 3, stride=2, padding=1, output_padding=1)
    return module_of(lambda m, x: m.up(x) * 0.5, up=up), (x,)


@case
def deconv3d_max_pool_across_phases() -> Case:
    """Pool windows that straddle phases and do not line up with the stride."""
    model = module_of(
        lambda m, x: F.max_pool3d(F.relu(m.up(x)), (2, 3, 3), stride=(2, 3, 2)),
        up=nn.ConvTranspose3d(4, 9, 3, stride=2, padding=1),
    )
    return model, (torch.randn(2, 4, 3, 6, 7),)


# Pool geometry


@case
def avg_pool2d_ceil_counts_padding() -> Case:
    """The divisor counts explicit padding but not the ceil_mode overhang."""
    model = module_of(
        lambda m, x: F.avg_pool2d(m.conv(x), (3, 4), (2, 3), padding=1, ceil_mode=True),
        conv=nn.Conv2d(5, 9, 3),
    )
    return model, (torch.randn(2, 5, 12, 14),)


@case
def max_pool2d_ceil_drops_last_window() -> Case:
    """No window starts in the right padding, and padding never wins over negative values."""
    model = module_of(
        lambda m, x: F.max_pool2d(m.conv(x) - 4.0, 2, stride=2, padding=1, ceil_mode=True),
        conv=nn.Conv2d(3, 10, 3, padding=1),
    )
    return model, (torch.randn(2, 3, 9, 13),)


@case
def adaptive_avg_pool2d_uneven_windows() -> Case:
    """Adaptive windows overlap and differ in size when the sizes do not divide."""
    model = module_of(
        lambda m, x: F.adaptive_avg_pool2d(m.conv(x), (4, 5)), conv=nn.Conv2d(6, 7, 3)
    )
    return model, (torch.randn(3, 6, 13, 19),)


# Non-finite and extreme values


@case
def nan_through_relu_and_clamp() -> Case:
    """ReLU and clamp pass a NaN on instead of returning a bound."""
    x = torch.randn(2, 6, 9, 11)
    x[1, 2, 4, 7] = math.nan
    model = module_of(lambda m, x: F.relu(m.conv(x)).clamp(0.1, 0.8), conv=nn.Conv2d(6, 19, 3))
    return model, (x,)


@case
def nan_through_max_pool2d() -> Case:
    """A NaN wins its window from each of the four positions."""
    x = torch.randn(2, 5, 8, 14)
    for row, column in ((0, 0), (2, 5), (5, 8), (7, 13)):
        x[0, 1, row, column] = math.nan
    return module_of(lambda m, x: F.max_pool2d(m.conv(x), 2), conv=nn.Conv2d(5, 21, 1)), (x,)


@case
def softplus_mish_large_inputs() -> Case:
    """Softplus and mish stay finite where exp overflows."""

    def forward(m: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        return F.softplus(m.first(x), beta=2.0), F.mish(m.second(x))

    model = module_of(forward, first=nn.Linear(13, 37), second=nn.Linear(13, 29))
    return model, (torch.randn(11, 13) * torch.logspace(0, 3, 11)[:, None],)


@case
def channel_softmax_large_logits() -> Case:
    """Softmax over channels subtracts the maximum before exp."""
    model = module_of(lambda m, x: torch.softmax(m.conv(x) * 90.0, dim=1), conv=nn.Conv2d(4, 13, 3))
    return model, (torch.randn(2, 4, 8, 11),)


# Normalisation


@case
def layer_norm_large_mean() -> Case:
    """Variance as E[x^2] - E[x]^2 loses its digits at mean 100."""
    model = module_of(lambda m, x: m.norm(m.fc(x)), fc=nn.Linear(24, 83), norm=nn.LayerNorm(83))
    model.fc.weight.mul_(0.3)
    model.fc.bias.add_(100.0)
    return model, (torch.randn(9, 24),)


@case
def instance_norm_large_mean_from_input() -> Case:
    """A large mean that comes from the data cannot be removed by dropping the bias."""
    model = module_of(
        lambda m, x: m.norm(m.conv(x)),
        conv=nn.Conv2d(3, 10, 1),
        norm=nn.InstanceNorm2d(10, affine=True),
    )
    model.conv.weight.uniform_(0.2, 0.5)
    return model, (100.0 + 0.3 * torch.randn(2, 3, 17, 22),)


@case
def layer_norm_constant_rows() -> Case:
    """A constant row has variance zero, never a negative one."""
    model = module_of(lambda m, x: m.norm(m.fc(x)), fc=nn.Linear(3, 75), norm=nn.LayerNorm(75))
    model.fc.weight.copy_(torch.tensor([0.5, 1.0, -0.25]))
    model.fc.bias.fill_(0.75)
    return model, (40.0 * torch.randn(23, 3),)


@case
def layer_norm_addend_along_normalised_axis() -> Case:
    """A per-channel addend stays when LayerNorm runs over the channels."""
    model = module_of(
        lambda m, x: m.norm((m.conv(x) + m.shift).permute(0, 2, 3, 1)),
        conv=nn.Conv2d(5, 12, 3),
        shift=torch.randn(12, 1, 1),
        norm=nn.LayerNorm(12),
    )
    return model, (torch.randn(2, 5, 9, 14),)


@case
def layer_norm_droppable_and_kept_addends() -> Case:
    """Over the width, a per-channel addend cancels and a per-column one does not."""
    model = module_of(
        lambda m, x: m.norm(m.up(x) + m.per_channel + m.per_column),
        up=nn.ConvTranspose2d(4, 14, 2, stride=2),
        per_channel=torch.randn(14, 1, 1),
        per_column=torch.randn(14),
        norm=nn.LayerNorm(14),
    )
    return model, (torch.randn(3, 4, 5, 7),)


@case
def group_norm_small_negative_scale() -> Case:
    """A scale before a norm does not cancel: its sign survives and eps matters."""
    model = module_of(
        lambda m, x: m.norm(m.conv(x) * -0.004), conv=nn.Conv1d(6, 15, 3), norm=nn.GroupNorm(5, 15)
    )
    return model, (torch.randn(2, 6, 31),)


@case
def batch_norm_training_statistics() -> Case:
    """In training mode BatchNorm uses batch statistics and must not be folded."""
    model = module_of(
        lambda m, x: F.relu(m.norm(m.conv(x))), conv=nn.Conv2d(4, 11, 3), norm=nn.BatchNorm2d(11)
    )
    return model.train(), (torch.randn(3, 4, 9, 12) + 1.0,)


# Layouts, shapes and graph structure


@case
def channels_last_weights_single_channel() -> Case:
    """With one input channel the strides fit both memory formats."""
    model = module_of(lambda m, x: F.silu(m.conv(x)), conv=nn.Conv2d(1, 18, (3, 2), padding=1))
    return model.to(memory_format=torch.channels_last), (torch.randn(2, 1, 11, 15),)


@case
def sliced_channels_last_input() -> Case:
    """An input view with gaps and a storage offset is read through its strides."""
    base = torch.randn(3, 9, 20, 17).contiguous(memory_format=torch.channels_last)
    model = module_of(
        lambda m, x: m.norm(m.conv(x)), conv=nn.Conv2d(6, 8, 3, padding=1), norm=nn.GroupNorm(2, 8)
    )
    return model, (base[1:, 2:8, 1::2, 3:],)


@case
def grouped_conv_broadcast_addends() -> Case:
    """Addends broadcast over the batch or along the width are not channel biases."""
    model = module_of(
        lambda m, x: F.relu(m.conv(x) + m.plane + m.per_column),
        conv=nn.Conv2d(6, 12, 1, groups=3),
        plane=torch.randn(1, 12, 7, 12),
        per_column=torch.randn(12),
    )
    return model, (torch.randn(2, 6, 7, 12),)


@case
def empty_batch_conv2d() -> Case:
    """A batch of zero gives an empty output of the right shape."""
    model = module_of(
        lambda m, x: F.max_pool2d(m.norm(m.conv(x)), 2),
        conv=nn.Conv2d(3, 10, 3),
        norm=nn.BatchNorm2d(10),
    )
    return model, (torch.randn(0, 3, 10, 14),)


@case
def unbatched_linear() -> Case:
    """A rank-one input to a linear layer gives a rank-one output."""
    model = module_of(lambda m, x: torch.softmax(F.gelu(m.fc(x)), dim=0), fc=nn.Linear(19, 27))
    return model, (torch.randn(19),)


@case
def conv_output_with_two_users() -> Case:
    """Folding BatchNorm into the weights must not change the output's other user."""

    def forward(m: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        y = m.conv(x)
        return F.max_pool2d(m.norm(y), 2), torch.tanh(y)

    model = module_of(forward, conv=nn.Conv2d(5, 9, 3), norm=nn.BatchNorm2d(9))
    return model, (torch.randn(2, 5, 10, 13),)


@case
def inplace_residual_into_conv_input() -> Case:
    """Accumulating into the convolution's own input must not overwrite pixels still needed."""

    def forward(m: nn.Module, x: Tensor) -> Tensor:
        y = m.first(x)
        y += m.second(y)
        return y.relu_()

    model = module_of(forward, first=nn.Conv2d(3, 10, 1), second=nn.Conv2d(10, 10, 3, padding=1))
    return model, (torch.randn(2, 3, 9, 14),)


@case
def addmm_alpha_and_beta() -> Case:
    """The alpha and beta factors of addmm survive fusion."""
    model = module_of(
        lambda m, x: torch.tanh(torch.addmm(m.offset, x, m.matrix, beta=-0.6, alpha=0.3)),
        offset=torch.randn(22),
        matrix=torch.randn(15, 22),
    )
    return model, (torch.randn(7, 15),)
