"""A small residual network learns to read handwritten digits, in tailfuse and in eager PyTorch.

    pip install scikit-learn
    python examples/train.py

The pictures are the UCI set by Alpaydin and Kaynak, which scikit-learn ships. Both runs start from
the same weights and see the same batches. The exit status is 1 if their losses part.
"""

import copy
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

EPOCHS, BATCH, HELD_OUT = 6, 60, 297


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.norm(self.conv(x)))


def train(model: nn.Module, call: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> list[float]:
    """Returns the mean loss of each epoch."""
    torch.manual_seed(1)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    curve = []
    for _ in range(EPOCHS):
        losses = []
        for batch in torch.randperm(len(x)).view(-1, BATCH):
            optimiser.zero_grad()
            loss = F.cross_entropy(call(x[batch]), y[batch])
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        curve.append(sum(losses) / len(losses))
    return curve


def main() -> None:
    digits = load_digits()
    x = F.interpolate(torch.tensor(digits.images).float()[:, None] / 16, size=16, mode="bilinear")
    y = torch.tensor(digits.target)

    torch.manual_seed(0)
    stem = [nn.Conv2d(1, 32, 3, padding=1), Block(32), nn.MaxPool2d(2), Block(32), nn.MaxPool2d(2)]
    start = nn.Sequential(*stem, nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10))

    curves = {}
    for name in ("tailfuse", "eager"):
        model = copy.deepcopy(start)
        call = model if name == "eager" else torch.compile(model, backend="tailfuse")
        began = time.perf_counter()
        curves[name] = train(model, call, x[HELD_OUT:], y[HELD_OUT:])
        seconds = time.perf_counter() - began
        with torch.no_grad():
            model.eval()
            right = (call(x[:HELD_OUT]).argmax(1) == y[:HELD_OUT]).float().mean()
        print(f"{name}: {right:.1%} of unseen digits, after {seconds:.1f} s with any compiling")

    print("epoch tailfuse    eager")
    for epoch, (ours, eager) in enumerate(zip(*curves.values(), strict=True), 1):
        print(f"{epoch:5} {ours:8.4f} {eager:8.4f}")
        if abs(ours - eager) > 0.01 + 0.05 * eager:  # Training magnifies any rounding.
            raise SystemExit("the losses have parted")


if __name__ == "__main__":
    main()
