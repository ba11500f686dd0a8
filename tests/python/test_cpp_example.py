"""examples/cpp/network.cpp, as `make test-install` builds it, runs a converted model."""

import subprocess

import numpy as np
import safetensors.numpy
import torch
from helpers import ROOT, model_of
from torch import nn

from tailfuse import cli

NETWORK = ROOT / "build/release/example/network"


def test_converted_model_runs_without_python(tmp_path):
    model = model_of(
        lambda m, x: m.head((m.block(x := m.stem(x)) + x).relu()),
        stem=nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        block=nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.BatchNorm2d(16)),
        head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
    ).eval()
    x = torch.randn(2, 3, 20, 20)
    source, graph, image = (tmp_path / name for name in ("net.onnx", "my né t.tfg", "x.f32"))
    axes = {0: torch.export.Dim("batch"), 3: torch.export.Dim("width", min=8)}
    torch.onnx.export(model, (x,), source, dynamic_shapes=(axes,))
    assert cli.main(["convert", str(source), str(graph)]) == 0
    x = torch.randn(3, 3, 20, 27)
    x.numpy().tofile(image)

    command = [NETWORK, graph, "--dim", "batch=3", "--dim", "width=27", image]
    done = subprocess.run(command, env={}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    got = np.array(done.stdout.split()[1:], float)
    expected = model.double()(x.double()).detach().numpy().ravel()
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)

    weights = graph.with_suffix(".safetensors")
    tensors = safetensors.numpy.load(weights.read_bytes()) | {"step": np.array(3)}
    safetensors.numpy.save_file(tensors, weights, {"format": "pt"})
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.stdout == done.stdout

    done = subprocess.run([NETWORK, graph, "--dim", "width=2"], capture_output=True, text=True)
    assert "input x has 2 on axis 3 (width)" in done.stderr

    weights.write_bytes(b"")
    done = subprocess.run([NETWORK, graph], capture_output=True, text=True)
    assert done.returncode == 1
    assert "my né t.safetensors: is too short: it has 0 bytes" in done.stderr
