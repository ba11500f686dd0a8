from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

# Arrays are float32 on the CPU: NumPy arrays, or DLPack tensors or capsules.

class Error(RuntimeError): ...

class Attributes:
    window: list[int]
    stride: list[int]
    padding: list[int]
    output_padding: list[int]
    dilation: list[int]
    axes: list[int]
    shape: list[int]
    groups: int
    eps: float
    keepdim: bool
    ceil_mode: bool
    count_include_pad: bool

class Node:
    op: str
    name: str
    operands: list[int]
    shape: list[int]
    attributes: Attributes
    value: float
    distribution: str
    a: float
    b: float
    flops: float

class Graph:
    @staticmethod
    def parse(text: bytes, source: str, /) -> Graph: ...
    def text(self) -> str: ...
    def input(self, name: str, shape: Sequence[int], /) -> int: ...
    def param(self, name: str, shape: Sequence[int], /) -> int: ...
    def constant(self, value: float, /) -> int: ...
    def apply(self, op: str, operands: Sequence[int], attributes: Attributes, /) -> int: ...
    def output(self, id: int, /) -> None: ...
    def shape(self, id: int, /) -> list[int]: ...
    def nodes(self) -> list[Node]: ...
    def output_ids(self) -> list[int]: ...
    def with_batch(self, batch: int, /) -> Graph: ...
    def reference(
        self, inputs: Sequence[object], output: int, positions: Sequence[int]
    ) -> list[float]: ...

class WeightCache: ...

class Program:
    def run(
        self,
        inputs: Sequence[object],
        outputs: Sequence[object],
        threads: int,
        weights: WeightCache | None,
    ) -> None: ...
    def explain(self) -> str: ...
    def explain_call(
        self, inputs: Sequence[object], outputs: Sequence[object], threads: int
    ) -> str: ...

class Machine:
    kernels: str
    supported: list[str]
    threads: int
    l1_bytes: int
    l2_bytes: int

class MemoryUse:
    idle: int
    in_use: int
    peak_in_use: int

def compile(
    graph: Graph, precision: str, rewrites: Mapping[str, bool], freeze: bool, /
) -> Program: ...
def machine() -> Machine: ...
def measure_peak() -> float: ...
def memory_use() -> MemoryUse: ...
def empty(shape: Sequence[int], dense_strides: Sequence[int], /) -> NDArray[np.float32]: ...
def empty_cache() -> None: ...
