"""Checks that this CPU gets the named kernels, and that each algorithm is right on them."""

import sys
from pathlib import Path

import numpy as np

import tailfuse
from tailfuse import _core

GRAPH = """
x = input f32[2, 8, 12, 12]
w = param f32[16, 8, 3, 3]
v = param f32[32, 400]
c = conv(x, w)
n = group_norm(c, groups=4)
a = mish(n)
p = max_pool(a, window=[2, 2])
f = reshape(p, shape=[2, 400])
l = linear(f, v)
y = log_softmax(l)
return y
"""


def main(kernels: str) -> None:
    assert _core.machine().kernels == kernels, _core.machine().kernels
    Path("net.tfg").write_text(GRAPH)
    graph = _core.Graph.parse(GRAPH.encode(), "net.tfg")
    random = np.random.default_rng(0)
    inputs = [random.uniform(-0.2, 0.2, node.shape).astype("f") for node in graph.nodes()[:3]]
    expected = graph.reference(inputs, 0, list(range(64)))
    for fast in (False, True):
        rewrites = dict.fromkeys(("winograd", "strassen", "stream_weights"), fast)
        got = tailfuse.load("net.tfg", options={"rewrites": rewrites})(*inputs)
        np.testing.assert_allclose(got.ravel(), expected, rtol=1e-4, atol=1e-4)
    print(f"the {kernels} kernels match the reference")


if __name__ == "__main__":
    main(sys.argv[1])
