"""Seeded random networks against ONNX Runtime: what one op leaves to the next.

ONNX Runtime gets each network plainly. tailfuse gets it with nodes moved into functions and
branches, with weights that it must compute, and with its batch left open.
"""

import re

import numpy as np
import pytest
from onnx_helpers import assert_near, function, in_onnxruntime, random, save

import tailfuse

# What a node may spell out without changing its meaning.
DEFAULTS = {
    "Conv": ['auto_pad="NOTSET"', "dilations: ints = []", "kernel_shape: ints = []"],
    "ConvTranspose": ["group=1", "output_padding: ints = []", "output_shape: ints = []"],
    "MaxPool": ["ceil_mode=0", "storage_order=0", "dilations=[1, 1]", "pads: ints = []"],
    "AveragePool": ["count_include_pad=0", "dilations: ints = []"],
    "BatchNormalization": ["momentum=0.9", "training_mode=0"],
    "Resize": ["antialias=0", "axes: ints = []", 'keep_aspect_ratio_policy="stretch"'],
}


class Network:
    """Each step reads a 4-D value, and returns a node's text and its result's shape."""

    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)
        self.shapes = {
            "x": [self.pick(1, 2), self.pick(1, 4, 20), self.pick(6, 9), self.pick(4, 7)]
        }
        self.constants, self.plain, self.lines, self.functions = {}, [], [], []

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
        ops = ["Relu", "Tanh", "Erf", "Elu<alpha=0.5>", "LeakyRelu<alpha=0.5>", "Celu<alpha=2.0>"]
        return self.pick(*(f"{op}({x})" for op in ops), f"PRelu({x}, {slope})"), shape

    def power(self, x, *shape):
        highest = 1 if "Pow" in str(self.plain) else 2  # Sums of fourth powers cancel too much.
        exponents = self.generator.integers(0, highest + 1, self.pick([], [shape[1], 1, 1]))
        return f"Pow({x}, {self.constant(exponents.astype(np.float32))})", shape

    def length(self, x, *shape):
        axes = self.pick([1], [-1], [2, 3], [])
        kept = [1 if i in axes or i - 4 in axes else n for i, n in enumerate(shape)]
        return f"ReduceL2<noop_with_empty_axes=1>({x}, {self.constant(np.int64(axes))})", kept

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

    def in_function(self, name, op, attributes, operands):
        """Its first attribute may be a reference, to a default or to what the call gives."""
        formal, declared, given = (
            [f"v{i}" if x != '""' else x for i, x in enumerate(operands)],
            "",
            "",
        )
        if found := re.fullmatch(r'(\w+)=([\d.]+|".*")', attributes[0] if attributes else ""):
            kind = "string" if '"' in found[2] else "float" if "." in found[2] else "int"
            attributes = [f"{found[1]}: {kind} = @a", *attributes[1:]]
            declared, given = self.pick(
                (f"<a: {kind} = {found[2]}>", ""), ("<a>", f"<a={found[2]}>")
            )
        ports = ", ".join(f"v{i}" for i in range(len(operands)))
        body = f"x = {spelled(op, attributes, formal)}"
        self.functions.append(function(f"F{name} {declared} ({ports}) => (x) {{ {body} }}", 19))
        return f"local.F{name}{given}({', '.join(operands)})"

    def in_branch(self, node, operands):
        """The branch hides some other constant behind one of its own."""
        hidden = self.pick("spare", *(name for name in self.constants if name not in operands))
        taken = (
            f"t () => (float[] r) <float {hidden} = {{1}}> {{ s = {node} r = Mul(s, {hidden}) }}"
        )
        other, condition = (
            f"o () => (float[] r) {{ r = Neg({operands[0]}) }}",
            self.pick(True, False),
        )
        then, otherwise = (taken, other) if condition else (other, taken)
        return f"If<then_branch = {then}, else_branch = {otherwise}>({self.constant(condition)})"

    def computed(self, operand):
        """A float32 constant, by way of ops that leave it as it is."""
        if getattr(self.constants.get(operand), "dtype", None) != np.float32:
            return operand
        step = self.pick("LeakyRelu<alpha=1.0>", "Sum", "Mean", "Dropout")
        name = f"{operand}_{len(self.lines)}"
        self.lines += [f"{name}a = Cast<to=11>({operand})", f"{name}b = {step}({name}a)"]
        self.lines.append(f"{name} = CastLike({name}b, x)")
        return name

    def disguised(self, name, node):
        op, listed, operands = re.fullmatch(r"(\w+)(?:<(.*)>)?\((.*)\)", node).groups()
        attributes, operands = (
            re.split(r", (?=[a-z])", listed) if listed else [],
            operands.split(", "),
        )
        attributes += [each for each in DEFAULTS.get(op, []) if self.pick(True, False)]
        if self.pick(True, False, False):
            operands = list(map(self.computed, operands))
        node = spelled(op, attributes, operands)
        if self.pick(True, False, False):
            node = self.in_function(name, op, attributes, operands)
        return self.in_branch(node, operands) if self.pick(True, False, False) else node

    def texts(self):
        steps = [self.conv, self.conv, self.conv_transpose, self.pool, self.activation, self.norm]
        steps += [self.add, self.concat, self.slice, self.pad, self.resize, self.shuffle]
        steps += [self.matmul, self.power, self.length]
        for i in range(self.pick(3, 6, 10)):
            names = list(self.shapes)
            x = self.pick(*[names[-1]] * 4, self.pick(*names))
            step = self.pool if np.prod(self.shapes[x][2:]) > 600 else self.pick(*steps)
            node, shape = step(x, *self.shapes[x])
            self.plain.append(f"v{i} = {node}")
            disguised = self.disguised(f"v{i}", node)
            self.lines.append(f"v{i} = {disguised}")
            self.shapes[f"v{i}"] = list(shape)
        head = f"(float[n, {str(self.shapes['x'][1:])[1:]} x) => (float[] v{i})"
        plain, lines, functions = map(" ".join, (self.plain, self.lines, self.functions))
        return f"{head} {{ {plain} }}", f"{head} {{ {lines} }} {functions}"


def spelled(op, attributes, operands):
    listed = f"<{', '.join(attributes)}>" if attributes else ""
    return f"{op}{listed}({', '.join(operands)})"


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 5000), marks=pytest.mark.long)], ids=str
)
def test_random_networks(seeds, tmp_path):
    for seed in seeds:
        network = Network(seed)
        plain, text = network.texts()
        judged = save(tmp_path / "plain.onnx", plain, 19, **network.constants)
        program = tailfuse.load(save(tmp_path / "net.onnx", text, 19, **network.constants))
        x = random(*network.shapes["x"])
        x *= network.pick(1, 1, 1e-12, x > 1)
        expected = in_onnxruntime(judged, x)
        assert_near(program(x), expected, f"seed {seed}: {text}")
        if seed % 3 == 0 and "Concat<axis=0>" not in plain and "Slice" not in plain:
            assert_near(program(x[:0]), expected[:0], f"seed {seed}, with no samples: {text}")


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.long)], ids=str
)
def test_random_networks_at_other_sizes(seeds, tmp_path):
    """Each translation is first made for another shape than those that it must then serve."""
    served = 0
    for seed in seeds:
        network = Network(seed)
        plain, _ = network.texts()
        batch, channels, *positions = network.shapes["x"]
        head = f"(float[n, {channels}, {', '.join(f'p{i}' for i in range(len(positions)))}] x)"
        path = save(
            tmp_path / "net.onnx", head + plain[plain.index(" =>") :], 19, **network.constants
        )
        program = tailfuse.load(path)
        program(random(batch, channels, *positions))
        for _ in range(3):
            x = random(
                network.pick(1, 2, 3),
                channels,
                *(n + network.pick(0, 0, 1, 2, 6) for n in positions),
            )
            try:
                alone = tailfuse.load(path)(x)
            except tailfuse.Error:
                with pytest.raises(tailfuse.Error):
                    program(x)
                continue
            np.testing.assert_array_equal(program(x), alone, f"seed {seed}: {plain}", strict=True)
            fixed = f"(float{list(x.shape)} x){plain[plain.index(' =>') :]}"
            expected = tailfuse.load(save(tmp_path / "fixed.onnx", fixed, 19, **network.constants))(
                x
            )
            assert_near(alone, expected, f"seed {seed}: {plain}")
            served += 1
    assert served > len(seeds)
