"""Records to test with, and ways to damage them."""

import copy
import io
import json
import re
from pathlib import Path

from ruamel.yaml import YAML

from tailfuse.bench import contenders, jobs, manifests, sizing
from tailfuse.bench.answers import Errors
from tailfuse.bench.devices import Limits
from tailfuse.bench.protocol import Protocol
from tailfuse.cli import main
from tailfuse.records.bundle import Bundle

RUN = "runs[0].run.spec"
LATENCY = f"{RUN}.timing.latencyNs"
OTHER = "sha256:" + "0" * 64
ENTRANTS = {x.name: x for each in contenders.PEERS.values() for x in each}
TIMES = {
    "tailfuse": [1000, 1010, 990, 1000],
    "eager": [3000, 3300, 2700, 3000],
    "inductor": [2900, 3100, 2950, 2850],
    "openvino": [],
}


def record(path, times=TIMES, batch=None, product="Made-up CPU"):
    """The times are in microseconds. A contender without any gave a wrong result."""
    problem, bundle = sizing.describe_graph("82", batch), Bundle(Path(path))
    hardware = {"vendor": "none", "product": product, "architecture": "x86_64"}
    for name, microseconds in times.items():
        who = ENTRANTS.get(name, contenders.TAILFUSE)
        setup = manifests.setup(problem, who, Protocol(), {"hardware": hardware, "software": {}})
        outcome = jobs.Outcome("incorrect_numerical", ["wrong"], Errors(9, 1, 1, 10, 5))
        if microseconds:
            errors = Errors(0.1, 1e-05, 1e-07, 10, 10)
            outcome = jobs.Outcome("passed", [], errors, [1000 * t for t in microseconds], 10**7)
        bundle.add(setup, manifests.run(setup, problem, who, outcome, Limits(1e14, 1e12)))
    return json.loads(Path(path).read_text())


def records(capsys, *words, status=0):
    assert main(["records", *map(str, words)]) == status
    return "".join(capsys.readouterr())


def edit(data, field, value):
    """A copy with one field set, or with None, removed."""
    node = data = copy.deepcopy(data)
    *path, last = (int(x) if x.isdigit() else x for x in re.findall(r"\w+", field))
    for key in path:
        node = node[key]
    if value is None:
        del node[last]
    else:
        node[last] = value
    Path("edited.json").write_text(json.dumps(data))
    return data


def to_yaml(data):
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.dump(data, text := io.StringIO())
    return text.getvalue()


def page(text, digest):
    return f"Run 1 · KernelIndex\n{digest[:30]}…\nCanonical manifest\n{text}Cite this record\n"
