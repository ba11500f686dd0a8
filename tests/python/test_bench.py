"""`tailfuse bench`: the protocol, the contenders and the records that it writes."""

import dataclasses
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from gpu_tools import emulation
from tailfuse import Error, Program
from tailfuse.bench import answers, contenders, devices, jobs, manifests, problems, sizing, timing
from tailfuse.bench import model_file as files
from tailfuse.bench.launcher import Failure, Launcher
from tailfuse.bench.protocol import Protocol
from tailfuse.cli import main
from tailfuse.records import digests, published

GRAPH = """x = input f32[4, 16]
w = param f32[8, 16]
b = param f32[8]
c = linear(x, w, b)
y = relu(c)
return y
"""
PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(16, features)
        self.dropout = nn.Dropout(0.3)

    def forward(self, x):
        return self.dropout(torch.relu(self.linear(x)))

batch_size = 2**30

def get_inputs():
    return [torch.rand(batch_size, 16)]

def get_init_inputs():
    return [8]
"""
CANDIDATE = """
import os, signal
import torch
from torch import nn

class ModelNew(nn.Module):
    def __init__(self, features=8):
        super().__init__()
        self.linear = nn.Linear(16, features)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        y = self.linear(x).clamp(min=0)
        {}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices.Device, "limits", lambda _: devices.Limits(1e11, 1e10))
    Path("net.tfg").write_text(GRAPH)
    Path("problem.py").write_text(PROBLEM)


@pytest.fixture
def here(monkeypatch):
    """Jobs run in this process, where they start at once and see patches. Lists the contenders."""
    ran = []

    def run(_, function, *arguments, **__):
        if function is jobs.contend:
            ran.append(arguments[1].name)
        return function(*arguments)

    monkeypatch.setattr(Launcher, "run", run)
    return ran


def bench(capsys, *words, status=0):
    assert main(["bench", "--json", "--trials", "3", *words]) == status
    return json.loads(capsys.readouterr().out)["problems"]


def candidate(name, line):
    Path(name).write_text(CANDIDATE.format(line))
    return name


def statuses(result):
    return {run["contender"]: run["status"] for run in result["runs"]}


def test_the_five_are_checked_and_timed_in_little_workspace(capsys, here):
    results = bench(capsys, "--batch", "1")
    assert [result["problem"] for result in results] == ["3", "5", "82", "94", "100"]
    for result in results:
        (run,) = result["runs"]
        assert (result["batch"], len(run["seconds"])) == (1, 3)
        assert 0 < run["error"] < 1
        assert 0 < result["workspace_bytes"] < 64e6
        assert run["gflops"] == pytest.approx(result["gflop"] / run["mean_seconds"])
        assert run["mean_seconds"] == pytest.approx(statistics.mean(run["seconds"]), abs=1e-9)
        assert run["deviation_seconds"] == pytest.approx(np.std(run["seconds"]), abs=1e-9)


@pytest.mark.slow
def test_every_peer_runs_in_a_process_and_is_recorded(capsys):
    others = [name for name, (peer, *_) in contenders.PEERS.items() if not peer.is_ours]
    flags = ["--against", ",".join(others), "--freeze"]
    (result,) = bench(capsys, "net.tfg", *flags, "--record", "out.json", "--report", "out.html")
    peers = ("eager", "inductor", "inductor-frozen", "onnxruntime", "openvino")
    assert statuses(result) == dict.fromkeys(("tailfuse", "tailfuse-frozen", *peers), "passed")
    ours, _, *others = result["runs"]
    fastest = min(run["mean_seconds"] for run in others)
    assert ours["speedup"] == pytest.approx(fastest / ours["mean_seconds"])
    assert all(run["first_call_seconds"] > 0 for run in result["runs"])
    assert all(0 < run["peak_memory_bytes"] < 1e9 for run in result["runs"])

    assert main(["records", "verify", "out.json"]) == 0
    assert capsys.readouterr().out == "out.json: ok, 7 runs\n"
    record = json.loads(Path("out.json").read_text())
    assert all(record[name] for name in ("projects", "operations", "workloads", "implementations"))
    specs = [entry["run"]["spec"] for entry in record["runs"]]
    assert len({spec["implementationDigest"] for spec in specs}) == 7
    assert (
        len({(x["workloadDigest"], x["protocolDigest"], x["environmentDigest"]) for x in specs})
        == 1
    )
    software = record["runs"][0]["environment"]["spec"]["software"]
    assert torch.__version__.startswith(software["framework"]["version"])
    assert Path("out.html").read_text().count("<svg") == 2


def test_a_crash_is_a_row_and_the_run_goes_on(capsys):
    crash = candidate("crash.py", "os.kill(os.getpid(), signal.SIGSEGV)")
    (result,) = bench(capsys, "net.tfg", "--against", f"{crash},eager", "--record", "out.json")
    assert statuses(result) == {"tailfuse": "passed", crash: "runtime_error", "eager": "passed"}
    assert "SIGSEGV" in result["runs"][1]["failure"]
    assert main(["records", "verify", "out.json"]) == 0


@pytest.mark.parametrize("fork", [False, True])
def test_however_a_job_ends_the_next_one_runs(fork):
    endings = [
        ((signal.raise_signal, signal.SIGKILL), "resource_exceeded", "SIGKILL"),
        ((bytearray, 1 << 60), "resource_exceeded", "MemoryError"),
        ((os._exit, 0), "runtime_error", "exited with 0"),
        ((sys.exit, "no licence"), "runtime_error", "no licence"),
        ((signal.pause,), "timeout", "still running after 1 s"),
    ]
    with Launcher(timeout=1) as launcher:
        for job, status, cause in endings:
            with pytest.raises(Failure, match=cause) as caught:
                launcher.run(*job, fork=fork)
            assert caught.value.status == status
        assert launcher.run(print, "a job may print", fork=fork) is None
        assert launcher.run(os.getpid, fork=fork) != os.getpid()


def test_only_a_right_candidate_is_timed(capsys, here):
    cases = {
        "return y": "passed",
        "return y + 3e-4": "incorrect_numerical",
        "return y * float('nan')": "incorrect_numerical",
        "return y if self.calls < 5 else y + 1": "incorrect_numerical",
        "return self.__dict__.setdefault('first', y)": "incorrect_numerical",
        "return y[:1]": "incorrect_shape",
        "return None": "incorrect_shape",
        "return y.double()": "incorrect_dtype",
        "return torch.empty(2**58)": "resource_exceeded",
        "raise ValueError('\\x1b[2J in /home/me/x.py')": "runtime_error",
    }
    names = [candidate(f"new{i}.py", line) for i, line in enumerate(cases)]
    (result,) = bench(capsys, "net.tfg", "--against", ",".join(names), "--record", "out.json")
    for run, status in zip(result["runs"][1:], cases.values(), strict=True):
        assert run["status"] == status
        assert bool(run["seconds"]) == bool(run["speedup"]) == (status == "passed")
    assert result["runs"][-1]["failure"] == r"ValueError: \x1b[2J in x.py"
    assert main(["records", "compare", "out.json"]) == 0
    shown = capsys.readouterr()
    assert (shown.out.count("is not ranked"), shown.err) == (len(cases) - 1, "")


def test_peak_memory_is_the_contenders_own(capsys, here):
    greedy = candidate("greedy.py", "return y + 0 * torch.ones(50_000_000)[0]")
    (result,) = bench(capsys, "net.tfg", "--against", f"{greedy},eager", "--trials", "1")
    _, large, small = (run["peak_memory_bytes"] for run in result["runs"])
    assert small < 100e6 < large


def test_a_wrong_result_of_our_own_fails_the_command(capsys, monkeypatch, here):
    monkeypatch.setattr(Program, "__call__", lambda *_: np.full((4, 8), 9, np.float32))
    assert main(["bench", "net.tfg", "--against", "eager", "--trials", "2"]) == 1
    shown = capsys.readouterr().out
    assert "tailfuse is not ranked: wrong result on input 1 of 5" in shown
    assert "Geometric mean" not in shown


def test_a_kernelbench_file_is_a_problem_and_brings_its_candidate(capsys, here):
    Path("problem.py").write_text(PROBLEM + "class ModelNew(Model): pass\n")
    wrong = candidate("wrong.py", "return y")  # It has no dropout.
    flags = ["--batch", "4", "--against", f"eager,{wrong}", "--record", "out.json"]
    (result,) = bench(capsys, "problem.py", *flags)
    passed = dict.fromkeys(("tailfuse", "eager", "ModelNew"), "passed")
    assert statuses(result) == passed | {wrong: "incorrect_numerical"}
    assert (result["batch"], result["checked_elements"]) == (4, 5 * 4 * 8)
    assert result["gflop"] == pytest.approx(2 * 4 * 16 * 8 / 1e9)
    assert result["runs"][0]["remark"] is None
    assert main(["records", "verify", "out.json"]) == 0


def test_what_is_left_to_pytorch_is_said(capsys, here):
    Path("problem.py").write_text(PROBLEM.replace("self.linear(x))", "self.linear(x)).sort()[0]"))
    (result,) = bench(capsys, "problem.py", "--batch", "4")
    assert "left to PyTorch: aten.sort" in result["runs"][0]["remark"]


def test_explain_takes_a_file_whose_inputs_would_not_fit(capsys, monkeypatch):
    monkeypatch.setattr(problems, "available_bytes", lambda: (1 << 30) + (1 << 20))
    assert main(["explain", "problem.py"]) == 0
    shown = capsys.readouterr()
    assert f"memory is short, so the batch is 2048, not {2**30}" in shown.err
    assert "inputs: fp32[2048, 16]" in shown.out
    assert "stage 1" in shown.out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def get_inputs", "def other", "problem.py does not define get_inputs"),
        ("import torch\n", "import absent_module\n", "loading it raised ModuleNotFoundError"),
        ("import torch\n", "import torch(\n", "loading it raised SyntaxError"),
        ("return [8]", "raise SystemExit(3)", "get_init_inputs() raised SystemExit"),
        ("return [8]", "return []", "Model() raised TypeError"),
        ("[torch.rand(batch_size, 16)]", "torch.rand(3)", "must return a list that holds a tensor"),
        ("batch_size, 16", "batch_size, 15", "Model fails on inputs [[4, 15]]"),
        ("batch_size, 16", "2, 16", "the batch cannot be 4: get_inputs() gives 2"),
    ],
)
def test_a_bad_file_names_the_cause(old, new, message, capsys):
    Path("problem.py").write_text(PROBLEM.replace(old, new))
    assert main(["explain", "problem.py", "--batch", "4"]) == 1
    assert message in capsys.readouterr().err


def test_a_file_without_batch_size_is_cut_to_the_batch():
    Path("problem.py").write_text(PROBLEM.replace("batch_size, 16", "9, 16"))
    file = files.ModelFile("problem.py")
    (whole,) = file.inputs()
    file.set_batch(4)
    assert torch.equal(file.inputs()[0], whole[:4])


@pytest.mark.parametrize("transposed", [False, True])
def test_five_large_answers_cover_every_position(transposed, monkeypatch, tmp_path):
    monkeypatch.setattr(answers, "_MOST_WHOLE_BYTES", 8)
    monkeypatch.setattr(answers, "_CHUNK", 2)
    y = torch.rand(7, 5).T if transposed else torch.rand(5, 7)
    stored = [answers.Stored.of(y, tmp_path, trial) for trial in range(5)]
    for position in range(y.numel()):
        wrong, errors = y.contiguous().clone(), answers.Errors()
        wrong.view(-1)[position] += 1
        for answer in stored:
            answer.judge(wrong, errors)
        assert (errors.checked, errors.matched, errors.absolute) == (35, 34, pytest.approx(1))


@pytest.mark.parametrize(
    ("protocol", "nanoseconds", "trials"),
    [
        (Protocol(), 1e3, 100),
        (Protocol(), 1e8, 20),
        (Protocol(), 1e10, 3),
        (Protocol(trials=7), 1e10, 7),
        (Protocol("cuda"), 1e10, 100),
    ],
)
def test_trials_stop_at_the_budget_and_the_first_is_dropped(protocol, nanoseconds, trials):
    device = mock.Mock(**{"time.side_effect": [1, *[nanoseconds] * 100]})
    assert timing.time_calls(lambda: None, device, protocol) == [nanoseconds] * trials


def test_large_weights_do_not_count_as_intermediates():
    problem = sizing.describe_graph("56", 4)
    assert problem.source_bytes > 4 << 30
    assert problem.bytes_needed(torch_copies=2) < 10 << 30


def test_memory_and_the_work_budget_shrink_the_batch(capsys, monkeypatch, here):
    (whole,), (small,) = bench(capsys, "net.tfg"), bench(capsys, "net.tfg", "--gflop", "1e-9")
    assert small["reduced"] == "the budget is 1e-09 GFLOP, so the batch is 2, not 4"
    assert small["workload_digest"] != whole["workload_digest"]
    monkeypatch.setattr(problems, "available_bytes", lambda: 200 << 20)
    assert main(["bench", "82", "--trials", "1"]) == 0
    shown = capsys.readouterr()
    assert "82: memory is short, so the batch is 16, not 128" in shown.err
    assert "GFLOP/s" in shown.out
    large, fitting = bench(capsys, "94", "net.tfg", status=1)
    assert "does not fit in memory" in large["runs"][0]["failure"]
    assert statuses(fitting) == {"tailfuse": "passed"}


@pytest.mark.parametrize("known", published.problems(), ids=lambda known: known.number)
def test_a_published_workload_is_reused_at_its_own_size_only(known):
    def setup(problem):
        environment = {"hardware": {"architecture": "x86_64", "product": "any"}}
        return manifests.setup(problem, contenders.TAILFUSE, Protocol(), environment)

    whole, small = (sizing.describe_graph(known.number, batch) for batch in (None, 2))
    assert (setup(whole).operation, setup(whole).workload) == (known.operation, known.workload)
    assert setup(small).operation == known.operation
    assert digests.digest(setup(small).workload) not in published.catalogue()
    assert setup(small).workload["spec"]["tensors"]["input_1"]["shape"][0] == 2
    other = dataclasses.replace(whole, name=f"{known.number}.tfg")
    assert digests.digest(setup(other).operation) not in published.catalogue()


def test_all_is_every_built_in_problem_and_resumes(capsys, monkeypatch, tmp_path, here):
    (tmp_path / "problems").mkdir()
    for number in (1, 2, 10):
        (tmp_path / f"problems/{number}.tfg").write_text(GRAPH.replace("16", str(number)))
    monkeypatch.setattr(problems, "_BUILT_IN", tmp_path / "problems")
    times = [[5, 6, 7], KeyboardInterrupt, Failure("timeout", "slow"), [8, 9, 10], [1, 2, 3]]
    monkeypatch.setattr(timing, "time_calls", mock.Mock(side_effect=times))
    command = ("all", "--record", "out.json")

    assert [result["problem"] for result in bench(capsys, *command, status=130)] == ["1"]
    assert len(bench(capsys, *command, status=1)) == 3
    runs = [result["runs"][0] for result in bench(capsys, *command)]
    assert [run["resumed"] for run in runs] == [True, False, True]
    assert [run["seconds"][0] for run in runs] == [5e-9, 1e-9, 8e-9]
    assert main(["records", "verify", "out.json"]) == 0
    assert "ok, 3 runs" in capsys.readouterr().out


def test_a_record_is_never_lost(capsys, monkeypatch, here):
    Path("notes.json").write_text('{"mine": 1}')
    assert main(["bench", "net.tfg", "--record", "notes.json"]) == 1
    assert (Path("notes.json").read_text(), here) == ('{"mine": 1}', [])

    bench(capsys, "net.tfg", "--record", "out.json")
    bench(capsys, "net.tfg", "--record", "out.json", "--batch", "2")
    before = Path("out.json").read_text()
    assert len(json.loads(before)["runs"]) == 2
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(28, "No space left")))
    assert main(["bench", "net.tfg", "--record", "out.json", "--batch", "3"]) == 1
    assert "out.json: cannot be written: No space left" in capsys.readouterr().err
    assert (Path("out.json").read_text(), list(Path().glob(".*"))) == (before, [])


def test_a_graph_needs_neither_pytorch_nor_the_libraries_of_records():
    for name in ("torch", "matplotlib", "jsonschema", "ruamel"):
        Path(f"{name}.py").write_text("raise SystemExit(f'{__name__} was imported')")
    environment = os.environ | {"PYTHONPATH": os.getcwd()}
    command = [sys.executable, "-m", "tailfuse", "bench", "net.tfg"]
    subprocess.run(command, env=environment, check=True, capture_output=True)


class TestCuda:
    """PyTorch has no GPU to offer here, so `torch.cuda` is a stand-in that logs its calls."""

    @pytest.fixture
    def log(self, monkeypatch, tmp_path):
        log = []

        class Event:
            def __init__(self, *, enable_timing):
                assert enable_timing

            def record(self):
                log.append("record")
                self.at = time.perf_counter()

            def elapsed_time(self, end):
                assert log[-1] == "synchronize"
                assert self.at < end.at
                return 1.5

        card = mock.Mock(major=9, minor=0, total_memory=80 << 30)
        card.name = "NVIDIA H100 PCIe"
        stand_in = mock.Mock(Event=Event)
        stand_in.synchronize = lambda: log.append("synchronize")
        stand_in.empty_cache = lambda: log.append("release")
        stand_in.max_memory_allocated = lambda: 300 << 20 if "fill" in log else 10 << 20
        stand_in.mem_get_info = lambda: (70 << 30, 80 << 30)

        def flush(size, **_):
            assert size == 256 << 20
            return mock.Mock(fill_=lambda _: log.append("fill"))

        real = devices.Gpu.__init__

        def start(self, protocol):
            with mock.patch.object(torch.cuda, "is_available", return_value=True):
                real(self, protocol)
            self._torch = mock.Mock(cuda=stand_in, empty=flush, rand=torch.rand)

        monkeypatch.setattr(devices.Gpu, "__init__", start)
        monkeypatch.setattr(devices.Gpu, "place", "cpu")
        monkeypatch.setattr(devices, "_MATRIX", 64)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91000)
        monkeypatch.setenv("TAILFUSE_CACHE_DIR", str(tmp_path / "kernels"))
        return log

    def test_each_trial_flushes_and_is_bracketed_by_events(self, log):
        protocol = Protocol("cuda")
        device = devices.open_device(protocol)
        times = timing.time_calls(lambda: log.append("call"), device, protocol)
        trial = ["synchronize", "fill", "record", "call", "record", "synchronize"]
        assert log == ["call", "synchronize"] * 3 + ["release"] + trial * 101
        assert (times, device.peak_bytes()) == ([1_500_000] * 100, 44 << 20)

    def test_the_emulated_kernels_are_checked_timed_and_recorded(self, log, capsys, here):
        flags = ["--device", "cuda", "--against", "eager", "--record", "out.json"]
        with emulation.gpu(), emulation.cpu_tensors_as_cuda():
            before = emulation.launches("tailfuse_linear")
            (result,) = bench(capsys, "net.tfg", *flags)
            assert emulation.launches("tailfuse_linear") - before >= 5 + 3 + 1 + 3
        assert statuses(result) == {"tailfuse": "passed", "eager": "passed"}
        assert main(["records", "verify", "out.json"]) == 0
        entry = json.loads(Path("out.json").read_text())["runs"][0]
        method, card = entry["protocol"]["spec"], entry["environment"]["spec"]["hardware"]
        assert method["measurement"]["timer"] == "cuda_events"
        assert method["measurement"]["warmupIterations"] == 8
        assert "256 MiB" in method["comparability"]["notes"]
        assert (card["architecture"], card["formFactor"]) == ("sm_90", "PCIe")

    def test_precision_sets_the_flags_that_the_backend_follows(self):
        code = """
import torch
from tailfuse.bench import devices, protocol
from tailfuse.torch import gpu
torch.cuda.is_available = lambda: True
for precision, flags in {None: (1, 0), "fp32": (0, 0), "tf32": (1, 1)}.items():
    devices.open_device(protocol.Protocol("cuda", precision))
    assert (gpu.rounds_convolutions(), gpu.rounds_linear()) == flags, precision
"""
        subprocess.run([sys.executable, "-c", code], check=True)

    def test_nothing_starts_cuda_before_the_workers_are_forked(self):
        code = """
import importlib, os, torch
torch.cuda.is_available = torch.cuda.init = lambda: os._exit(1)
from tailfuse.bench import contenders, measure
for name in measure.preloads(contenders.parse(["eager", "inductor"], "cuda"), ["a.py"], "cuda"):
    importlib.import_module(name)
"""
        subprocess.run([sys.executable, "-c", code], check=True)

    def test_a_missing_gpu_is_named(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        with pytest.raises(Error, match="needs a GPU, and PyTorch finds none"):
            devices.open_device(Protocol("cuda"))
