"""Shipped ONNX files that meet a new shape on every call."""

import functools
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from harness import Times
from measure import ROUNDS, SECONDS_TO_SETTLE, seconds
from shipped import MODELS, Inputs, Shape, draw, load, require_agreement

PASSES = 5
SHAPES: dict[str, Sequence[Shape]] = {  # Of the first input. None repeats.
    "detector": [(1, 3, 736, width) for width in range(768, 1088, 32)],
    "recogniser": [(1, 3, 48, width) for width in range(328, 648, 16)],
    "classifier": [(batch, 3, 48, 192) for batch in range(1, 12) if batch != 6],
    "orientation": [(batch, 3, 224, 224) for batch in range(2, 12)],
    "speech": [(frames, 576) for frames in range(55, 255, 10)],
}


def _one_pass(path: Path, warm_up: Inputs, calls: list[Inputs]) -> Times:
    """Means over contenders that are loaded afresh. `seen` is tailfuse on a shape's next call."""
    runners = load(path)
    for run in runners.values():
        run(warm_up)
    total = dict.fromkeys([*runners, "seen"], 0.0)
    for turn in range(ROUNDS):
        for name in total:
            run = runners["tailfuse" if name == "seen" else name]
            time.sleep(SECONDS_TO_SETTLE)
            total[name] += sum(seconds(functools.partial(run, x)) for x in calls[turn::ROUNDS])
    return {name: each / len(calls) for name, each in total.items()}


def time_new_shapes(name: str, path: Path) -> Times:
    model = MODELS[name]
    calls = [draw(model, shape) for shape in SHAPES[name]]
    random.Random(0).shuffle(calls)
    runners = load(path)
    for inputs in calls:
        require_agreement(runners, inputs)
    passes = [_one_pass(path, draw(model, model.shape), calls) for _ in range(PASSES)]
    return {key: statistics.median(each[key] for each in passes) for key in passes[0]}
