from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

# Arrays are float32 on the CPU: NumPy arrays, or DLPack tensors or capsules.

class Error(RuntimeError): ...
class KernelMismatch(Error): ...

class Attributes:
    window: list[int]
    stride: list[int]
    padding: list[int]
    output_padding: list[int]
    dilation: list[int]
    axes: list[int]
    shape: list[int]
    start: list[int]
    before: list[int]
    after: list[int]
    fill: float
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
    offset: int

class Graph:
    weights_file: str
    @staticmethod
    def parse(text: bytes, source: str, /) -> Graph: ...
    def copy(self) -> Graph: ...
    def text(self) -> str: ...
    def input(self, name: str, shape: Sequence[int], /) -> int: ...
    def param(self, name: str, shape: Sequence[int], /) -> int: ...
    def constant(self, value: float, /) -> int: ...
    def apply(self, op: str, operands: Sequence[int], attributes: Attributes, /) -> int: ...
    def output(self, id: int, /) -> None: ...
    def shape(self, id: int, /) -> list[int]: ...
    def name_result(self, id: int, name: str, /) -> None: ...
    def store_at(self, id: int, offset: int, /) -> None: ...
    def read_weights(self, graph_path: bytes, room_for: Callable[[int], object], /) -> None: ...
    def nodes(self) -> list[Node]: ...
    def output_ids(self) -> list[int]: ...
    def with_batch(self, batch: int, /) -> Graph: ...
    def reference(
        self, inputs: Sequence[object], output: int, positions: Sequence[int]
    ) -> list[float]: ...

def ops(pointwise: bool) -> dict[str, int]: ...
def reference_map(
    op: str, operands: Sequence[NDArray[np.float64]], result: NDArray[np.float64]
) -> None: ...

class WeightCache: ...

class HeldInputs:
    def hold(self, position: int, array: object) -> None: ...
    def borrow(self, position: int, array: object) -> None: ...

class Watch:
    def __init__(self, addresses_and_sizes: Sequence[tuple[int, int]], /) -> None: ...
    def holds(self) -> bool: ...

def places(arrays: Sequence[object], /) -> bytes: ...

class StageProfile:
    stage: int
    values: list[int]
    ops: str
    shape: list[int]
    algorithm: str
    thread: int
    start: float
    seconds: float
    flops: float
    bytes: float

class Profile:
    stages: list[StageProfile]
    seconds: float
    threads: int
    def __init__(self) -> None: ...

class Program:
    def run(
        self,
        inputs: Sequence[object],
        outputs: Sequence[object],
        threads: int,
        weights: WeightCache | None,
        held: HeldInputs | None = None,
        profile: Profile | None = None,
    ) -> None: ...
    def explain(self) -> str: ...
    def explain_call(
        self,
        inputs: Sequence[object],
        outputs: Sequence[object],
        threads: int,
        held: HeldInputs | None = None,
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
    graph: Graph,
    precision: str,
    rewrites: Mapping[str, bool],
    freeze: bool,
    rounding: str,
    tuning: CudaTuning,
    /,
) -> Program: ...
def machine() -> Machine: ...
def measure_peak() -> float: ...
def measure_bandwidth() -> float: ...
def memory_use() -> MemoryUse: ...
def empty(shape: Sequence[int], dense_strides: Sequence[int], /) -> NDArray[np.float32]: ...
def empty_cache() -> None: ...

# CUDA. A view is an address, a shape and strides.

_View = tuple[int, Sequence[int], Sequence[int]]

class CudaTuning:
    def __init__(
        self,
        *,
        core: str = "wgmma",
        tile_rank: int = 0,
        falls_back: bool = True,
    ) -> None: ...

class CudaDevice:
    name: str
    capability: int
    multiprocessors: int
    @property
    def architecture(self) -> str: ...

class CudaBuffer:
    def __init__(self, ordinal: int, size: int, stream: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    def write(self, array: object, /) -> None: ...
    def read(self, array: object, /) -> None: ...
    def synchronize(self) -> None: ...
    def export(self, shape: Sequence[int], ordinal: int, /) -> object: ...

class CudaCall:
    def __init__(
        self,
        program: Program,
        inputs: Sequence[tuple[Sequence[int], Sequence[int]]],
        outputs: Sequence[tuple[Sequence[int], Sequence[int]]],
        /,
    ) -> None: ...
    def run(
        self,
        addresses: list[int],
        stream: int,
        allocate: Callable[[int], tuple[object, int]],
        weights: WeightCache | None,
    ) -> None: ...
    def explain(self, device: CudaDevice, /) -> str: ...

def run_cuda(
    program: Program,
    inputs: Sequence[_View],
    outputs: Sequence[_View],
    stream: int,
    allocate: Callable[[int], tuple[object, int]] | None,
    weights: WeightCache | None,
) -> None: ...
def explain_cuda(
    program: Program, inputs: Sequence[_View], outputs: Sequence[_View], device: CudaDevice, /
) -> str: ...
def find_in_cuda_cache(key: str, /) -> str | None: ...
def store_in_cuda_cache(key: str, text: str, /) -> None: ...
def view_of_capsule(capsule: object, /) -> _View | None: ...
def cuda_device(ordinal: int, /) -> CudaDevice: ...
def cuda_compiler() -> str: ...
def cuda_source_hash() -> str: ...
def add_cuda_compiler_folders(folders: Sequence[str], /) -> None: ...
def trace_cuda_launches(on: bool, /) -> None: ...
def compile_cuda_probes(source: str, device: CudaDevice, /) -> None: ...
def run_cuda_probe(
    source: str, entry: str, threads: int, shared_bytes: int, slots: Sequence[int], /
) -> None: ...
