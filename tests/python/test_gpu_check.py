"""The tools that spend a GPU's time, or count what it would do, without one."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT

from gpu_tools import budget, check, jobs, machine_code, probes
from tailfuse import _core


def rehearse(tmp_path, steps, problems):
    flags = ["--rehearse", "--installed", "--output", str(tmp_path)]
    status = check.main([*flags, "--steps", *steps, "--problems", *problems])
    (path,) = tmp_path.glob("*.json")
    return status, json.loads(path.read_text())


def test_a_probe_tells_a_single_wrong_bit():
    expected = np.linspace(1, 2, 8, dtype=np.float32)
    got = expected.copy()
    got.view(np.int32)[3] += 1
    assert probes.differences("mma", got, expected) == 1
    assert probes.differences("approximate_arithmetic", got, expected) == 0


def test_the_limits_add_up_to_no_more_than_the_cap():
    total = sum(check.seconds_of(name, check.PROBLEMS) for name in check.STEPS)
    assert total <= check.TOTAL_SECONDS


def test_hangs_cannot_take_a_later_steps_time_or_pass_the_cap(tmp_path, monkeypatch):
    now, granted = [0.0], []
    device = {"architecture": "sm_90a", "source_hash": "0"}

    def run(command, environment, seconds):
        hangs = "headline" in command or "inductor" in command
        now[0] += seconds if hangs else 0
        granted.append((next((name for name in check.STEPS if name in command), "build"), seconds))
        return {"status": "timed out" if hangs else "ok", "seconds": 0, "findings": [device]}

    monkeypatch.setattr(check.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(jobs, "run", run)
    monkeypatch.setattr(jobs, "show", lambda *_: None)
    assert check.main(["--output", str(tmp_path)]) == 1
    assert all(seconds >= check.STEPS[name].seconds for name, seconds in granted)
    assert now[0] + granted[-1][1] <= check.TOTAL_SECONDS
    assert granted[2] == ("headline", 3 * check.STEPS["headline"].seconds)


@pytest.mark.slow
def test_a_short_rehearsal_follows_eagers_rounding_and_records_no_pass(tmp_path):
    status, record = rehearse(tmp_path, ["headline", "wrappers"], ["82"])
    assert (status, record["emulated"], record["passed"]) == (0, True, False)
    assert record["source_hash"] == _core.cuda_source_hash()
    eager, ours, _, _, narrow = record["steps"]["headline 82"]["findings"]
    assert eager["rounding"] == "away"
    assert ours["error"] < 0.05  # With ties to even it would be several times that.
    assert 0 < narrow["error"] <= 1
    wrappers = record["steps"]["wrappers card"]
    assert wrappers["nvrtc_seconds"] > 0
    assert len(wrappers["findings"]) == len(np.load(tmp_path / "probes-card.npz")) == 9


@pytest.mark.parametrize(("trouble", "status"), [("FAULT", "failed"), ("HANG", "timed out")])
def test_a_bad_kernel_is_named_and_costs_no_other_result(tmp_path, monkeypatch, trouble, status):
    monkeypatch.setenv(f"TAILFUSE_EMULATOR_{trouble}", "tailfuse_linear")
    monkeypatch.setattr(check, "_REHEARSAL_PATIENCE", 1)
    monkeypatch.setitem(check.STEPS, "device", check.Step(120, needed=True, compiles=False))
    monkeypatch.setitem(check.STEPS, "sanitizer", check.Step(20, False, True, compiles=False))
    exit_status, record = rehearse(tmp_path, ["sanitizer"], ["94", "82"])
    bad, good = record["steps"]["sanitizer 94"], record["steps"]["sanitizer 82"]
    assert (exit_status, bad["status"], good["status"]) == (1, status, "ok")
    assert bad["last_launch"].startswith("tailfuse_linear: ")


def test_a_killed_process_leaves_its_findings_and_both_ends_of_its_log():
    script = """if True:
        import os, signal
        open(os.environ["FINDINGS"], "w").write('{"ms": 1}\\n{"ms"')
        print("first error", *["filler\\n"] * 5000, "last words", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)"""
    record = jobs.run([sys.executable, "-c", script], {}, 60)
    assert (record["status"], record["findings"]) == ("failed", [{"ms": 1}])
    assert record["log"].startswith("first error")
    assert record["log"].endswith("last words")
    assert len(record["log"]) < 9000


def test_a_pass_needs_agreement_with_eager_but_not_inductors_times():
    titles = (
        " ".join([name, *own])
        for name in check.STEPS
        for own in check.processes(name, check.PROBLEMS)
    )
    records = {title: {"status": "ok"} for title in titles}
    assert check.has_passed(records | {"inductor 3 5 82 94 100": {"status": "timed out"}})
    assert not check.has_passed(records | {"headline 82": {"status": "timed out"}})
    assert not check.has_passed(records | {"sanitizer 3": {"status": "failed"}})


def test_only_a_real_pass_of_this_source_turns_the_first_use_check_off(tmp_path):
    (tmp_path / "src").symlink_to(ROOT / "src")
    (tmp_path / "gpu-results").mkdir()
    good = {"format_version": check.FORMAT_VERSION, "source_hash": _core.cuda_source_hash()}
    flaws = [{}, {"passed": False}, {"emulated": True}, {"source_hash": "0"}, {"format_version": 9}]
    for i, flaw in enumerate(flaws):
        record = good | {"passed": True, "emulated": False, "architecture": f"gpu_{i}"} | flaw
        (tmp_path / f"gpu-results/{i}.json").write_text(json.dumps(record))
    output = tmp_path / "embedded.cpp"
    script = ROOT / "cmake/embed.cmake"
    subprocess.run(["cmake", f"-DROOT={tmp_path}", f"-DOUTPUT={output}", "-P", script], check=True)
    assert [i for i in range(len(flaws)) if f'"gpu_{i}"' in output.read_text()] == [0]


def test_instructions_are_counted_along_the_longest_usual_way():
    code = """
        @P0 BRA `(.L_x_5)|USETMAXREG.TRY_ALLOC|.L_x_0|NOP
        .L_x_1|HGMMA.64x96x16.F32|UMOV|@P1 BRA `(.L_x_1)
        @P2 BRA `(.L_x_2)|PMTRIG 0x1|FMUL|FMUL|FMUL|FMUL
        .L_x_2|@P3 BRA `(.L_x_3)|FADD|STG
        .L_x_3|@P4 BRA `(.L_x_0)|EXIT
        .L_x_5|USETMAXREG.DEALLOC|.L_x_6|LDG|F2FP|STS|@P0 BRA `(.L_x_6)|EXIT"""
    lines = [part for line in code.split("\n") for part in line.strip().split("|") if part]
    listing = "\n".join(f"{x}:" if x.startswith(".L") else f"  /*00a0*/  {x} ;" for x in lines)
    counts = machine_code.count_tile(f"\n.text.k:\n{listing}", "k", machine_code.Trips(5, 1))
    assert counts == {"cycles": 5 * 48, "products": 5 * 3, "tail": 6, "loader": 5 * 4 / 4}


def test_a_count_above_the_committed_one_or_the_budget_fails():
    committed = json.loads(budget.COMMITTED.read_text())["problems"]
    assert budget.excesses(committed, committed) == []
    grown = {"3": committed["3"] | {"tail": committed["3"]["tail"] + 1}}
    assert len(budget.excesses(grown, committed)) == 1
    over = {"100": committed["100"] | {"slots": 1401, "sectors": 1.051}}
    assert len(budget.excesses(over, over)) == 2
