"""Profiles name the user's own layers, add runs up correctly and change nothing."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_close, fused, model_of
from onnx_helpers import model_from, random
from torch import nn

import tailfuse
from tailfuse import _core, _profile_table, _timeline
from tailfuse.cli import main

GRAPH = """
x = input f32[4, 6]
w = param f32[8, 6]
v = param f32[2, 8]
hidden = linear(x, w)
bent = tanh(hidden)
scores = linear(bent, v)
return scores
"""
TENSORS = random(4, 6), random(8, 6), random(2, 8)


@pytest.fixture(autouse=True)
def files_and_limits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_profile_table, "_limits", lambda: (100e9, 10e9))
    Path("net.tfg").write_text(GRAPH)


def contractions(profile):
    return sorted((row for row in profile.rows if row.flops), key=lambda x: (x.region, x.stage))


def test_a_graph_has_a_row_for_each_stage_slowest_first():
    x, w, v = TENSORS
    profile = tailfuse.load("net.tfg").profile(x, v=v, w=w)
    first, second = contractions(profile)
    assert (first.names, second.names) == (("hidden", "bent"), ("scores",))
    assert (first.ops, first.shape, first.flops) == ("linear, tanh", (4, 8), 2 * 4 * 8 * 6)
    assert first.bytes == 4 * (x.size + w.size + 4 * 8)
    times = [row.seconds for row in profile.rows]
    assert times == sorted(times, reverse=True)
    assert "hidden +1" in str(profile)
    assert first.algorithm in str(profile)


def test_an_onnx_model_keeps_its_node_names_and_prints_them_as_text():
    text = "(float[n, 6] x) => (float[n, 8] y) { h = Gemm<transB = 1>(x, w) y = Tanh(h) }"
    model = model_from(text, w=random(8, 6))
    model.graph.node[0].name, model.graph.node[1].name = "/head/\x1bGemm", "/head/Tanh"
    Path("net.onnx").write_bytes(model.SerializeToString())
    profile = tailfuse.load("net.onnx").profile(random(5, 6))
    (row,) = contractions(profile)
    assert (row.names, row.shape) == (("/head/\x1bGemm", "/head/Tanh"), (5, 8))
    assert "/head/" in str(profile)
    assert "\x1b" not in str(profile)


def made_up_call(seconds, *stages):
    """Each stage is (number, thread, seconds, algorithm), and does one GFLOP."""
    call = _timeline.Timeline(lambda: None)
    call.seconds = seconds
    fixed = {"values": [], "ops": "conv", "shape": [1], "start": 0, "flops": 1e9, "bytes": 1e7}
    runs = [
        SimpleNamespace(stage=stage, thread=thread, seconds=time, algorithm=algorithm, **fixed)
        for stage, thread, time, algorithm in stages
    ]
    profile = SimpleNamespace(stages=runs, threads=_core.machine().threads)
    call._runs.append(_timeline._Run(0, profile, _core.Graph(), lambda *_: ""))
    return call


def test_parts_of_a_batch_that_run_side_by_side_share_their_time():
    call = made_up_call(0.1, *((1, thread, 0.04, "direct") for thread in (0, 1, 0, 1)))
    profile = tailfuse.Profile([call])
    (row,) = profile.rows
    assert (row.runs, row.seconds, row.flops) == (4, pytest.approx(0.08), 4e9)
    lines = str(profile).splitlines()
    assert lines[4].split()[:5] == ["80.000", "80.0%", "50%", "5%", "4"]
    assert lines[-1].split()[:2] == ["20.000", "20.0%"]


def test_attempts_add_up_and_a_slow_call_does_not_count():
    calls = [
        made_up_call(4 * time, (1, -1, time, "winograd"), (1, -1, 2 * time, "direct"))
        for time in (9, 1, 2)
    ]
    profile = tailfuse.Profile(calls)
    (row,) = profile.rows
    assert (profile.seconds, row.seconds, row.algorithm) == (8, 6, "winograd, then direct")


def test_the_work_of_a_whole_batch_is_counted_however_it_is_split():
    model = nn.Sequential(nn.Conv2d(8, 32, 1), nn.ReLU(), nn.Conv2d(32, 8, 1))
    profile = tailfuse.profile(model, torch.randn(16, 8, 96, 96), options={"freeze": True})
    assert [row.flops for row in contractions(profile)] == [2 * 16 * 96 * 96 * 8 * 32] * 2


def test_nothing_is_recorded_outside_a_profile(monkeypatch):
    program, model, x = tailfuse.load("net.tfg"), nn.Linear(6, 8), torch.randn(4, 6)
    program.profile(*TENSORS)
    with pytest.raises(tailfuse.Error, match="input x"):
        program.profile(random(3), *TENSORS[1:])
    monkeypatch.setattr(_core, "Profile", lambda: pytest.fail("a profile was made"))
    monkeypatch.setattr(torch.autograd.profiler, "record_function", pytest.fail)
    assert_close(program(*TENSORS), np.tanh(TENSORS[0] @ TENSORS[1].T) @ TENSORS[2].T)
    with torch.no_grad():
        assert_close(fused(model)(x), model(x))


def test_a_model_has_its_module_paths_and_the_ops_left_to_pytorch():
    def forward(m, x, *, scale):
        return m.heads["main"](m.layer1(x).logcumsumexp(1).logcumsumexp(2)) * scale

    block = model_of(lambda m, x: m.act(m.conv1(x)), conv1=nn.Conv2d(3, 4, 3), act=nn.Tanh())
    heads = nn.ModuleDict({"main": nn.Conv2d(4, 2, 1)})
    model, x = model_of(forward, layer1=nn.Sequential(block), heads=heads), torch.randn(2, 3, 8, 8)
    profile = tailfuse.profile(model, x, scale=2)
    first, second = contractions(profile)
    assert (first.region, first.names) == (1, ("layer1.0.conv1", "layer1.0.act"))
    assert (second.region, second.names) == (2, ("heads.main",))
    assert [(row.ops, row.runs) for row in profile.rows if not row.stage] == [
        ("aten::logcumsumexp", 2)
    ]
    assert "aten::logcumsumexp" in str(profile)
    assert tailfuse.explain(model, x=x, scale=2).fallback_ops == ["aten.logcumsumexp.default"] * 2


def test_paths_are_whole_after_a_graph_break_and_uncompiled_ops_are_listed():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(6, 6)

        def forward(self, x):
            return self.fc(torch.compiler.disable(torch.flipud)(x))

    profile = tailfuse.profile(nn.Sequential(Block(), Block()), torch.randn(4, 6))
    assert [row.names for row in contractions(profile)] == [("0.fc",), ("1.fc",)]
    assert {row.ops: row.runs for row in profile.rows}["aten::flipud"] == 2


def test_a_model_that_the_engine_does_not_run_still_has_a_table():
    text = str(tailfuse.profile(lambda x: x.logcumsumexp(0), torch.ones(3)))
    assert "no stage runs in tailfuse" in text
    assert "aten::logcumsumexp" in text


@pytest.mark.parametrize("in_closure", [False, True])
def test_the_model_the_inputs_and_the_random_state_stay_as_they_are(in_closure):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(6), nn.Dropout())
    x = torch.randn(4, 6)

    def state():
        return [t.clone() for t in (x, torch.get_rng_state(), *model.buffers())]

    before = state()
    tailfuse.profile((lambda x: model(x)) if in_closure else model, x)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_each_call_meets_the_inputs_as_they_were_given():
    seen = []
    note = torch.compiler.disable(lambda x: seen.append(x.item()))
    tailfuse.profile(lambda x: note(x.mul_(2)), torch.ones(1))
    assert len(seen) > 3
    assert set(seen) == {2}


def test_regions_show_in_the_profiler_of_pytorch():
    model = model_of(lambda m, x: m.act(m.fc(x)), fc=nn.Linear(6, 8), act=nn.Tanh())
    compiled, x = fused(model), torch.randn(4, 6)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recorded:
        compiled(x)
        with pytest.raises(tailfuse.Error, match="running already"):
            tailfuse.profile(model, x)
    assert [event.name for event in recorded.events()].count("tailfuse::region fc to act") == 1


def test_tensors_off_the_cpu_are_refused():
    on_gpu = SimpleNamespace(__dlpack_device__=lambda: (2, 0))
    with pytest.raises(tailfuse.Error, match="on the CPU, but input x is on a GPU"):
        tailfuse.load("net.tfg").profile(on_gpu, *TENSORS[1:])
    with pytest.raises(tailfuse.Error, match="on the CPU, but a tensor is on meta"):
        tailfuse.profile(torch.tanh, torch.ones(3, device="meta"))


def test_the_command_prints_the_table_and_writes_a_trace(capsys):
    for _ in range(2):  # It may replace its own trace.
        assert main(["profile", "net.tfg", "--batch", "7", "--trace", "trace.json"]) == 0
    assert "7x8" in capsys.readouterr().out
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    spans = {event["name"]: event for event in events if event["ph"] == "X"}
    call, hidden, scores = spans["call"], spans["hidden"], spans["scores"]
    assert 0 < hidden["ts"] < scores["ts"] < scores["ts"] + scores["dur"] < call["dur"]
    assert hidden["args"]["names"] == ["hidden", "bent"]


def test_the_command_takes_a_model_file(capsys):
    Path("model.py").write_text(
        "import torch\n"
        "def Model(): return torch.nn.Sequential(torch.nn.Linear(6, 8))\n"
        "def get_inputs(): return [torch.ones(4, 6)]\n"
        "def get_init_inputs(): return []\n"
    )
    assert main(["profile", "model.py", "--freeze"]) == 0
    assert "4x8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("trace", "complaint"), [("net.tfg", "is not a trace"), ("missing/t.json", "cannot be written")]
)
def test_the_command_refuses_a_bad_place_for_the_trace(trace, complaint, capsys):
    assert main(["profile", "net.tfg", "--trace", trace]) == 1
    assert complaint in capsys.readouterr().err
    assert Path("net.tfg").read_text() == GRAPH
