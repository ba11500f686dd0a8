"""How the time to parse, rewrite and plan grows with the number of nodes."""

import itertools
import time
from collections.abc import Callable, Iterator

from tailfuse import _core
from tailfuse._options import Options

# Each yields the ops of block `i`, which takes `y{i}` and makes `y{i + 1}`.
Block = Callable[[int], Iterator[str]]


def residual(i: int) -> Iterator[str]:
    yield f"w{i} = param f32[16, 16, 3, 3]"
    yield f"s{i} = param f32[16, 1, 1]"
    yield f"c{i} = conv(y{i}, w{i}, padding=1)"
    yield f"m{i} = mul(c{i}, s{i})"
    yield f"r{i} = relu(m{i})"
    yield f"y{i + 1} = add(r{i}, y{i})"


def pointwise(i: int) -> Iterator[str]:
    yield f"t{i} = tanh(y{i})"
    yield f"y{i + 1} = add(t{i}, y{i})"


def norms(i: int) -> Iterator[str]:
    yield f"n{i} = group_norm(y{i}, groups=4)"
    yield f"p{i} = max_pool(n{i}, window=[3, 3], stride=1, padding=1)"
    yield f"y{i + 1} = softmax(p{i}, axes=1)"


def joins(i: int) -> Iterator[str]:
    yield f"w{i} = param f32[16, 32, 1, 1]"
    yield f"j{i} = concat(y{i}, y{i // 2}, axes=1)"
    yield f"y{i + 1} = conv(j{i}, w{i})"


def text(block: Block, nodes: int) -> bytes:
    count = nodes // len(list(block(0)))
    body = itertools.chain.from_iterable(map(block, range(count)))
    return "\n".join(["y0 = input f32[1, 16, 14, 14]", *body, f"return y{count}"]).encode()


def seconds(graph: bytes) -> float:
    start = time.perf_counter()
    Options().compile(_core.Graph.parse(graph, "graph"), freeze=True).explain()
    return time.perf_counter() - start


if __name__ == "__main__":
    print("| graph | 1,000 nodes, s | 10,000 nodes, s | ratio |\n|---|---|---|---|")
    for block in (residual, pointwise, norms, joins):
        small, large = (min(seconds(text(block, n)) for _ in range(3)) for n in (1000, 10000))
        print(f"| {block.__name__} | {small:.3f} | {large:.2f} | {large / small:.1f} |", flush=True)
