"""Importing this does the part of inductor's start-up that is the same for every model."""

import contextlib

import torch._inductor.compile_fx
import torch._inductor.cpu_vec_isa

# It compiles and runs test programs. Without a compiler, the first call says so.
with contextlib.suppress(Exception):
    torch._inductor.cpu_vec_isa.pick_vec_isa()
