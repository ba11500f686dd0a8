"""Text and speech models as they are served: from their own files, and on changing lengths."""

import functools
import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from encoders import sentences
from harness import Times
from measure import ROUNDS, SECONDS_TO_SETTLE, open_peers, seconds, take_turns
from shipped import Packaged

import tailfuse
from tailfuse.bench import engines

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
PHONEMES = range(31, 191, 8)
TOKENS = 64
_MAGIKA = Packaged("magika==1.0.3", "magika/models/standard_v3_3/model.onnx")
_FALLBACK = {"fallback": "onnxruntime"}

Runner = Callable[..., Any]


def _download(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def _runners(path: Path, *, falls_back: bool) -> dict[str, Runner]:
    """OpenVINO takes part only where the whole file runs in the engine."""
    threads = torch.get_num_threads()
    runners: dict[str, Runner] = {}
    if falls_back:
        session = engines.onnxruntime_session(path, threads, {})
    else:
        session, request = open_peers(path, threads)
        runners["openvino"] = lambda *x: request.infer(x, share_inputs=True, share_outputs=True)[0]
    names = [each.name for each in session.get_inputs()]
    runners["onnxruntime"] = lambda *x: session.run(None, dict(zip(names, x, strict=True)))[0]
    return runners | {"tailfuse": tailfuse.load(path, options=_FALLBACK if falls_back else {})}


def _require_agreement(runners: Mapping[str, Runner], given: Sequence[Any], most: float) -> None:
    """`most` is the error's RMS over that of the result."""
    ours, theirs = runners["tailfuse"](*given), runners["onnxruntime"](*given)
    if ours.shape != theirs.shape or not np.linalg.norm(ours - theirs) <= most * np.linalg.norm(
        theirs
    ):
        raise RuntimeError(f"tailfuse and ONNX Runtime differ at the shape {given[0].shape}")


def time_files(folder: Path) -> dict[str, Times]:
    """At one shape, and all in the same turns."""
    torch.manual_seed(0)
    ids, mask = (x.numpy() for x in sentences(16, 128))
    text = ids, mask, np.zeros_like(ids)
    content = np.random.default_rng(0).integers(0, 257, (1, 2048), np.int32)
    files = {
        "float32": (_download(MINILM, "onnx/model.onnx"), text),
        "int8": (_download(MINILM, "onnx/model_quantized.onnx"), text),
        "magika": (_MAGIKA.obtain(folder, ()), (content,)),
    }
    loaded = {file: _runners(path, falls_back=file == "int8") for file, (path, _) in files.items()}
    # A last bit can move a quantised value to the next integer. So in int8 the two may differ by
    # as much as quantising changes ONNX Runtime's own result.
    exact, rough = (loaded[file]["onnxruntime"](*text) for file in ("float32", "int8"))
    noise = float(np.linalg.norm(rough - exact) / np.linalg.norm(rough))
    calls = {}
    for file, runners in loaded.items():
        given = files[file][1]
        _require_agreement(runners, given, noise if file == "int8" else 1e-4)
        calls |= {f"{file} {name}": functools.partial(run, *given) for name, run in runners.items()}
    times: dict[str, Times] = {file: {} for file in files}
    for key, each in take_turns(calls).items():
        file, name = key.split()
        times[file][name] = each
    return times


def time_voice(voice: str) -> Times:
    """Mean seconds for a sentence of a length that is new. Without noise, both say the same."""
    runners = _runners(_download("rhasspy/piper-voices", VOICES[voice]), falls_back=True)
    first, *calls = (
        (np.random.default_rng(n).integers(3, 130, (1, n)), np.array([n]), np.float32([0, 1, 0]))
        for n in (100, *random.Random(0).sample(PHONEMES, len(PHONEMES)))
    )
    _require_agreement(runners, first, 1e-3)
    total = dict.fromkeys(runners, 0.0)
    for turn in range(ROUNDS):
        for name, run in runners.items():
            time.sleep(SECONDS_TO_SETTLE)
            total[name] += sum(seconds(functools.partial(run, *x)) for x in calls[turn::ROUNDS])
    return {name: each / len(calls) for name, each in total.items()}


@torch.no_grad()
def time_generation(name: str) -> Times:
    """Seconds for a token, after prompts so far apart that no length repeats."""
    import transformers

    models = {}
    for key in ("eager", "tailfuse", "tailfuse-frozen"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        if key != "eager":
            options = {"freeze": key == "tailfuse-frozen"}
            model.forward = torch.compile(
                model.forward, backend="tailfuse", dynamic=True, options=options
            )
        models[key] = model
    tokens = []

    def generate(model: Any, prompt: torch.Tensor, count: int) -> None:
        counts = {"min_new_tokens": count, "max_new_tokens": count}
        tokens.append(model.generate(prompt, **counts, do_sample=False, pad_token_id=0))

    torch.manual_seed(0)
    turns: list[Times] = []
    for length, count in ((3, 4), (12, 4), *((24 + TOKENS * turn, TOKENS) for turn in range(3))):
        gc.collect()  # What compiling has left would take half a second in some later call.
        run = functools.partial(
            generate, prompt=torch.randint(1000, 20000, (1, length)), count=count
        )
        turns.append(
            {key: seconds(functools.partial(run, each)) / count for key, each in models.items()}
        )
        if not all(torch.equal(each, tokens[-1]) for each in tokens[-len(models) :]):
            raise RuntimeError("eager and tailfuse generate different tokens")
    return {key: statistics.mean(turn[key] for turn in turns[2:]) for key in models}
