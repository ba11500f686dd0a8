"""Times single layers from real networks, each with its tail, and prints docs/layers.md."""

import argparse
import statistics
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import harness
import onnxruntime
import torch
from harness import Call, Times
from layer_models import FURTHER_LAYERS, HARD_CASES, LAYERS, HardCase, Layer
from torch import Tensor, nn

import tailfuse
from tailfuse import _files

MODES = ("default", "frozen", "onnx")
PEERS = ("eager", "onnxruntime")
FIGURES = ("batch", *MODES, *PEERS, *(f"{mode} ratio" for mode in MODES))
SHORTEST_COMPILED = 5e-4  # Seconds.
_OPENING = """\
# Single layers

`make bench-layers` writes this page. It times single layers from real networks, each with its tail.
tailfuse runs through `torch.compile` by default and with `freeze`, and through ONNX. Times are in
ms for a call. A ratio is the faster peer's time over tailfuse's, so below 1 tailfuse is slower.
"""
_METHOD = """
## Method

- The peers are eager PyTorch and ONNX Runtime, whose idle threads do not spin. All contenders share
  a process with the default allocator, and take turns. Each must first agree with eager to 1e-3.
- A time is the least, over three rounds, of the median in a turn. Hard cases have five rounds.
- The summaries of `torch.compile` leave out the rows that a peer finishes in half a millisecond,
  because Dynamo's own time for a call would decide them.
- `python bench/single_layers.py resnet linear` times only the layers with such a word in their
  names, and `--tsv FILE` appends each row to a file as it is measured."""


class Row(NamedTuple):
    name: str
    batch: int
    times: Times

    @property
    def peer(self) -> float:
        return min(self.times[peer] for peer in PEERS)

    def ratio(self, mode: str) -> float:
        return self.peer / self.times[mode]

    def cells(self) -> list[str]:
        times = (f"{1e3 * self.times[name]:.3f}" for name in (*MODES, *PEERS))
        return [self.name, str(self.batch), *times, *(f"{self.ratio(mode):.2f}" for mode in MODES)]


def compiled(model: nn.Module, x: Tensor, **options: Any) -> Call:
    run = torch.compile(model, backend="tailfuse", dynamic=False, options=options)
    return lambda: run(x)


def contenders(model: nn.Module, x: Tensor) -> dict[str, Call]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        torch.onnx.export(model, (x,), file.name, input_names=["x"], opset_version=20, dynamo=False)
        program = tailfuse.load(file.name)
        session = onnxruntime.InferenceSession(file.name, options, ["CPUExecutionProvider"])
    feed = {"x": x.contiguous().numpy()}
    return {
        "default": compiled(model, x),
        "frozen": compiled(model, x, freeze=True),
        "onnx": lambda: program(feed["x"]),
        "eager": lambda: model(x),
        "onnxruntime": lambda: session.run(None, feed)[0],
    }


def require_agreement(calls: Mapping[str, Call], expected: Tensor) -> None:
    for name, call in calls.items():
        got = torch.as_tensor(call())
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3, msg=f"{name}: {{}}".format)


def fresh(source: Layer | HardCase) -> nn.Module:
    torch.manual_seed(0)
    torch.compiler.reset()
    return source.make().eval()


def time_layer(layer: Layer, batch: int, seconds: float) -> Times:
    model, x = fresh(layer), torch.randn(batch, *layer.sample)
    if layer.channels_last:
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    calls = contenders(model, x)
    require_agreement(calls, model(x))
    return harness.best_turns(calls, seconds)


def time_hard_case(name: str, seconds: float) -> list[str]:
    case = HARD_CASES[name]
    model, x = fresh(case), case.draw()
    direct = compiled(model, x, freeze=True, rewrites={"winograd": False})
    field = contenders(model, x) | {"no winograd": direct}
    calls = {who: field[who] for who in ("frozen", case.peer)}
    require_agreement(calls, model(x))
    ours, peer = harness.best_turns(calls, seconds, rounds=5).values()
    cells = [name, case.peer, f"{1e3 * ours:.3f}", f"{1e3 * peer:.3f}", f"{peer / ours:.2f}"]
    print(*cells, file=sys.stderr, flush=True)
    return cells


def time_layers(layers: Mapping[str, Layer], seconds: float, tsv: Path | None) -> Iterator[Row]:
    for name, layer in layers.items():
        for batch in layer.batches:
            row = Row(name, batch, time_layer(layer, batch, seconds))
            print(*row.cells(), file=sys.stderr, flush=True)
            harness.append_row(tsv, ["layer", *FIGURES], row.cells())
            yield row


def summary(rows: list[Row]) -> Iterator[list[str]]:
    for mode in MODES:
        counted = [row for row in rows if mode == "onnx" or row.peer > SHORTEST_COMPILED]
        if ratios := [row.ratio(mode) for row in counted]:
            worst = counted[ratios.index(min(ratios))]
            yield [
                mode,
                f"{worst.name} at batch {worst.batch}",
                f"{min(ratios):.2f}x",
                f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)}",
                f"**{statistics.geometric_mean(ratios):.2f}x**",
            ]


def print_layers(heading: str, rows: list[Row]) -> None:
    if rows:
        print(f"\n## {heading}")
        figures = ["its ratio", "slower on", "geometric mean"]
        print(harness.table(["tailfuse", "worst row"], figures, summary(rows)))
        print(harness.table(["layer"], FIGURES, map(Row.cells, rows)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="run the layers whose names contain one, or main, further or hard")
    add("--list", action="store_true", help="print the names and stop")
    add("--tsv", type=Path, metavar="FILE", help="append each layer's rows to this file")
    add("--seconds", type=float, default=0.05, help="the length of a turn (default: %(default)s)")
    arguments = parser.parse_args()
    words, seconds = arguments.words or [""], arguments.seconds

    def chosen(title: str, group: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in group.items() if title in words or any(w in k for w in words)}

    layers, further = chosen("main", LAYERS), chosen("further", FURTHER_LAYERS)
    hard = chosen("hard", HARD_CASES)
    if not (names := [*layers, *further, *hard]):
        parser.error(f"no layer has {' or '.join(words)} in its name; --list shows the names")
    if arguments.list:
        print(*names, sep="\n")
        return
    if arguments.tsv:
        _files.require_writable(arguments.tsv)
    warnings.simplefilter("ignore")
    onnxruntime.disable_telemetry_events()
    torch.set_grad_enabled(False)
    print(_OPENING, harness.setting("torch", "onnxruntime"), sep="\n")
    print_layers("The main layers", list(time_layers(layers, seconds, arguments.tsv)))
    print_layers("Further layers", list(time_layers(further, seconds, arguments.tsv)))
    if hard:
        rows = [time_hard_case(name, seconds) for name in hard]
        print(
            "\n## Hard cases\n\nEach runs with `freeze`, against one peer. No summary counts them."
        )
        print(harness.table(["case", "peer"], ["tailfuse", "the peer", "ratio"], rows))
    print(_METHOD)


if __name__ == "__main__":
    try:
        main()
    except tailfuse.Error as error:
        sys.exit(str(error))
