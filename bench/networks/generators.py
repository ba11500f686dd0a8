"""Two image generators that no library ships."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def dcgan(width: int = 64) -> nn.Module:
    """From 100 numbers to a picture of 64 x 64."""
    sizes = [100, 8 * width, 4 * width, 2 * width, width]
    layers: list[nn.Module] = []
    for i in range(4):
        stride, padding = (2, 1) if i > 0 else (1, 0)
        grow = nn.ConvTranspose2d(sizes[i], sizes[i + 1], 4, stride, padding, bias=False)
        layers += [grow, nn.BatchNorm2d(sizes[i + 1]), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False), nn.Tanh())


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class _DenseBlock(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.growing = nn.ModuleList(_conv(width + i * growth, growth) for i in range(4))
        self.last = _conv(width + 4 * growth, width)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for conv in self.growing:
            features.append(F.leaky_relu(conv(torch.cat(features, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(features, 1))


class Upscaler(nn.Module):
    """ESRGAN's residual dense blocks, and then both usual ways to double a picture."""

    def __init__(self, blocks: int = 4, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.first = _conv(3, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(*(_DenseBlock(width, growth) for _ in range(3))) for _ in range(blocks)
        )
        self.trunk = _conv(width, width)
        self.grow = nn.Sequential(
            *(_conv(width, 4 * width), nn.PixelShuffle(2), nn.PReLU(width)),
            *(nn.Upsample(scale_factor=2), _conv(width, width), nn.LeakyReLU(0.2)),
            *(_conv(width, width), nn.LeakyReLU(0.2), _conv(width, 3)),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = y = self.first(x)
        for block in self.blocks:
            y = y + 0.2 * block(y)
        return self.grow(x + self.trunk(y))
