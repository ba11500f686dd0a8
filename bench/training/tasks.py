"""The networks that the benchmark trains, each with a batch and a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from models import NETWORKS, from_timm, monai_networks
from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    title: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    classes: int
    labels: int = 1  # A label for each index of so many axes, other than the channels.
    tokens: bool = False

    def build(self) -> tuple[nn.Module, Tensor, Tensor]:
        torch.manual_seed(0)
        model = self.make().train()
        x = torch.randint(self.classes, self.shape) if self.tokens else torch.randn(self.shape)
        labelled = self.shape if self.tokens else (self.shape[0], *self.shape[2:])[: self.labels]
        return model, x, torch.randint(self.classes, labelled)

    def loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self.tokens:
            return F.cross_entropy(scores.flatten(0, 1), labels.flatten())
        return F.cross_entropy(scores, labels)


class UNet(nn.Module):
    """Ronneberger's, with the padding and the batch norms that are usual today."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.down = nn.ModuleList(self._block(*pair) for pair in [(3, widths[0]), *pairs])
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, own, 2, 2) for own, wide in pairs[::-1])
        self.merge = nn.ModuleList(self._block(2 * own, own) for own, _ in pairs[::-1])
        self.scores = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(given: int, made: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in given, made:
            convolution = nn.Conv2d(channels, made, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(made), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.scores(x)


class _Logits(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens, use_cache=False).logits


def _basic_unet() -> nn.Module:
    return monai_networks().BasicUNet(3, 1, 2)


def _timm(title: str, name: str, batch: int, *, pretrained: bool = True) -> Task:
    return Task(title, partial(from_timm, name, pretrained=pretrained), (batch, 3, 224, 224), 1000)


HEADLINE = {
    "resnet18": _timm("ResNet-18", "resnet18.a1_in1k", 16),
    "mobilenet": _timm("MobileNetV2", "mobilenetv2_100", 16, pretrained=False),
    "unet2d": Task("2D U-Net", UNet, (4, 3, 128, 128), 2, labels=3),
    "unet3d": Task("3D U-Net", NETWORKS["unet3d"].make, (2, 1, 64, 64, 64), 2, labels=4),
}
OTHERS = {
    "resnet50": _timm("ResNet-50", "resnet50.a1_in1k", 8),
    "mobilenetv3": _timm("MobileNetV3", "mobilenetv3_large_100.ra_in1k", 16),
    "convnext": _timm("ConvNeXt-T", "convnext_tiny.in12k_ft_in1k", 8),
    "basic_unet": Task("MONAI's BasicUNet", _basic_unet, (1, 1, 64, 64, 64), 2, labels=4),
    "vit": _timm("ViT-Ti", "vit_tiny_patch16_224.augreg_in21k_ft_in1k", 16),
    "gpt2": Task(
        "distilgpt2", partial(_Logits, "distilbert/distilgpt2"), (4, 128), 50257, tokens=True
    ),
}
TASKS = HEADLINE | OTHERS
