"""The benchmarks that print a page still run, and shrink and check what they time."""

import importlib

import pytest
import torch
from helpers import ROOT

import tailfuse
from tailfuse.bench.model_file import ModelFile

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = torch.nn.Conv1d(channels, channels, 1)

    def forward(self, x):
        return {result}

batch_size, channels, length = {sizes}

def get_inputs():
    return [torch.rand(batch_size, channels, length)]

def get_init_inputs():
    return [channels]
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module


def problem(folder, result, sizes):
    path = folder / "KernelBench/level1/7_Made_up_.py"
    path.parent.mkdir(parents=True)
    path.write_text(PROBLEM.format(result=result, sizes=sizes))
    return path


@pytest.mark.parametrize(
    ("result", "sizes", "shrunk"),
    [
        ("self.conv(x)", (64, 512, 1 << 20), (8, 512, 256)),
        ("x + x[:, 0, 0]", (1 << 16, 2, 1 << 16), (1024, 2, 1024)),
    ],
)
def test_shrinking_keeps_channels_and_sizes_that_must_match(
    script, tmp_path, result, sizes, shrunk
):
    file = ModelFile(str(problem(tmp_path, result, sizes)))
    script("shrinking").shrink(file)
    assert file.input_shapes()[0].shape == shrunk


@pytest.mark.parametrize(
    ("result", "engine"),
    [
        ("self.conv(x)", "all"),
        ("self.conv(x).logcumsumexp(1)", "part"),
        ("x.logcumsumexp(1)", "none"),
    ],
)
def test_level_1_says_how_much_the_engine_runs(script, tmp_path, capsys, result, engine):
    level1, path = script("level1"), problem(tmp_path, result, (2, 4, 8))
    assert level1.chosen(tmp_path, ["7", "made"]) == [path]
    level1.print_page([level1.time_problem(path, 0)], [])
    page = capsys.readouterr().out
    assert f"| 7 Made up | 2x4x8 | {engine} |" in page
    assert ("those that the engine runs" in page) == (engine != "none")


def test_level_1_refuses_a_wrong_result_and_a_wrong_folder(script, tmp_path):
    level1, x = script("level1"), torch.randn(8)
    with pytest.raises(tailfuse.Error, match="times the tolerance"):
        level1.require_accuracy(x.tanh() + 1e-3, torch.nn.Tanh(), [x])
    with pytest.raises(tailfuse.Error, match="no problems in KernelBench/level1"):
        level1.chosen(tmp_path, [])


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_short_layer_counts_only_through_onnx(script):
    layers = script("single_layers")
    times = layers.time_layer(layers.LAYERS["tiny_linear"], 1, 0)
    assert set(times) == {*layers.MODES, *layers.PEERS}
    row = layers.Row("tiny", 1, dict.fromkeys(times, 2e-4) | {"eager": 1e-4})
    assert list(layers.summary([row])) == [
        ["onnx", "tiny at batch 1", "0.50x", "1 of 1", "**0.50x**"]
    ]
