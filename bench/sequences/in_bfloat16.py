"""Pretrained transformers in bfloat16, beside PyTorch in that type."""

import functools
import gc
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from encoders import ENCODERS
from harness import Times
from measure import seconds, take_turns
from served import TOKENS
from torch import Tensor

from tailfuse import _core
from tailfuse.bench.check import MOST_RMS_RATIO

OURS = {"tailfuse": {"strict": True}, "tailfuse-frozen": {"strict": True, "freeze": True}}


def _error_ratio(ours: list[Tensor], eager: Tensor, exact: Tensor) -> float:
    worst = max(float((each - exact).norm() / (eager - exact).norm()) for each in ours)
    if not worst <= MOST_RMS_RATIO:
        raise RuntimeError(f"the RMS error is {worst:.2f} times eager's")
    return worst


@torch.no_grad()
def time_encoder(name: str) -> tuple[Times, float]:
    """Also returns our RMS error over eager's."""
    torch.manual_seed(0)
    drawn = ENCODERS[name].draw()

    def in_type(dtype: torch.dtype, **compiling: Any) -> Any:
        model: Any = ENCODERS[name].load()
        for parameter in model.parameters():  # Tables of angles stay float32, as when it loads so.
            parameter.data = parameter.data.bfloat16().to(dtype)
        inputs = [x.bfloat16().to(dtype) if x.is_floating_point() else x for x in drawn]
        model = torch.compile(model, fullgraph=True, **compiling) if compiling else model
        return functools.partial(model, *inputs)

    calls = {
        "eager": in_type(torch.bfloat16),
        **{key: in_type(torch.bfloat16, backend="tailfuse", options=OURS[key]) for key in OURS},
        "float32": in_type(torch.float32, backend="tailfuse", options=OURS["tailfuse-frozen"]),
        "inductor": in_type(torch.bfloat16, options={"freezing": True}),
    }
    results = {key: call() for key, call in calls.items()}
    ours = [results[key] for key in OURS]
    return take_turns(calls), _error_ratio(ours, results["eager"], in_type(torch.float64)())


@dataclass(frozen=True)
class Generation:
    times: Times  # For a token.
    error: float  # Of the logits, as above.
    checkpoint_bytes: int
    engine_bytes: int  # The most that it has held at once, for both of its contenders.


@torch.no_grad()
def time_generation(name: str) -> Generation:
    """In the checkpoint's own type. Tokens differ wherever two logits are close."""
    import huggingface_hub
    import transformers

    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, name)
    models = {key: load() for key in ("eager", *OURS)}
    for key, options in OURS.items():
        models[key].forward = torch.compile(
            models[key].forward, backend="tailfuse", dynamic=True, fullgraph=True, options=options
        )

    torch.manual_seed(0)
    turns: list[Times] = []
    for length, count in ((3, 4), (12, 4), *((24 + TOKENS * turn, TOKENS) for turn in range(3))):
        gc.collect()
        prompt = torch.randint(1000, 20000, (1, length))
        counts = {"min_new_tokens": count, "max_new_tokens": count}
        turns.append({})
        for key, model in models.items():
            run = functools.partial(model.generate, prompt, **counts, pad_token_id=0)
            turns[-1][key] = seconds(functools.partial(run, do_sample=False)) / count

    def next_logits(model: Any) -> Tensor:
        cache = model(prompt[:, :-1], use_cache=True).past_key_values
        logits: Tensor = model(prompt[:, -1:], past_key_values=cache).logits
        return logits

    exact, eager = next_logits(load(dtype=torch.float64)), next_logits(models["eager"])
    return Generation(
        {key: statistics.mean(turn[key] for turn in turns[2:]) for key in models},
        _error_ratio([next_logits(models[key]) for key in OURS], eager, exact),
        Path(huggingface_hub.hf_hub_download(name, "model.safetensors")).stat().st_size,
        _core.memory_use().peak_in_use,
    )
