"""One network under every contender, in one process, so that they can take turns.

`python measure.py speed|memory NAME` prints a line of JSON for each batch size.
"""

import copy
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from models import NETWORKS
from torch import Tensor, nn

import tailfuse
from tailfuse.bench import engines, problems

sys.modules["openvino_telemetry"] = None  # It then sends nothing.

Call = Callable[[], Any]
ROUNDS = 5
SECONDS_A_TURN = 0.25
SECONDS_TO_SETTLE = 0.06  # The last contender's threads spin for a while.


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compiled(model: nn.Module, x: Tensor, **options: Any) -> Call:
    run = torch.compile(model, dynamic=False, **options)
    return lambda: run(x)


def export(model: nn.Module, x: Tensor, path: Path) -> None:
    try:
        torch.onnx.export(model, (x,), path, dynamo=True, external_data=False, verbose=False)
    except torch.onnx.OnnxExporterError:  # It cannot follow a branch on a tensor's value.
        torch.onnx.export(model, (x,), path, dynamo=False)


def open_peers(path: Path, threads: int) -> tuple[Any, Any]:
    """ONNX Runtime's session and OpenVINO's request."""
    import openvino

    session = engines.onnxruntime_session(path, threads, {})
    model = openvino.Core().compile_model(path, "CPU", engines.openvino_hints(threads))
    return session, model.create_infer_request()


def from_onnx(path: Path, *arrays: np.ndarray) -> dict[str, Call]:
    session, request = open_peers(path, torch.get_num_threads())
    feed = dict(zip((each.name for each in session.get_inputs()), arrays, strict=True))
    program = tailfuse.load(path)
    return {
        "onnxruntime": lambda: session.run(None, feed)[0],
        "openvino": lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0],
        "tailfuse-onnx": lambda: program(*arrays),
    }


def take_turns(calls: dict[str, Call]) -> dict[str, float]:
    """The median of each contender's turns, each the median of its calls."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(ROUNDS):
        for name, call in calls.items():
            if number >= 3 and min(turns[name]) > 1:
                continue
            time.sleep(SECONDS_TO_SETTLE)
            times = [seconds(call)]
            while sum(times) < SECONDS_A_TURN:
                times.append(seconds(call))
            turns[name].append(statistics.median(times))
    return {name: statistics.median(times) for name, times in turns.items()}


def speed(model: nn.Module, x: Tensor, folder: Path) -> dict[str, Any]:
    exact = copy.deepcopy(model).double()(x[:1].double())
    calls = {
        "tailfuse-frozen": compiled(model, x, backend="tailfuse", options={"freeze": True}),
        "inductor": compiled(model, x, options={"freezing": True}),
        "tailfuse": compiled(model, x, backend="tailfuse"),
        "eager": lambda: model(x),
    }
    first = {"tailfuse-frozen": seconds(calls["tailfuse-frozen"])}
    try:
        first["inductor"] = seconds(calls["inductor"])
    except torch._dynamo.exc.BackendCompilerFailed:
        calls["inductor"] = compiled(model, x)
        first["inductor"] = seconds(calls["inductor"])
    export(model, x, folder / "model.onnx")
    calls |= from_onnx(folder / "model.onnx", x.numpy())
    error, share = {}, {}
    for name, call in calls.items():
        distance = (torch.as_tensor(call()[:1]) - exact).abs()
        error[name] = distance.max().item()
        share[name] = (distance / (1e-4 + 1e-4 * exact.abs())).max().item()
    return {
        "seconds": take_turns(calls),
        "first_seconds": first,
        "error": error,
        "share_of_tolerance": share,
    }


def peak_bytes(call: Call) -> int:
    """How far a warm call raises the resident memory, once all idle memory has been returned."""
    call()
    tailfuse.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")
    before = problems.proc_bytes("self/status", "VmRSS")
    call()
    return problems.proc_bytes("self/status", "VmHWM") - before


def memory(model: nn.Module, x: Tensor, _: Path) -> dict[str, Any]:
    fused = compiled(model, x, backend="tailfuse", options={"freeze": True})
    return {"peak_bytes": {"eager": peak_bytes(lambda: model(x)), "tailfuse": peak_bytes(fused)}}


def main(what: str, name: str) -> None:
    torch.set_grad_enabled(False)
    # Three backends share each function's budget of compiled versions.
    torch._dynamo.config.recompile_limit = 64
    network = NETWORKS[name]
    model, x = network.build(network.usual_batch)
    measure = {"speed": speed, "memory": memory}[what]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        for module in ("tailfuse.torch.backend", "tailfuse.bench.inductor_ready"):
            import_module(module)
        for batch in (1, len(x)):
            torch._dynamo.reset()
            row = measure(model, x[:batch].clone(), Path(folder))
            print(json.dumps({"network": name, "batch": batch, **row}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
