"""A model's bytes without its large tensors, each of which then says where its data lies.

Only what is in memory can be decoded. This way a weight goes from the file straight into its array.
Whatever looks unusual is left as it is, for the decoder to judge.
"""

import functools
from typing import BinaryIO, NamedTuple

from tailfuse import _core
from tailfuse.onnx import proto

SPAN = "tailfuse.span"  # A key of external data. Its value is an offset and a length.

_LARGE = 1 << 14  # Bytes. A smaller tensor takes longer to move than to copy.
_MOST_NESTED = 100
_MOST_FIELDS = 64  # A tensor, node or attribute with more is a list of numbers, which cannot move.

_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _EXTERNAL_DATA = 2, 4, 9, 13  # Fields of a tensor.
# For each message, by number, the fields that may lead to a tensor.
_PARTS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}


class _Field(NamedTuple):
    number: int
    start: int  # Of its key.
    value: int  # A number itself, or else the length of its contents, which lie at its end.
    end: int
    is_sized: bool


def _copied(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _fields(file: BinaryIO, kind: str, at: int, end: int) -> list[_Field]:
    """All of a tensor's, and the large ones of other messages. An unusual message has none."""
    least = 0 if kind == "tensor" else _LARGE
    most = _MOST_FIELDS if kind in ("tensor", "node", "attribute") else end
    try:
        found = _core.find_fields(functools.partial(_copied, file), at, end, least, most)
    except ValueError:
        return []
    return list(map(_Field._make, found))


def _tensor(file: BinaryIO, start: int, end: int) -> bytes:
    fields = _fields(file, "tensor", start, end)
    types = [each.value for each in fields if each.number == _DATA_TYPE]
    movable = (_RAW_DATA, _FLOAT_DATA) if types == [proto.FLOAT] else (_RAW_DATA,)
    match [each for each in fields if each.number in (_FLOAT_DATA, _RAW_DATA, _EXTERNAL_DATA)]:
        case [data] if data.number in movable and data.is_sized:
            span = f"{data.end - data.value} {data.value}"
            entry = proto.encode(proto.Entry, key=SPAN, value=span)
            place = proto.encode(proto.Tensor, external_data=entry, data_location=proto.EXTERNAL)
            return _copied(file, start, data.start) + _copied(file, data.end, end) + place
    return _copied(file, start, end)


def _message(file: BinaryIO, kind: str, start: int, end: int, depth: int) -> bytes:
    if kind == "tensor":
        return _tensor(file, start, end)
    pieces = []
    for field in _fields(file, kind, start, end) if depth < _MOST_NESTED else ():
        if field.is_sized and (part := _PARTS[kind].get(field.number)):
            inner = _message(file, part, field.end - field.value, field.end, depth + 1)
            pieces += [_copied(file, start, field.start), proto.field(field.number, inner)]
            start = field.end
    return b"".join([*pieces, _copied(file, start, end)])


def read(file: BinaryIO, size: int) -> bytes:
    return _message(file, "model", 0, size, 0)
