"""The types of a model's values: as NumPy has them, as ONNX numbers them, and as it spells them."""

import functools
from typing import Any

import numpy as np

from tailfuse._core import Error
from tailfuse._tensors import dtype_named, is_bfloat16
from tailfuse.onnx import onnx_package, proto

DType = np.dtype[Any]
Kind = DType | str  # A sequence, a map or an optional is spelled out, as in "seq(tensor(float))".

FLOAT32, FLOAT16, INT64, INT32, UINT8, BOOL = map(
    dtype_named, ("float32", "float16", "int64", "int32", "uint8", "bool")
)


class Types(frozenset[DType]):
    """Some of the engine's types. float16 stands for bfloat16 too, whose dtype takes an import."""

    def __contains__(self, kind: object) -> bool:
        if isinstance(kind, np.dtype) and is_bfloat16(kind):
            kind = FLOAT16
        return frozenset.__contains__(self, kind)


OF_16_BITS = Types([FLOAT16])
FLOATS = Types([FLOAT32, FLOAT16])
INTEGERS = Types([INT64, INT32, UINT8])
NUMBERS = Types(FLOATS | INTEGERS)
ANY = Types(NUMBERS | {BOOL})

_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")
_MOST_NESTED = 100
# From element type 1 on. The onnx package knows the later ones.
_SPELLED = "float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64"
_SPELLINGS = dict(enumerate(_SPELLED.split(), 1))
_DTYPES = {
    number: np.dtype({"float": "float32", "string": "object"}.get(name, name))
    for number, name in _SPELLINGS.items()
}
_NUMBERS = {each: number for table in (_SPELLINGS, _DTYPES) for number, each in table.items()}


@functools.cache
def name_of(kind: DType) -> str:
    """A dtype is slow to tell its own."""
    return kind.name


def largest(floats: DType) -> float:
    return _LARGEST_BFLOAT16 if is_bfloat16(floats) else float(np.finfo(floats).max)


def dtype(element_type: int) -> DType:
    if element_type in _DTYPES:
        return _DTYPES[element_type]
    if element_type == proto.BFLOAT16:
        return dtype_named("bfloat16")
    try:
        found: DType = onnx_package.imported().helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:  # A sequence, a map or an optional.
        return np.dtype(object)
    return found


def number(element: DType | str) -> int:
    """Of an element type, or of its spelling."""
    if element in _NUMBERS:
        return _NUMBERS[element]
    if str(element) == "bfloat16":
        return proto.BFLOAT16
    onnx = onnx_package.imported()
    if isinstance(element, str):
        return int(onnx.TensorProto.DataType.Value(element.upper()))
    return int(onnx.helper.np_dtype_to_tensor_dtype(element))


def _element(element_type: int) -> str:
    if element_type in _SPELLINGS:
        return _SPELLINGS[element_type]
    if element_type == proto.BFLOAT16:
        return "bfloat16"
    try:
        return str(onnx_package.imported().TensorProto.DataType.Name(element_type)).lower()
    except ValueError:
        raise Error(f"element type {element_type} is unknown") from None


def _spelling(declared: proto.Type, depth: int) -> str:
    if depth == _MOST_NESTED:
        raise Error(f"a type nests {depth} deep")
    if declared.map_type is not None:
        pair = proto.MapType.decode(declared.map_type)
        return f"map({_element(pair.key_type)},{_spelling(pair.value_type, depth + 1)})"
    for word, data in (("seq", declared.sequence_type), ("optional", declared.optional_type)):
        if data is not None:
            return f"{word}({_spelling(proto.Container.decode(data).elem_type, depth + 1)})"
    return f"tensor({_element(declared.tensor_type.elem_type)})"


def of(declared: proto.Type) -> Kind | None:
    """None if the file leaves it open."""
    if declared.tensor_type.elem_type:
        return dtype(declared.tensor_type.elem_type)
    holds = declared.sequence_type, declared.optional_type, declared.map_type
    return _spelling(declared, 0) if any(holds) else None


def spelled(kind: Kind) -> str:
    return kind if isinstance(kind, str) else f"tensor({_element(number(kind))})"


def parsed(spelling: str) -> Kind:
    word, _, inner = spelling[:-1].partition("(")
    return dtype(number(inner)) if word == "tensor" else spelling


def encoded(kind: Kind, **shape: bytes) -> bytes:
    """As a TypeProto."""
    if not isinstance(kind, str):
        tensor = proto.encode(proto.TensorType, elem_type=number(kind), **shape)
        return proto.encode(proto.Type, tensor_type=tensor)
    word, _, inner = kind[:-1].partition("(")
    if word == "map":
        key, _, value = inner.partition(",")
        pair = proto.encode(proto.MapType, key_type=number(key), value_type=encoded(parsed(value)))
        return proto.encode(proto.Type, map_type=pair)
    field = "sequence_type" if word == "seq" else "optional_type"
    return proto.encode(
        proto.Type, **{field: proto.encode(proto.Container, elem_type=encoded(parsed(inner)))}
    )
