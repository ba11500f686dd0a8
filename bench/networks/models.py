"""The networks of the benchmark, as their libraries make them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType

import generators
import torch
from torch import nn

_PICTURE = (3, 224, 224)


@dataclass(frozen=True)
class Network:
    title: str
    make: Callable[[], nn.Module]
    sample: tuple[int, ...]
    usual_batch: int

    def build(self, batch: int) -> tuple[nn.Module, torch.Tensor]:
        torch.manual_seed(0)
        return self.make().eval(), torch.randn(batch, *self.sample)


def from_timm(name: str, *, pretrained: bool = True) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=pretrained)


def _mobilenet() -> nn.Module:
    return _calibrated(from_timm("mobilenetv2_100", pretrained=False), _PICTURE)


def _calibrated(model: nn.Module, sample: tuple[int, ...]) -> nn.Module:
    """With batch norms that fit the random weights, so that values neither vanish nor blow up."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1
    model.train()(torch.randn(2, *sample))
    return model


def monai_networks() -> ModuleType:
    # MONAI does not import without this decorator, which recent releases of PyTorch lack.
    vars(torch.jit).setdefault("interface", lambda cls: cls)
    return import_module("monai.networks.nets")


def _vnet() -> nn.Module:
    return _calibrated(
        monai_networks().VNet(spatial_dims=3, in_channels=1, out_channels=2), (1, 32, 32, 32)
    )


def _unet() -> nn.Module:
    return monai_networks().UNet(
        3, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2
    )


def _vae() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    blocks = ("UpDecoderBlock2D",) * 4
    return Decoder(4, 3, blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2)


def _hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    model = SpeechT5HifiGan(SpeechT5HifiGanConfig())
    for module in model.modules():  # The library's own weights are so small that the sound dies.
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            module.reset_parameters()
    return model


def _encodec() -> nn.Module:
    from transformers import EncodecConfig, EncodecModel

    return EncodecModel(EncodecConfig()).decoder


def _dcgan() -> nn.Module:
    return _calibrated(generators.dcgan(), (100, 1, 1))


NETWORKS = {
    "resnet18": Network("ResNet-18", partial(from_timm, "resnet18.a1_in1k"), _PICTURE, 16),
    "resnet50": Network("ResNet-50", partial(from_timm, "resnet50.a1_in1k"), _PICTURE, 16),
    "mobilenet": Network("MobileNetV2", _mobilenet, _PICTURE, 16),
    "vnet": Network("V-Net", _vnet, (1, 64, 64, 64), 2),
    "unet3d": Network("3D U-Net", _unet, (1, 96, 96, 96), 4),
    "vae": Network("SD VAE decoder", _vae, (4, 32, 32), 2),
    "hifigan": Network("HiFi-GAN", _hifigan, (128, 80), 4),
    "encodec": Network("EnCodec decoder", _encodec, (128, 225), 4),
    "dcgan": Network("DCGAN", _dcgan, (100, 1, 1), 64),
    "esrgan": Network("ESRGAN", generators.Upscaler, (3, 64, 64), 4),
}
