"""Graphs that reach what the five do not: a recorded pass vouches for all of the kernel source."""

import re

from gpu_tools import ROOT
from tailfuse import _core

_TEXTS = {
    "streamed_group_norm": """
        x = input f32[2, 320, 18, 30]
        w = param f32[96, 320, 3, 3]
        y = conv(x, w, stride=2, padding=1)
        n = group_norm(y, groups=4)
        p = max_pool(n, window=[3, 3], stride=2, padding=1)
        return p""",
    "dilated_batch_norm": """
        x = input f32[3, 5, 9, 12, 45]
        w = param f32[70, 5, 2, 3, 3]
        y = conv(x, w, dilation=2, padding=1)
        a = avg_pool(y, window=[1, 2, 4])
        n = batch_norm(a)
        s = softmax(n, axes=1)
        return s""",
    "transposed_row_softmax": """
        x = input f32[4, 24, 33]
        w = param f32[24, 17, 5]
        y = conv_transpose(x, w, stride=3)
        e = silu(y)
        s = log_softmax(e)
        return s""",
    "linear_logsumexp": """
        x = input f32[270, 2500]
        w = param f32[300, 2500]
        y = linear(x, w)
        g = gelu_tanh(y)
        t = logsumexp(g, axes=[1])
        return t""",
    "depthwise_variance": """
        x = input f32[2, 6, 70, 70]
        w = param f32[12, 1, 3, 3]
        y = conv(x, w, groups=6)
        s = softplus(y, 1, 20)
        a = adaptive_avg_pool(s, shape=[50, 50])
        v = variance(a)
        return v""",
    # Under tf32 these inputs are too small for float16, so every chunk is scaled.
    "scaled": """
        x = input f32[2, 200, 20, 70] ~ uniform(-1e-6, 1e-6)
        w = param f32[24, 200, 3, 3] ~ uniform(-2e4, 2e4)
        y = conv(x, w, padding=1)
        h = hardswish(y)
        return h""",
    # And these for any scale, so every sum is taken again.
    "recomputed": """
        x = input f32[1, 8, 4, 30] ~ uniform(-1e-25, 1e-25)
        w = param f32[24, 8, 3, 3] ~ uniform(-1e24, 1e24)
        y = conv(x, w)
        return y""",
    "short_rows": """
        x = input f32[40, 32, 7, 7]
        w = param f32[80, 32, 3, 3]
        y = conv(x, w, padding=1)
        m = mish(y)
        return m""",
    "lone_norms": """
        x = input f32[37, 3, 700]
        n = layer_norm(x)
        s = softmax(n, axes=1)
        return s""",
    "single_stage_long_softmax": """
        x = input f32[2, 20, 7, 8, 21]
        w = param f32[70, 20, 5, 5, 5]
        y = conv(x, w)
        s = softmax(y, axes=1)
        return s""",
    "bands_of_rows": """
        x = input f32[2427, 24]
        w = param f32[300, 24]
        y = linear(x, w)
        return y""",
}

# Each runs in both types of 16 bits. No contraction has a computed operand, which it would round.
_NARROW_TEXTS = {
    "column_pairs": """
        x = input T[4, 8, 70, 134]
        w = param T[70, 8, 3, 3]
        b = param T[70]
        y = conv(x, w, b)
        p = max_pool(y, window=[2, 4])
        return p""",
    "ragged_rows": """
        x = input T[2, 21, 9, 151]
        w = param T[21, 19, 3, 3]
        y = conv_transpose(x, w, stride=2)
        return y""",
    "whole_packets": """
        x = input T[270, 2504]
        w = param T[320, 2504]
        y = linear(x, w)
        n = group_norm(y, groups=10)
        return n""",
    "odd_linear": """
        x = input T[3, 43]
        w = param T[21, 43]
        y = linear(x, w)
        return y""",
    "depthwise_norm": """
        x = input T[2, 6, 30, 70]
        w = param T[6, 1, 3, 3]
        y = conv(x, w, groups=6)
        n = layer_norm(y)
        return n""",
}


def narrow_graphs() -> dict[str, _core.Graph]:
    return {
        f"{name} {dtype}": _core.Graph.parse(text.replace(" T[", f" {dtype}[").encode(), name)
        for name, text in _NARROW_TEXTS.items()
        for dtype in ("bf16", "f16")
    }


def typed_graphs() -> dict[str, _core.Graph]:
    """Those of integers, indices and masks, which the emulator's tests run too."""
    header = (ROOT / "tests/cuda/typed_graphs.h").read_text()
    found = re.findall(r'k(\w+) = R"\((.*?)\)";', header, re.DOTALL)
    return {name: _core.Graph.parse(text.encode(), name) for name, text in found}


def graphs() -> dict[str, _core.Graph]:
    return {name: _core.Graph.parse(text.encode(), name) for name, text in _TEXTS.items()}
