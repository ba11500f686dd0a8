"""The scripts that CI relies on fail when they should."""

import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


def test_include_check_names_each_include_against_the_direction(tmp_path):
    files = {
        "include/tailfuse/program.h": "",
        "src/base/pool.h": '#include "tailfuse/program.h"',
        "src/cpu/tile.h": '#include <vector>\n#include "base/pool.h"\n#include "../cuda/module.h"',
        "src/cpu/contraction/new/method.h": '#include "cpu/contraction/new/method.h"',
        "src/cpu/runner.h": '#include "cpu/contraction/new/method.h"',
        "src/cuda/module.h": "#include <cpu/tile.h>",
        "src/extra/new.h": "",
        "python/bindings.cpp": '#include "base/pool.h"',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    command = [sys.executable, ROOT / "scripts/check_includes.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        "python/bindings.cpp:1: python may not include base/pool.h",
        "src/base/pool.h:1: src/base may not include tailfuse/program.h",
        "src/cpu/runner.h:1: cpu/contraction/new/method.h belongs to an algorithm",
        "src/cpu/tile.h:3: src/cpu may not include ../cuda/module.h",
        "src/cuda/module.h:1: src/cuda may not include cpu/tile.h",
        "src/extra/new.h: its folder has no row in docs/architecture.md",
    ]


@pytest.mark.parametrize(
    ("function", "inside", "complaint"),
    [
        ("avx2::multiply_chunks<6, 2>", "vbroadcastss (%rax),%ymm3", None),
        ("avx2::multiply_chunks<6, 2>", "vmovaps %ymm0,0x68(%rsp)", "multiply_chunks<6, 2>"),
        ("avx512::dot_streamed<4>", "vmovaps %zmm31,-0x40(%rbp)", "dot_streamed<4>"),
        ("avx2::renamed", "nop", "no micro-kernel's loop"),
    ],
)
def test_spill_check_looks_only_inside_the_loop(function, inside, complaint):
    listing = (
        f"0000000000000000 <void tailfuse::cpu::{function}()>:\n"
        "   0:\tvmovaps %ymm1,0x20(%rsp)\n"
        "   8:\tvfmadd231ps %ymm2,%ymm3,%ymm0\n"
        f"  10:\t{inside}\n"
        "  18:\tjne    8 <f+0x8>\n"
    )
    command = [sys.executable, ROOT / "scripts/check_spills.py"]
    done = subprocess.run(command, input=listing, capture_output=True, text=True)
    assert done.returncode == (1 if complaint else 0)
    assert complaint in done.stderr if complaint else not done.stderr


@pytest.mark.parametrize(
    ("command", "filler", "status", "output"),
    [
        ("sleep 0.1; echo first", "echo second", 0, "first\nsecond\n"),
        ("true", "echo broken; exit 3", 3, "broken\n"),
        ("exit 4", "sleep 600", 4, ""),
    ],
)
def test_overlap_fails_if_either_command_does(command, filler, status, output):
    done = subprocess.run(
        [ROOT / "scripts/overlap", command, filler], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (status, output)
