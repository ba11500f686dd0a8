"""Times one peer in a process of its own: a job as JSON on stdin, the result in the named file."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tailfuse import _core
from tailfuse.bench import check, problems, timing
from tailfuse.bench.torch_model import to_module

Call = Callable[[], Any]


def _export(model: nn.Module, inputs: list[Tensor], folder: Path) -> str:
    path = str(folder / "model.onnx")
    torch.onnx.export(model, tuple(inputs), path, dynamo=True, verbose=False)
    return path


def _onnxruntime(path: str, inputs: list[Tensor], threads: int) -> Call:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def _openvino(path: str, inputs: list[Tensor], threads: int) -> Call:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then sends nothing.
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    feed = [x.numpy() for x in inputs]
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def _prepare(
    variant: str, model: nn.Module, inputs: list[Tensor], threads: int, folder: Path
) -> Call:
    if variant == "onnxruntime":
        return _onnxruntime(_export(model, inputs, folder), inputs, threads)
    if variant == "openvino":
        return _openvino(_export(model, inputs, folder), inputs, threads)
    run: Callable[..., Any] = model
    if variant != "eager":
        import torch._inductor.config

        torch._inductor.config.freezing = variant == "inductor-frozen"
        run = torch.compile(model)
    return lambda: run(*inputs)


def main() -> None:
    job = json.load(sys.stdin)
    result = Path(sys.argv[1])
    graph = _core.Graph.parse(job["graph"].encode(), "<job>")
    torch.set_num_threads(job["threads"])
    model, inputs = to_module(graph, problems.draw_inputs(graph))
    with torch.no_grad(), tempfile.TemporaryDirectory(dir=result.parent) as folder:
        call = _prepare(job["variant"], model, inputs, job["threads"], Path(folder))
        values = check.pick(call(), job["positions"])
        seconds = timing.time_calls(call, job["trials"], lambda: None)
    result.write_text(json.dumps({"values": values, "seconds": seconds}))


if __name__ == "__main__":
    main()
