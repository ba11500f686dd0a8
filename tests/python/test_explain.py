"""What `tailfuse.explain` takes, and what its report says."""

import functools
import re

import pytest
import torch
from helpers import model_of
from torch import nn

import tailfuse

X = torch.ones(4, 8)
FROZEN = {"freeze": True}


class Scan(nn.Module):
    def forward(self, x):
        return x.logcumsumexp(1)


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.fc, self.scan, self.breaks = nn.Linear(8, 8), Scan(), breaks

    def forward(self, x):
        x = self.fc(x)
        if self.breaks and x.sum().isnan():
            x = -x
        return self.scan(x.relu()).erfc()


def stack(breaks=False):
    layers = nn.Sequential(*(Block(breaks) for _ in range(3)))
    return model_of(lambda m, x: m.head(m.layers(x)), layers=layers, head=nn.Linear(8, 2))


def advice(*arguments, **named):
    lines = tailfuse.explain(*arguments, **named).summary.splitlines()
    return [line.removeprefix("to change: ") for line in lines if line.startswith("to change: ")]


@torch.no_grad()
def test_the_report_starts_with_a_summary_and_names_modules():
    report = tailfuse.explain(stack(), X, options=FROZEN)
    summary, fallbacks, regions = str(report).split("\n\n")
    assert summary == report.summary
    assert summary.splitlines() == [
        "fused: 7 ops in 4 regions, with 4 convolutions or linear layers (layers.0.fc to head)",
        "falls back: 6 ops",
        "  aten.logcumsumexp.default: the engine has no such op (3 times, in layers.*.scan)",
        "  aten.erfc.default: the engine has no such op (3 times, in layers.*)",
        "to change: nothing",
    ]
    assert len(fallbacks.splitlines()) == 2
    assert report.fallback_ops == ["aten.logcumsumexp.default", "aten.erfc.default"] * 3
    assert "region 2: layers.1.fc to layers.1\n  as region 1\n" in regions
    assert "region 4: head\n" in regions


def test_names_are_whole_after_graph_breaks():
    text = str(tailfuse.explain(stack(breaks=True), X))
    assert (
        "aten.logcumsumexp.default: the engine has no such op (3 times, in layers.*.scan)" in text
    )
    assert "aten.erfc.default: the engine has no such op (3 times, in layers.*)" in text
    titles = re.findall(r"^region \d+: (\S+)", text, re.M)
    assert titles == [*(f"layers.{i}{end}" for i in range(3) for end in (".fc", "")), "head"]
    assert re.search(r"graph break, so avoid the one at test_explain.py:\d+ \(.+\)", text)


def test_a_module_that_reads_the_weights_of_another_keeps_its_name():
    inner = model_of(lambda m, x: m.scan(x * m.fc.bias).erfc(), fc=nn.Linear(8, 8), scan=Scan())
    summary = tailfuse.explain(nn.Sequential(inner), X).summary
    assert "no such op (in 0.scan)" in summary
    assert "aten.erfc.default: the engine has no such op (in 0)" in summary
    assert "aten.erfc.default: the engine has no such op\n" in tailfuse.explain(inner, X).summary


def test_the_summary_has_ten_lines_at_most_and_ranks_by_data():
    def forward(m, x, y, z):
        for op in (torch.sinh, torch.cosh, torch.asinh, torch.erfc, torch.lgamma, torch.log10):
            y = op(y)
        x = m.net(x)
        torch._dynamo.graph_break()
        return x.logcumsumexp(0), y, z * 2

    model = model_of(forward, net=nn.Sequential(nn.Linear(8, 8), nn.Dropout())).train()
    lines = tailfuse.explain(model, X, torch.ones(2), torch.ones(2).double()).summary.splitlines()
    assert len(lines) == 10
    assert lines[1].startswith("falls back: 8 ops of 8 kinds")
    assert lines[2].startswith("  aten.logcumsumexp")
    assert sum(line.startswith("to change") for line in lines) == 5


def test_advice_is_given_only_where_it_applies():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    mode, freeze, gradients = advice(model, X)
    assert "model.eval(), as 1 is in training mode" in mode
    assert '{"freeze": True}' in freeze
    assert "torch.no_grad()" in gradients
    assert advice(model.eval(), X) == [freeze, gradients]
    assert advice(model, X, options=FROZEN) == [gradients]
    assert advice(torch.tanh, X) == ["nothing"]
    with torch.no_grad():
        assert advice(model, X) == [freeze]
        assert advice(model, X, options=FROZEN) == ["nothing"]
        with torch.autocast("cpu"):
            assert advice(model[0], X) == [freeze]
        assert advice(model[0].double(), X.double()) == [
            "call .float() on the model and its inputs, as float64 leaves 1 op to PyTorch"
        ]


@torch.no_grad()
def test_the_layers_inside_a_fast_path_count():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    summary = tailfuse.explain(layer, X[None]).summary
    assert "with 4 convolutions or linear layers" in summary
    assert '{"freeze": True}' in summary


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.scan = Scan()

    def forward(self, *, model, inputs, options=False):
        return self.scan(model + inputs) if options else model + inputs


def test_keyword_inputs():
    assert tailfuse.explain(Keywords(), model=X, inputs=X, options=FROZEN).fallback_ops == []
    with_options = functools.partial(Keywords(), options=True)
    report = tailfuse.explain(with_options, model=X, inputs=X)
    assert "aten.logcumsumexp.default: the engine has no such op (in scan)" in report.summary
    assert tailfuse.explain(model=Scan(), x=X).fallback_ops == ["aten.logcumsumexp.default"]
    assert tailfuse.profile(Keywords(), model=X, inputs=X).rows
    with pytest.raises(tailfuse.Error, match="must be a module or a function, not Tensor"):
        tailfuse.explain(X)
