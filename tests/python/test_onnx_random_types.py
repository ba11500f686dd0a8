"""Seeded random graphs of all the engine's types against ONNX Runtime, whole and split.

Floats hold small multiples of 1/4, so every sum is exact and no comparison depends on rounding.
"""

import numpy as np
import pytest
from onnx_helpers import all_in_onnxruntime, assert_same, save

import tailfuse

TYPES = {"float32": 1, "uint8": 2, "int32": 6, "int64": 7, "bool": 9}
SIGNED = ("float32", "int32", "int64")
SHAPES = (3, 4, 5), (2, 4, 7), (1, 4, 2)


class Graph:
    """Every value has the shape [n, 4, m] of the inputs. Each step adds one."""

    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)
        self.values = {dtype: [f"x_{dtype}"] for dtype in TYPES}
        self.constants, self.lines = {}, ["shape = Shape(x_bool)"]

    def pick(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def value(self, dtype):
        return self.pick(*self.values[dtype][-3:])

    def drawn(self, dtype, shape):
        whole = self.generator.integers(0 if dtype in ("uint8", "bool") else -9, 10, shape)
        return np.asarray({"float32": whole / 4, "bool": whole % 2}.get(dtype, whole), dtype)

    def node(self, op, *operands):
        names = []
        for x in operands:
            names.append(x if isinstance(x, str) else f"c{len(self.constants)}")
            if not isinstance(x, str):
                self.constants[names[-1]] = x
        self.lines.append(f"v{len(self.lines)} = {op}({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def other(self, dtype):
        return self.pick(self.value(dtype), self.drawn(dtype, self.pick((), (4, 1), (1, 1, 1))))

    def cast(self, x, dtype):
        return self.node(f"Cast<to={TYPES[dtype]}>", x)

    def spread(self, x):
        return self.node("Expand", x, "shape")

    def extent(self, axis):
        return self.node("Gather", "shape", axis)

    def indices(self, axis):
        """Negative ones too."""
        return self.node("Mod<fmod=1>", self.value("int64"), self.extent(axis))

    def arithmetic(self, dtype):
        op = self.pick("Add", "Sub", "Mul", "Max", "Min")
        y = self.drawn(dtype, (4, 1)).round() if op == "Mul" else self.other(dtype)
        return self.node(op, *self.pick((x := self.value(dtype), y), (y, x)))

    def division(self, dtype):
        op = self.pick("Mod<fmod=1>", *["Div", "Mod"] * (dtype != "float32"))
        return self.node(op, self.value(dtype), np.array(self.pick(3, -2, 7), dtype))

    def unary(self, dtype):
        ops = ["Floor", "Ceil", "Round"] if dtype == "float32" else ["BitwiseNot"]
        return self.node(self.pick("Abs", "Neg", "Sign", *ops), self.value(dtype))

    def comparison(self, _):
        dtype = self.pick(*SIGNED, "uint8")
        op = self.pick("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
        return self.node(op, self.value(dtype), self.other(dtype))

    def logic(self, dtype):
        op = ("" if dtype == "bool" else "Bitwise") + self.pick("And", "Or", "Xor")
        return self.node(op, self.value(dtype), self.other(dtype))

    def where(self, dtype):
        return self.spread(self.node("Where", self.other("bool"), *map(self.other, [dtype] * 2)))

    def conversion(self, dtype):
        sources = [x for x in TYPES if (x, dtype) != ("float32", "uint8")]  # That is undefined.
        return self.cast(self.value(self.pick(*sources)), dtype)

    def reduction(self, dtype):
        op = self.pick("ReduceSum", "ReduceMax", "ReduceMin")
        return self.spread(self.node(op, self.value(dtype), self.pick([0], [1], [-1], [0, 2])))

    def place(self, _):
        op = f"{self.pick('ArgMax', 'ArgMin')}<axis={self.pick(0, 1, 2)}"
        x = self.value(self.pick("float32", "int32"))
        return self.spread(self.node(f"{op}, select_last_index={self.pick(0, 1)}>", x))

    def running(self, dtype):
        op = f"CumSum<exclusive={self.pick(0, 1)}, reverse={self.pick(0, 1)}>"
        return self.node(op, self.value(dtype), self.pick(0, 1, -1))

    def gather(self, dtype):
        axis = self.pick(0, 1, 2)
        if self.pick(True, False):
            return self.node("Gather", self.drawn(dtype, 4), self.indices(1))
        return self.node(f"GatherElements<axis={axis}>", self.value(dtype), self.indices(axis))

    def scatter(self, dtype):
        axis, how = self.pick(0, 1, 2), self.pick("none", "add")
        op = f'ScatterElements<axis={axis}, reduction="{how}">'
        return self.node(op, self.value(dtype), self.indices(axis), self.value(dtype))

    def move(self, dtype):
        x, axis = self.value(dtype), self.pick(0, 1, 2)
        if self.pick(True, False):
            return self.node("Slice", x, [-1], [-999], [axis], [-1])
        return self.node("Gather<axis=1>", x, self.generator.integers(-4, 4, 4))

    def triangle(self, dtype):
        x, k = self.cast(self.value(dtype), "int64"), self.pick(0, 1, -2, self.extent(0))
        return self.cast(self.node(f"Trilu<upper={self.pick(0, 1)}>", x, k), dtype)

    def sizes(self, dtype):
        size = self.extent(2)
        x = self.pick(size, self.node("Range", 0, size, 1), self.node("Range", size, 0, -1))
        return self.spread(self.cast(x, dtype))

    def product(self, dtype):
        x, signs = self.value(dtype), self.node("Sign", self.value(dtype))
        if self.pick(True, False):
            return self.node("MatMul", self.drawn(dtype, (4, 4)).round(), x)
        return self.node("MatMul", self.node('Einsum<equation="nim,njm->nij">', signs, signs), x)

    def foreign(self, dtype):
        """The engine lacks it."""
        wide = self.node("Neg", self.node("Cast<to=11>", self.value(dtype)))
        return self.cast(wide, dtype)

    def text(self, falls_back):
        anywhere = [self.conversion, self.gather, self.move, self.triangle, self.sizes]
        signed = [self.arithmetic, self.division, self.unary, self.where, self.reduction]
        signed += [self.running, self.scatter, *[self.foreign] * 2 * falls_back]
        steps = {
            "float32": [*signed, *[self.product] * (2 + 6 * falls_back)],
            "int32": [*signed, self.logic],
            "int64": [*signed, self.logic, self.place],
            "uint8": [self.arithmetic, self.logic, self.where],
            "bool": [self.comparison, self.comparison, self.logic],
        }
        for _ in range(self.pick(4, 8, 16)):
            dtype = self.pick(*TYPES, "float32")
            self.values[dtype].append(self.pick(*anywhere, *steps[dtype])(dtype))
        spelled = {dtype: dtype.replace("float32", "float") for dtype in TYPES}
        inputs = ", ".join(f"{spelled[dtype]}[n, 4, m] x_{dtype}" for dtype in TYPES)
        outputs = ", ".join(f"{spelled[dtype]}[] {self.values[dtype][-1]}" for dtype in TYPES)
        return f"({inputs}) => ({outputs}) {{ {' '.join(self.lines)} }}"


@pytest.mark.parametrize("fallback", [None, "onnxruntime"])
@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.long)], ids=str
)
def test_random_graphs(seeds, fallback, tmp_path):
    for seed in seeds:
        graph = Graph(seed)
        text = graph.text(bool(fallback))
        path = save(tmp_path / "net.onnx", text, 19, **graph.constants)
        program = tailfuse.load(path, options={"fallback": fallback})
        for shape in SHAPES:
            given = [graph.drawn(dtype, shape) for dtype in TYPES]
            assert_same(program(*given), all_in_onnxruntime(path, *given), f"seed {seed}: {text}")
