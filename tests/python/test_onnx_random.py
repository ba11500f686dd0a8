"""Seeded random networks against ONNX Runtime: what one op leaves to the next."""

import numpy as np
import pytest
from onnx_helpers import assert_near, in_onnxruntime, random, save

import tailfuse


class Network:
    """Each step reads a 4-D value, and returns a node's text and its result's shape."""

    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)
        self.shapes = {
            "x": [self.pick(1, 2), self.pick(1, 4, 20), self.pick(6, 9), self.pick(4, 7)]
        }
        self.constants, self.lines = {}, []

    def pick(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def constant(self, values):
        self.constants[name := f"c{len(self.constants)}"] = values
        return name

    def weights(self, *shape):
        return self.constant(
            random(*shape, seed=len(self.constants)) / int(np.prod(shape[1:])) ** 0.5
        )

    def conv(self, x, n, c, h, w):
        groups, out = self.pick((1, 4), (1, 18), (c, c))
        taps, stride, pads = self.pick(1, 2, 3), self.pick(1, 2), [self.pick(1, 2) for _ in "tlbr"]
        extents = [(e + sum(pads[i::2]) - taps) // stride + 1 for i, e in enumerate((h, w))]
        operands = f"{x}, {self.weights(out, c // groups, taps, taps)}, {self.weights(out)}"
        return f"Conv<group={groups}, strides={[stride] * 2}, pads={pads}>({operands})", [
            n,
            out,
            *extents,
        ]

    def conv_transpose(self, x, n, c, h, w):
        node = 'ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER">'
        return f"{node}({x}, {self.weights(c, 4, *[self.pick(2, 3, 4)] * 2)})", [n, 4, 2 * h, 2 * w]

    def pool(self, x, n, c, h, w):
        op = self.pick("MaxPool", "AveragePool")
        node = f'{op}<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER">'
        return f"{node}({x})", [n, c, (h + 1) // 2, (w + 1) // 2]

    def activation(self, x, *shape):
        slope = self.weights(shape[1], 1, 1)
        return self.pick(f"Relu({x})", f"Tanh({x})", f"Elu({x})", f"PRelu({x}, {slope})"), shape

    def norm(self, x, *shape):
        w, variance = self.weights(shape[1]), self.constant(1 + random(shape[1]) ** 2)
        norms = f"BatchNormalization({x}, {w}, {w}, {w}, {variance})", f"Softmax<axis=1>({x})"
        return self.pick(*norms, f"InstanceNormalization<epsilon=0.1>({x}, {w}, {w})"), shape

    def add(self, x, *shape):
        other = self.pick(*(name for name, own in self.shapes.items() if own == list(shape)))
        return f"{self.pick('Add', 'Max')}({x}, {other})", shape

    def concat(self, x, *shape):
        axis = self.pick(0, 1, 1, 2, 3)
        fits = [
            k
            for k, own in self.shapes.items()
            if (np.delete(own, axis) == np.delete(shape, axis)).all()
        ]
        other, joined = self.pick(*fits), list(shape)
        joined[axis] += self.shapes[other][axis]
        return f"Concat<axis={axis}>({other}, {x})", joined

    def slice(self, x, *shape):
        axis, step, kept = self.pick(0, 1, 2, 3), self.pick(1, 2, -1, -2), list(shape)
        start, end = (shape[axis] // 3, 999) if step > 0 else (-1, -999)
        kept[axis] = len(range(shape[axis])[start:end:step])
        return (
            f"Slice({x}, {', '.join(self.constant([n]) for n in (start, end, axis, step))})",
            kept,
        )

    def pad(self, x, n, c, h, w):
        mode = self.pick("constant", "edge", *["reflect", "wrap"] * (min(h, w) > 2))
        return f'Pad<mode="{mode}">({x}, {self.constant([0, 0, 1, 2, 0, 0, 0, 1])})', [
            n,
            c,
            h + 1,
            w + 3,
        ]

    def resize(self, x, n, c, h, w):
        scales = self.constant(np.float32([1, 1, 2, 1.5]))
        mode = self.pick("nearest", "linear")
        node = f'Resize<mode="{mode}", coordinate_transformation_mode="asymmetric">'
        return f'{node}({x}, "", {scales})', [n, c, 2 * h, int(1.5 * w)]

    def shuffle(self, x, n, c, h, w):
        if c % 4:
            return f"Transpose<perm=[0, 3, 1, 2]>({x})", [n, w, c, h]
        node = f'DepthToSpace<blocksize=2, mode="{self.pick("DCR", "CRD")}">'
        return f"{node}({x})", [n, c // 4, 2 * h, 2 * w]

    def matmul(self, x, n, c, h, w):
        batch = self.pick([], [c])
        return f"MatMul({x}, {self.constant(random(*batch, w, 5) / w)})", [n, c, h, 5]

    def text(self):
        steps = [self.conv, self.conv, self.conv_transpose, self.pool, self.activation, self.norm]
        steps += [
            self.add,
            self.concat,
            self.slice,
            self.pad,
            self.resize,
            self.shuffle,
            self.matmul,
        ]
        for i in range(self.pick(3, 6, 10)):
            names = list(self.shapes)
            x = self.pick(*[names[-1]] * 4, self.pick(*names))
            step = self.pool if np.prod(self.shapes[x][2:]) > 600 else self.pick(*steps)
            node, shape = step(x, *self.shapes[x])
            self.lines.append(f"v{i} = {node}")
            self.shapes[f"v{i}"] = list(shape)
        return f"(float{self.shapes['x']} x) => (float[] v{i}) {{ {' '.join(self.lines)} }}"


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 5000), marks=pytest.mark.long)], ids=str
)
def test_random_networks(seeds, tmp_path):
    for seed in seeds:
        network = Network(seed)
        text = network.text()
        path, x = (
            save(tmp_path / "net.onnx", text, 19, **network.constants),
            random(*network.shapes["x"]),
        )
        assert_near(tailfuse.load(path)(x), in_onnxruntime(path, x), f"seed {seed}: {text}")
