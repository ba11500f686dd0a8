"""Times transformers and voices: run.py FOLDER [PART...]

FOLDER keeps the exported files. It prints the page docs/sequences.md, or these parts of it.
"""

import statistics
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "networks")]
import attention
import encoders
import harness
import in_bfloat16
import served
from harness import Times

_OPENING = """\
# Transformers and voices

`make bench-sequences` writes this page. It times published models with their own weights, in
float32 unless a row says otherwise. Times are in ms. All contenders of a row share a process and
take turns, and a speed-up is over the fastest peer in that row.
"""


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    print(work.__name__, *arguments, file=sys.stderr, flush=True)
    with harness.warm_process() as worker:
        return worker.submit(work, *arguments).result()


def cells(times: Times, peers: Iterable[str], ours: Iterable[str]) -> list[str]:
    best = min(times[peer] for peer in peers if peer in times)
    return [
        *(f"{1e3 * times[peer]:.1f}" if peer in times else "" for peer in peers),
        *(f"{1e3 * times[name]:.1f} ({best / times[name]:.2f}x)" for name in ours),
    ]


def whole_models(folder: Path) -> None:
    results = {name: apart(encoders.time_encoder, name, folder) for name in encoders.ENCODERS}
    rows = [
        [
            encoders.ENCODERS[name].title,
            " x ".join(map(str, result.shape)),
            *cells(result.times, encoders.PEERS, encoders.OURS),
            f"{result.errors['eager']:.2f}, {max(result.errors[x] for x in encoders.OURS):.2f}",
        ]
        for name, result in results.items()
    ]
    headline = [results[name].times for name in encoders.HEADLINE]
    means = [
        statistics.geometric_mean(
            min(each[x] for x in encoders.PEERS) / each[name] for each in headline
        )
        for name in encoders.OURS
    ]
    rows.insert(len(headline), ["geometric mean", *[""] * 5, *(f"**{x:.2f}x**" for x in means), ""])
    print("""
## Whole models

Each is one region under `strict`, and its ONNX export runs wholly in the engine. Inductor freezes
its weights. Inputs are random, and a batch is padded from half its length. The last column has
the worst error against float64, in [tolerances](accuracy.md), of eager and then of tailfuse's
three.""")
    figures = [
        "eager",
        "inductor",
        "ONNX Runtime",
        "OpenVINO",
        "tailfuse",
        "frozen",
        "from ONNX",
        "errors",
    ]
    print(harness.table(["model", "input"], figures, rows))


def files(folder: Path) -> None:
    times = apart(served.time_files, folder)
    span = f"{served.PHONEMES[0]}-{served.PHONEMES[-1]} phonemes"
    rows = [
        ("MiniLM", "16 x 128", times["float32"]),
        ("MiniLM in int8, with the fallback", "16 x 128", times["int8"]),
        ("Magika", "1 x 2048", times["magika"]),
        *(
            (f"Piper's {x}, with the fallback", span, apart(served.time_voice, x))
            for x in served.VOICES
        ),
    ]
    print("""
## Shipped ONNX files

The first three share their turns. A voice gets random phonemes, of a new length in every call.""")
    peers = ("onnxruntime", "openvino")
    table = [[title, shape, *cells(each, peers, ["tailfuse"])] for title, shape, each in rows]
    print(harness.table(["file", "input"], ["ONNX Runtime", "OpenVINO", "tailfuse"], table))


def generation(_: Path) -> None:
    rows = []
    for model in (encoders.ENCODERS[name] for name in ("distilgpt2", "smollm")):
        times = apart(served.time_generation, model.name)
        rows.append([model.title, *cells(times, ["eager"], ["tailfuse", "tailfuse-frozen"])])
    print(f"""
## Generation

This is the time for a token in Hugging Face's greedy `generate`, with a compiled `forward`. Each
run makes {served.TOKENS} tokens, which must be eager's, and no length repeats.""")
    print(harness.table(["model"], ["eager", "tailfuse", "frozen"], rows))


def bfloat16(_: Path) -> None:
    rows = []
    for name in (*encoders.HEADLINE, "dinov2", "smollm"):
        times, error = apart(in_bfloat16.time_encoder, name)
        figures = cells(times, ["eager", "inductor"], in_bfloat16.OURS)
        gain = times["float32"] / times["tailfuse-frozen"]
        rows.append([encoders.ENCODERS[name].title, *figures, f"{gain:.2f}x", f"{error:.2f}"])
    token = apart(in_bfloat16.time_generation, encoders.ENCODERS["smollm"].name)
    eager, *ours = cells(token.times, ["eager"], in_bfloat16.OURS)
    rows.append(
        ["SmolLM2-135M as it loads, for a token", eager, "", *ours, "", f"{token.error:.2f}"]
    )
    print(f"""
## In bfloat16

These are the same models and inputs, with all contenders in bfloat16. The last two columns have the
speed-up of frozen tailfuse over itself in float32, and its
[RMS error over eager's](accuracy.md#types-of-16-bits). While SmolLM2 generates, frozen or not, the
engine holds at most {token.engine_bytes / 1e6:.0f} MB beside the checkpoint's \
{token.checkpoint_bytes / 1e6:.0f} MB.""")
    columns = ["eager", "inductor", "tailfuse", "frozen", "over float32", "error"]
    print(harness.table(["model"], columns, rows))


def lengths(_: Path) -> None:
    rows = []
    for form in attention.FORMS:
        for length in attention.LENGTHS:
            growth, times = apart(attention.measure, form, length)
            rows.append(
                [form, f"{length:,}", *cells(times, ["eager"], ["tailfuse"]), f"{growth / 1e6:.0f}"]
            )
    print(f"""
## Attention and length

These have {attention.HEADS} heads of {attention.DEPTH} features. Eager always runs its own
fused kernel. The memory is what a call adds to the resident peak, with its result, after the
engine's pool was emptied.""")
    print(harness.table(["form", "tokens"], ["eager", "tailfuse", "memory in MB"], rows))


PARTS = {part.__name__: part for part in (whole_models, files, generation, bfloat16, lengths)}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(PARTS):
        sys.exit(f"{__doc__}The parts are {', '.join(PARTS)}.")
    print(_OPENING, harness.setting("torch", "onnxruntime", "openvino"), sep="\n")
    for chosen in sys.argv[2:] or PARTS:
        PARTS[chosen](Path(sys.argv[1]))
