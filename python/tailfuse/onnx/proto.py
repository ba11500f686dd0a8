"""The parts of ONNX's messages that a model is read from, under the standard's names.

Importing protobuf takes longer than loading a small model. So the core decodes these itself, and
skips every field that is not listed here.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from tailfuse import _core
from tailfuse._core import Error

DAMAGED = "damaged, cut short, or not an ONNX model"
FLOAT, FLOAT16, BFLOAT16 = 1, 10, 16  # Element types.
EXTERNAL = 1  # A tensor's data location.
# The types of attributes.
A_FLOAT, AN_INT, A_STRING, A_TENSOR, A_GRAPH, FLOATS, INTS, STRINGS = range(1, 9)
A_SPARSE_TENSOR, A_TYPE, LAST_ATTRIBUTE_TYPE = 11, 13, 14

_INT64, _INT32, _FLOAT, _DOUBLE, _TEXT, _BYTES = range(6)  # The core's kinds of field.
_Kind = int | Callable[[], type["Message"]]


class _Field(NamedTuple):
    number: int
    kind: _Kind
    is_repeated: bool
    default: object


def _one(number: int, kind: _Kind, default: object = None) -> Any:
    return _Field(number, kind, False, default)


def _text(number: int) -> Any:
    return _one(number, _TEXT, "")


def _many(number: int, kind: _Kind) -> Any:
    """Floating-point numbers come as their bytes, in one piece."""
    return _Field(number, kind, True, b"" if kind in (_FLOAT, _DOUBLE) else ())


class Message:
    """A field that the file lacks has its default, and is not among the object's `vars`."""

    fields: ClassVar[dict[str, _Field]] = {}
    is_choice: ClassVar[bool] = False  # Each of its fields displaces the others.

    def __init_subclass__(cls) -> None:
        own = {name: each for name, each in vars(cls).items() if isinstance(each, _Field)}
        cls.fields = cls.fields | own
        for name, field in own.items():
            setattr(cls, name, field.default)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            return _core.decode_message(cls, data)
        except ValueError as error:
            raise Error(DAMAGED) from error


class Entry(Message):
    key: str = _text(1)
    value: str = _text(2)


class Opset(Message):
    domain: str = _text(1)
    version: int = _one(2, _INT64, 0)


class Dimension(Message):
    is_choice = True
    dim_value: int = _one(1, _INT64, -1)  # Some exporters write -1 for an open one, too.
    dim_param: str = _text(2)


class Shape(Message):
    dim: Sequence[Dimension] = _many(1, lambda: Dimension)


class TensorType(Message):
    elem_type: int = _one(1, _INT32, 0)
    shape: Shape | None = _one(2, lambda: Shape)


class Type(Message):
    is_choice = True
    tensor_type: TensorType = _one(1, lambda: TensorType, TensorType())
    sequence_type: bytes | None = _one(4, _BYTES)
    map_type: bytes | None = _one(5, _BYTES)
    opaque_type: bytes | None = _one(7, _BYTES)
    sparse_tensor_type: bytes | None = _one(8, _BYTES)
    optional_type: bytes | None = _one(9, _BYTES)


class Container(Message):
    """The type of a sequence or of an optional."""

    elem_type: Type = _one(1, lambda: Type, Type())


class MapType(Message):
    key_type: int = _one(1, _INT32, 0)
    value_type: Type = _one(2, lambda: Type, Type())


class ValueInfo(Message):
    name: str = _text(1)
    type: Type = _one(2, lambda: Type, Type())


class Named(Message):
    """A tensor without its values."""

    name: str = _text(8)


class Tensor(Named):
    dims: Sequence[int] = _many(1, _INT64)
    data_type: int = _one(2, _INT32, 0)
    segment: bytes | None = _one(3, _BYTES)
    float_data: bytes = _many(4, _FLOAT)
    int32_data: Sequence[int] = _many(5, _INT32)
    string_data: Sequence[bytes] = _many(6, _BYTES)
    int64_data: Sequence[int] = _many(7, _INT64)
    raw_data: bytes | None = _one(9, _BYTES)
    double_data: bytes = _many(10, _DOUBLE)
    uint64_data: Sequence[int] = _many(11, _INT64)  # The upper half of the range is negative.
    external_data: Sequence[Entry] = _many(13, lambda: Entry)
    data_location: int = _one(14, _INT32, 0)


class SparseTensor(Message):
    values: Tensor = _one(1, lambda: Tensor, Tensor())
    indices: Tensor = _one(2, lambda: Tensor, Tensor())
    dims: Sequence[int] = _many(3, _INT64)


class Attribute(Message):
    name: str = _text(1)
    f: float = _one(2, _FLOAT, 0.0)
    i: int = _one(3, _INT64, 0)
    s: str = _text(4)
    t: Tensor = _one(5, lambda: Tensor, Tensor())
    g: "Graph | None" = _one(6, lambda: Graph)
    floats: bytes = _many(7, _FLOAT)
    ints: Sequence[int] = _many(8, _INT64)
    strings: Sequence[str] = _many(9, _TEXT)
    tp: bytes = _one(14, _BYTES, b"")
    type: int = _one(20, _INT32, 0)
    ref_attr_name: str = _text(21)
    sparse_tensor: bytes = _one(22, _BYTES, b"")


class Node(Message):
    input: Sequence[str] = _many(1, _TEXT)
    output: Sequence[str] = _many(2, _TEXT)
    name: str = _text(3)
    op_type: str = _text(4)
    attribute: Sequence[Attribute] = _many(5, lambda: Attribute)
    domain: str = _text(7)
    overload: str = _text(8)


class GraphHead(Message):
    """What a graph says of itself."""

    name: str = _text(2)
    initializer: Sequence[Named] = _many(5, lambda: Named)
    doc_string: str = _text(10)
    input: Sequence[ValueInfo] = _many(11, lambda: ValueInfo)
    output: Sequence[ValueInfo] = _many(12, lambda: ValueInfo)


class Graph(GraphHead):
    node: Sequence[Node] = _many(1, lambda: Node)
    initializer: Sequence[Tensor] = _many(5, lambda: Tensor)
    sparse_initializer: Sequence[bytes] = _many(15, _BYTES)


class Function(Message):
    name: str = _text(1)
    input: Sequence[str] = _many(4, _TEXT)
    output: Sequence[str] = _many(5, _TEXT)
    node: Sequence[Node] = _many(7, lambda: Node)
    opset_import: Sequence[Opset] = _many(9, lambda: Opset)
    domain: str = _text(10)
    attribute_proto: Sequence[Attribute] = _many(11, lambda: Attribute)
    overload: str = _text(13)


class ModelHead(Message):
    """What a model says of itself."""

    ir_version: int = _one(1, _INT64, 0)
    producer_name: str = _text(2)
    domain: str = _text(4)
    model_version: int | None = _one(5, _INT64)
    doc_string: str = _text(6)
    graph: GraphHead = _one(7, lambda: GraphHead, GraphHead())
    metadata_props: Sequence[Entry] = _many(14, lambda: Entry)


class Model(ModelHead):
    graph: Graph = _one(7, lambda: Graph, Graph())
    opset_import: Sequence[Opset] = _many(8, lambda: Opset)
    functions: Sequence[Function] = _many(25, lambda: Function)


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number: int, value: float | str | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value % 2**64)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def encode(kind: type[Message], **values: float | bytes | Sequence[float | str | bytes]) -> bytes:
    """The messages within it are given as their bytes."""
    return b"".join(
        field(kind.fields[name].number, each)
        for name, value in values.items()
        for each in ([value] if isinstance(value, int | float | str | bytes) else value)
    )
