"""Pretrained transformers at one shape, under every contender."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Times
from measure import from_onnx, take_turns
from torch import Tensor, nn

from tailfuse import _files

PEERS = ("eager", "inductor", "onnxruntime", "openvino")
OURS = ("tailfuse", "tailfuse-frozen", "tailfuse-onnx")
TOLERANCE = 1e-4


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, **fixed: Any) -> None:
        super().__init__()
        self.model, self.fixed = model, fixed

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Any:
        return self.model(x, **({} if mask is None else {"attention_mask": mask}), **self.fixed)[0]


def sentences(count: int, length: int) -> list[Tensor]:
    """Tokens, and a mask that pads each sentence from half the length or more."""
    lengths = torch.linspace(length // 2, length, count).long()
    mask = (torch.arange(length) < lengths[:, None]).long()
    return [torch.randint(1000, 20000, (count, length)) * mask, mask]


@dataclass(frozen=True)
class Encoder:
    title: str
    name: str  # On the hub.
    kind: str  # Its class in transformers.
    draw: Callable[[], Sequence[Tensor]]
    part: str = ""

    def load(self) -> nn.Module:
        import transformers

        whole = getattr(transformers, self.kind).from_pretrained(self.name, dtype=torch.float32)
        caches = {"use_cache": False} if whole.can_generate() else {}
        return FirstOutput(whole.get_submodule(self.part), **caches).eval()


ENCODERS = {
    "minilm": Encoder(
        "MiniLM",
        "sentence-transformers/all-MiniLM-L6-v2",
        "AutoModel",
        lambda: sentences(16, 128),
    ),
    "whisper": Encoder(
        "Whisper-tiny's encoder",
        "openai/whisper-tiny",
        "AutoModel",
        lambda: [torch.rand(1, 80, 3000) * 2 - 1],
        "encoder",
    ),
    "distilgpt2": Encoder(
        "distilgpt2",
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        lambda: sentences(1, 256)[:1],
    ),
    "distilbert": Encoder(
        "DistilBERT", "distilbert/distilbert-base-uncased", "AutoModel", lambda: sentences(4, 128)
    ),
    "dinov2": Encoder(
        "DINOv2-S", "facebook/dinov2-small", "AutoModel", lambda: [torch.randn(1, 3, 224, 224)]
    ),
    "smollm": Encoder(
        "SmolLM2-135M",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        lambda: sentences(1, 256)[:1],
    ),
    "detr": Encoder(
        "DETR",
        "facebook/detr-resnet-50",
        "AutoModelForObjectDetection",
        lambda: [torch.randn(1, 3, 480, 640)],
    ),
}
HEADLINE = ("minilm", "whisper", "distilgpt2")


@dataclass(frozen=True)
class Result:
    shape: Sequence[int]
    times: Times
    errors: dict[str, float]  # The worst against float64, in tolerances.


@torch.no_grad()
def time_encoder(name: str, folder: Path) -> Result:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, inputs = ENCODERS[name].load(), tuple(ENCODERS[name].draw())
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = ENCODERS[name].load().double()(*wide).numpy()
    if not (path := folder / f"{name}.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with _files.replacing(path) as draft:
            torch.onnx.export(model, inputs, draft, external_data=False, verbose=False)

    def compiled(**options: Any) -> Callable[[], Any]:
        return functools.partial(torch.compile(model, fullgraph=True, **options), *inputs)

    calls = {
        "eager": functools.partial(model, *inputs),
        "tailfuse": compiled(backend="tailfuse", options={"strict": True}),
        "tailfuse-frozen": compiled(backend="tailfuse", options={"strict": True, "freeze": True}),
        "inductor": compiled(options={"freezing": True}),
        **from_onnx(path, *(x.numpy() for x in inputs)),
    }
    errors = {
        key: float(np.max(abs(np.asarray(call()) - exact) / (TOLERANCE * (1 + abs(exact)))))
        for key, call in calls.items()
    }
    if not all(errors[key] <= max(1, 4 * errors["eager"]) for key in OURS):
        raise RuntimeError(f"{name} is outside the tolerance, by these factors: {errors}")
    return Result(inputs[0].shape, take_turns(calls), errors)
