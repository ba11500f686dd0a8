"""A model's bytes without its large tensors, each of which then says where its data lies.

Protobuf parses only what is in memory, and copies each tensor in and out again. This way a weight
goes from the file straight into its array. Whatever looks unusual is left as it is, for protobuf
to judge.
"""

from typing import BinaryIO, NamedTuple

from tailfuse.onnx.messages import pb

SPAN = "tailfuse.span"  # A key of external data. Its value is an offset and a length.

_LARGE = 4096  # Bytes.
_MOST_NESTED = 100
_MOST_FIELDS = 64  # A tensor, node or attribute with more is a list of numbers, and slow to walk.
_VARINT, _SIZED = 0, 2  # Wire types.
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_HEAD = 20  # A field's key and its length.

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


def _decoded(head: bytes, at: int) -> tuple[int, int]:
    """The varint that starts there, and where it ends."""
    value = shift = 0
    while (byte := head[at]) & 0x80:
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | byte << shift, at + 1


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)


def _copied(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _fields(file: BinaryIO, kind: str, at: int, end: int) -> list[_Field]:
    """All of a tensor's, and the large ones of other messages. An unusual message has none."""
    found, count, window, window_start = [], 0, b"", at
    most = _MOST_FIELDS if kind in ("tensor", "node", "attribute") else end
    while at < end:
        if at + _LONGEST_HEAD > window_start + len(window):
            window, window_start = _copied(file, at, at + _LARGE), at
        try:
            key, used = _decoded(window, at - window_start)
            value, wire = 0, key & 7
            if wire in (_SIZED, _VARINT):
                value, used = _decoded(window, used)
            else:
                used += _FIXED_BYTES[wire]
        except LookupError:
            return []
        start, at, count = at, window_start + used + (value if wire == _SIZED else 0), count + 1
        if key < 8 or at > end or count > most:
            return []
        if kind == "tensor" or at - start > _LARGE:
            found.append(_Field(key >> 3, start, value, at, wire == _SIZED))
    return found


def _tensor(file: BinaryIO, start: int, end: int) -> bytes:
    fields = _fields(file, "tensor", start, end)
    types = [each.value for each in fields if each.number == _DATA_TYPE]
    movable = (_RAW_DATA, _FLOAT_DATA) if types == [pb.TensorProto.FLOAT] else (_RAW_DATA,)
    match [each for each in fields if each.number in (_FLOAT_DATA, _RAW_DATA, _EXTERNAL_DATA)]:
        case [data] if data.number in movable and data.is_sized:
            place = pb.TensorProto(data_location=pb.TensorProto.EXTERNAL)
            place.external_data.add(key=SPAN, value=f"{data.end - data.value} {data.value}")
            rest = _copied(file, start, data.start) + _copied(file, data.end, end)
            return rest + bytes(place.SerializeToString())
    return _copied(file, start, end)


def _message(file: BinaryIO, kind: str, start: int, end: int, depth: int) -> bytes:
    if kind == "tensor":
        return _tensor(file, start, end)
    pieces = []
    for field in _fields(file, kind, start, end) if depth < _MOST_NESTED else ():
        if field.is_sized and (part := _PARTS[kind].get(field.number)):
            inner = _message(file, part, field.end - field.value, field.end, depth + 1)
            head = _encoded(field.number << 3 | _SIZED) + _encoded(len(inner))
            pieces += [_copied(file, start, field.start), head, inner]
            start = field.end
    return b"".join([*pieces, _copied(file, start, end)])


def read(file: BinaryIO, size: int) -> bytes:
    return _message(file, "model", 0, size, 0)
