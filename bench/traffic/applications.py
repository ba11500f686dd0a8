"""Published programs with their own traffic: RapidOCR, and two models of transformers."""

import functools
import gc
import random
import statistics
import time
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnxruntime
import torch
from harness import Times
from measure import SECONDS_TO_SETTLE, seconds
from torch import nn

import tailfuse

PAGES = 20
LENGTHS = 40
TOKENS = 40
_TURN = 5  # Calls of one contender in a row.
_WORDS = (
    "the order of 24 chairs and 6 tables was sent on Monday to our store in Lyon where it is kept "
    "until payment arrives Total 1380.50 EUR Invoice number 20481 Thank you for your business"
)


def _page(rng: random.Random) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    size, lines = rng.randint(22, 34), rng.randint(4, 16)
    page = Image.new("RGB", (rng.randint(700, 1100), 2 * size * lines + 300), "white")
    font, words = ImageFont.load_default(size), _WORDS.split()
    for row in range(lines):
        line = rng.choices(words, k=rng.randint(2, 12))
        while font.getlength(" ".join(line)) > page.width - 80:
            line.pop()
        ImageDraw.Draw(page).text((40, 150 + 2 * size * row), " ".join(line), "black", font)
    return np.array(page)


def time_pages() -> Times:
    """Seconds from a picture to its text. Each page has its own size, and is read once."""
    import rapidocr
    from rapidocr.inference_engine.onnxruntime import main

    models = Path(rapidocr.__file__).parent / "models"  # Named, so that it downloads none.
    params: dict[str, Any] = {
        f"{task}.model_path": str(next(models.glob(f"*_{task.lower()}_*.onnx")))
        for task in ("Det", "Cls", "Rec")
    }
    params["Global.log_level"] = "error"
    params["EngineConfig.onnxruntime.intra_op_num_threads"] = torch.get_num_threads()
    readers, rng = {}, random.Random(0)
    first, *pages = (_page(rng) for _ in range(PAGES + 1))
    for engine in (onnxruntime, tailfuse):
        main.InferenceSession = engine.InferenceSession
        readers[engine.__name__] = reader = rapidocr.RapidOCR(params=params)
        reader(first)
    total = dict.fromkeys(readers, 0.0)
    for page in pages:
        texts = set()
        for name, reader in readers.items():
            time.sleep(SECONDS_TO_SETTLE)
            start = time.perf_counter()
            texts.add(reader(page).txts)
            total[name] += (time.perf_counter() - start) / PAGES
        if len(texts) > 1:
            raise RuntimeError(f"the engines read different texts: {texts}")
    return total


def _compiled(function: Any) -> Any:
    return torch.compile(function, backend="tailfuse", dynamic=True, options={"freeze": True})


@torch.no_grad()
def time_sentences() -> Times:
    """Seconds for MiniLM to encode one sentence."""
    import transformers

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    fast, lengths = _compiled(model), random.Random(0).sample(range(8, 200), LENGTHS + 1)
    first, *sentences = (torch.randint(1000, 20000, (1, n)) for n in lengths)
    torch.testing.assert_close(fast(first)[0], model(first)[0], rtol=1e-4, atol=1e-4)
    gc.collect()
    runs = {"eager": model, "tailfuse": fast, "seen": fast}
    total = dict.fromkeys(runs, 0.0)
    for turn in range(0, LENGTHS, _TURN):
        for name, run in runs.items():
            calls = (functools.partial(run, x) for x in sentences[turn : turn + _TURN])
            total[name] += sum(map(seconds, calls)) / LENGTHS
    return total


@torch.no_grad()
def time_tokens() -> Times:
    """Seconds for a token of distilgpt2, after prompts so far apart that no length repeats."""
    import transformers

    eager, fast = (
        transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
        for _ in range(2)
    )
    fast.forward = _compiled(fast.forward)

    def generate(model: Any, prompt: torch.Tensor, count: int = TOKENS) -> torch.Tensor:
        counts = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(prompt, **counts, do_sample=False, pad_token_id=0)

    for length in (3, 16):
        prompt = torch.randint(1000, 20000, (1, length))
        if not torch.equal(generate(eager, prompt, 5), generate(fast, prompt, 5)):
            raise RuntimeError("eager and tailfuse generate different tokens")
    gc.collect()  # What compiling has left would take half a second in some later call.
    runs = {"eager": eager, "tailfuse": fast, "seen": fast}
    turns: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(3):
        prompt = torch.randint(1000, 20000, (1, 24 + TOKENS * turn))
        for name, model in runs.items():
            turns[name].append(seconds(functools.partial(generate, model, prompt)) / TOKENS)
    return {name: statistics.mean(times) for name, times in turns.items()}


@torch.no_grad()
def time_warm_call() -> Times:
    """Of a layer so small that only the backend's own work counts."""
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), torch.randn(2, 8)
    calls = {
        backend: functools.partial(torch.compile(model, backend=backend, dynamic=True), x)
        for backend in ("aot_eager", "tailfuse")
    }
    return harness.best_turns(calls, 0.2, rounds=5)
