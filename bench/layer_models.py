"""Single layers from real networks, each with its tail, for `single_layers.py`."""

# ruff: noqa: E501

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import Sequential as Seq


class Layer(NamedTuple):
    make: Callable[[], nn.Module]
    sample: tuple[int, ...]
    batches: tuple[int, ...]
    channels_last: bool = False


class HardCase(NamedTuple):
    make: Callable[[], nn.Module]
    draw: Callable[[], Tensor]
    peer: str


class Residual(Seq):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ChannelNorm(nn.LayerNorm):
    """ConvNeXt's layer norm over the channels of an image."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1))


class TokenNorm(nn.LayerNorm):
    """A vision transformer's patches as normalised tokens."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(2).transpose(1, 2))


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        narrow, widen = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)
        self.gate = Seq(nn.AdaptiveAvgPool2d(1), narrow, nn.SiLU(), widen, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


def block(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    groups: int = 1,
    dilation: int = 1,
    act: type[nn.Module] = nn.ReLU,
) -> Seq:
    """Convolution, batch norm and activation."""
    padding = dilation * (kernel // 2)
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias=False)
    return Seq(conv, nn.BatchNorm2d(outputs), act())


def conv(
    rank: int, inputs: int, outputs: int, kernel: Any, *tail: nn.Module, **settings: Any
) -> Seq:
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1]
    return Seq(kind(inputs, outputs, kernel, **settings), *tail)


def up(rank: int, inputs: int, outputs: int, kernel: Any, *tail: nn.Module, **settings: Any) -> Seq:
    kind = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)[rank - 1]
    return Seq(kind(inputs, outputs, kernel, **settings), *tail)


def linear(inputs: int, outputs: int, *tail: nn.Module) -> Seq:
    return Seq(nn.Linear(inputs, outputs), *tail)


def sparse_volume() -> Tensor:
    """Most of its patches would fail Winograd's screen."""
    return torch.randn(1, 32, 32, 32, 32) * (torch.rand(1, 1, 32, 32, 32) < 0.05)


# fmt: off
LAYERS = {
    "resnet_stem": Layer(lambda: Seq(block(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)), (3, 224, 224), (1, 8)),
    "resnet_3x3_56": Layer(lambda: block(64, 64, 3), (64, 56, 56), (1, 8)),
    "resnet_3x3_14": Layer(lambda: block(256, 256, 3), (256, 14, 14), (1, 8)),
    "resnet_3x3_7": Layer(lambda: block(512, 512, 3), (512, 7, 7), (1, 8)),
    "resnet_3x3_stride2": Layer(lambda: block(128, 128, 3, 2), (128, 56, 56), (1, 8)),
    "resnet_1x1_56": Layer(lambda: block(64, 256, 1), (64, 56, 56), (1, 8)),
    "resnet_1x1_7": Layer(lambda: block(2048, 512, 1), (2048, 7, 7), (1, 8)),
    "resnet_1x1_stride2": Layer(lambda: block(512, 1024, 1, 2), (512, 28, 28), (1, 8)),
    "resnext_groups_of_4": Layer(lambda: block(128, 128, 3, groups=32), (128, 56, 56), (1, 8)),
    "regnet_groups_of_8": Layer(lambda: block(152, 152, 3, groups=19), (152, 14, 14), (1, 16)),
    "deeplab_dilated_12": Layer(lambda: block(320, 256, 3, dilation=12), (320, 33, 33), (1, 2)),
    "inception_1x7": Layer(lambda: conv(2, 160, 160, (1, 7), nn.ReLU(), padding=(0, 3)), (160, 17, 17), (1, 8)),
    "alexnet_11x11": Layer(lambda: conv(2, 3, 64, 11, nn.ReLU(), nn.MaxPool2d(3, 2), stride=4, padding=2), (3, 224, 224), (1, 8)),
    "mobilenet_stem": Layer(lambda: block(3, 32, 3, 2, act=nn.ReLU6), (3, 224, 224), (1, 8)),
    "mobilenet_dw_112": Layer(lambda: block(32, 32, 3, groups=32, act=nn.ReLU6), (32, 112, 112), (1, 8)),
    "mobilenet_dw_stride2": Layer(lambda: block(144, 144, 3, 2, 144, act=nn.ReLU6), (144, 56, 56), (1, 8)),
    "mobilenet_dw5_7": Layer(lambda: block(960, 960, 5, groups=960, act=nn.Hardswish), (960, 7, 7), (1, 16)),
    "mobilenet_project": Layer(lambda: block(144, 24, 1, act=nn.Identity), (144, 56, 56), (1, 8)),
    "efficientnet_se": Layer(lambda: SqueezeExcite(240, 10), (240, 28, 28), (1, 16)),
    "convnext_dw7": Layer(lambda: conv(2, 96, 96, 7, ChannelNorm(96), padding=3, groups=96), (96, 56, 56), (1, 8)),
    "replknet_dw31": Layer(lambda: block(128, 128, 31, groups=128), (128, 28, 28), (1, 4)),
    "vit_patches": Layer(lambda: conv(2, 3, 768, 16, TokenNorm(768), stride=16), (3, 224, 224), (1, 8)),
    "swin_patches": Layer(lambda: conv(2, 3, 96, 4, TokenNorm(96), stride=4), (3, 224, 224), (1, 8)),
    "unet_first": Layer(lambda: block(1, 32, 3), (1, 256, 256), (1, 4)),
    "unet_3x3_groupnorm": Layer(lambda: conv(2, 128, 128, 3, nn.GroupNorm(32, 128), nn.SiLU(), padding=1), (128, 64, 64), (1, 4)),
    "unet_up": Layer(lambda: up(2, 128, 64, 2, nn.ReLU(), stride=2), (128, 64, 64), (1, 4)),
    "unet_head_1": Layer(lambda: conv(2, 32, 1, 1, nn.Sigmoid()), (32, 256, 256), (1, 4)),
    "unet_head_softmax": Layer(lambda: conv(2, 64, 5, 1, nn.Softmax(1)), (64, 128, 128), (1, 8)),
    "decoder_to_rgb": Layer(lambda: conv(2, 64, 3, 3, nn.Tanh(), padding=1), (64, 128, 128), (1, 4)),
    "dcgan_to_rgb": Layer(lambda: up(2, 64, 3, 4, nn.Tanh(), stride=2, padding=1), (64, 32, 32), (1, 32)),
    "espcn_shuffle": Layer(lambda: conv(2, 32, 9, 3, nn.PixelShuffle(3), padding=1), (32, 128, 128), (1, 4)),
    "srcnn_9x9": Layer(lambda: conv(2, 3, 64, 9, nn.ReLU(), padding=4), (3, 128, 128), (1, 4)),
    "blur_11x11_rgb": Layer(lambda: conv(2, 3, 3, 11, padding=5, groups=3), (3, 256, 256), (1, 4)),
    "sobel_gray": Layer(lambda: conv(2, 1, 2, 3, nn.ReLU(), padding=1), (1, 512, 512), (1, 4)),
    "odd_channels": Layer(lambda: block(37, 53, 3), (37, 45, 45), (1, 8)),
    "last_3x3": Layer(lambda: block(64, 64, 3), (64, 56, 56), (1, 8), True),
    "last_1x1": Layer(lambda: block(256, 64, 1), (256, 56, 56), (1, 8), True),
    "last_dw": Layer(lambda: block(144, 144, 3, groups=144, act=nn.ReLU6), (144, 56, 56), (1, 8), True),
    "vocoder_dilated": Layer(lambda: Residual(nn.LeakyReLU(0.1), nn.Conv1d(128, 128, 7, dilation=3, padding=9)), (128, 2048), (1, 4)),
    "vocoder_up": Layer(lambda: up(1, 256, 128, 16, nn.LeakyReLU(0.1), stride=8, padding=4), (256, 256), (1, 4)),
    "vocoder_out": Layer(lambda: conv(1, 32, 1, 7, nn.Tanh(), padding=3), (32, 32768), (1, 4)),
    "wav2vec_first": Layer(lambda: conv(1, 1, 512, 10, nn.GroupNorm(512, 512), nn.GELU(), stride=5), (1, 16000), (1, 4)),
    "conformer_dw31": Layer(lambda: conv(1, 256, 256, 31, nn.BatchNorm1d(256), nn.SiLU(), padding=15, groups=256), (256, 500), (1, 8)),
    "stft_as_conv": Layer(lambda: conv(1, 1, 514, 512, stride=160, bias=False), (1, 48000), (1, 4)),
    "fir_255_taps": Layer(lambda: conv(1, 1, 1, 255, padding=127, bias=False), (1, 48000), (1, 4)),
    "3d_unet": Layer(lambda: conv(3, 32, 32, 3, nn.InstanceNorm3d(32), nn.LeakyReLU(), padding=1), (32, 24, 24, 24), (1, 2)),
    "3d_first": Layer(lambda: conv(3, 1, 16, 3, nn.ReLU(), padding=1), (1, 48, 48, 48), (1, 2)),
    "3d_depthwise": Layer(lambda: conv(3, 54, 54, 3, nn.BatchNorm3d(54), nn.SiLU(), padding=1, groups=54), (54, 8, 28, 28), (1, 4)),
    "linear_mlp_up": Layer(lambda: linear(768, 3072, nn.GELU()), (768,), (1, 8, 128, 2048)),
    "linear_layernorm": Layer(lambda: Seq(Residual(nn.Linear(768, 768)), nn.LayerNorm(768)), (768,), (1, 8, 128, 2048)),
    "linear_classifier": Layer(lambda: linear(2048, 1000, nn.Softmax(-1)), (2048,), (1, 8, 128)),
    "linear_score": Layer(lambda: linear(1024, 1, nn.Sigmoid()), (1024,), (1, 2048)),
    "linear_narrow": Layer(lambda: linear(3, 64, nn.ReLU()), (3,), (128, 65536)),
    "tiny_linear": Layer(lambda: linear(16, 16, nn.Tanh()), (16,), (1, 32)),
    "tiny_lenet": Layer(lambda: conv(2, 1, 6, 5, nn.ReLU(), nn.MaxPool2d(2)), (1, 28, 28), (1, 64)),
}

# The same kinds from other networks. They show whether a gain holds beyond the layers above.
FURTHER_LAYERS = {
    "dbnet_up_to_1": Layer(lambda: up(2, 24, 1, 2, nn.Sigmoid(), stride=2), (24, 320, 320), (1, 4)),
    "fsrcnn_up_to_1": Layer(lambda: up(2, 56, 1, 9, stride=3, padding=4, output_padding=2), (56, 64, 64), (1, 4)),
    "flownet_flow_2": Layer(lambda: conv(2, 194, 2, 3, padding=1), (194, 48, 64), (1, 4)),
    "flownet_up_2": Layer(lambda: up(2, 2, 2, 4, stride=2, padding=1), (2, 96, 128), (1, 8)),
    "cbam_7x7_to_1": Layer(lambda: conv(2, 2, 1, 7, nn.Sigmoid(), padding=3), (2, 56, 56), (1, 32)),
    "vae_from_4": Layer(lambda: conv(2, 4, 512, 3, padding=1), (4, 64, 64), (1, 4)),
    "diffusion_to_4": Layer(lambda: conv(2, 320, 4, 3, padding=1), (320, 64, 64), (1, 2)),
    "ecg_first": Layer(lambda: conv(1, 2, 32, 16, nn.BatchNorm1d(32), nn.ReLU(), padding=8), (2, 4096), (1, 16)),
    "alexnet_2_groups": Layer(lambda: conv(2, 96, 256, 5, nn.ReLU(), padding=2, groups=2), (96, 27, 27), (1, 8)),
    "resnext_groups_of_2": Layer(lambda: block(128, 128, 3, groups=64), (128, 56, 56), (1, 8)),
    "regnet_groups_of_16": Layer(lambda: block(160, 160, 3, groups=10), (160, 14, 14), (1, 16)),
    "shufflenet_3_groups": Layer(lambda: block(240, 60, 1, groups=3), (240, 28, 28), (1, 16)),
    "efficientnet_dw5_stride2": Layer(lambda: block(144, 144, 5, 2, 144, act=nn.SiLU), (144, 56, 56), (1, 8)),
    "mobilenet_1x1_7": Layer(lambda: block(160, 960, 1, act=nn.Hardswish), (160, 7, 7), (1, 16)),
    "ssd_1x1_3": Layer(lambda: block(256, 128, 1, act=nn.ReLU6), (256, 3, 3), (1, 32)),
    "whisper_mlp_down": Layer(lambda: linear(2048, 512), (2048,), (1, 5)),
    "vgg_linear": Layer(lambda: linear(4096, 4096, nn.ReLU()), (4096,), (2, 16)),
    "detr_boxes_4": Layer(lambda: linear(256, 4, nn.Sigmoid()), (256,), (100, 4800)),
}

HARD_CASES = {
    "groups_of_four": HardCase(lambda: conv(2, 128, 128, 3, nn.ReLU(), padding=1, groups=32), lambda: torch.randn(4, 128, 56, 56), "onnxruntime"),
    "one_output": HardCase(lambda: linear(1024, 1, nn.Sigmoid()), lambda: torch.randn(4096, 1024), "eager"),
    "squeeze_excite": HardCase(lambda: SqueezeExcite(240, 10), lambda: torch.randn(16, 240, 28, 28), "eager"),
    "sparse_volume": HardCase(lambda: conv(3, 32, 32, 3, nn.ReLU(), padding=1), sparse_volume, "no winograd"),
}
# fmt: on
