"""The core's decoder of ONNX's messages, against protobuf's."""

import io
import random
import struct

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx_helpers import function, model_from

import tailfuse
from tailfuse.onnx import outline, proto, reading

TEXT = """(float[n, 3] x, bool on, seq(float[2]) many) => (float[n, ?] y) {
    a = LeakyRelu<alpha = 0.25>(x)
    b = Any<floats = [1.5, -2.0], ints = [-1, 4000000000], texts = ["é", ""], text = "t">(a, , w)
    c = Constant<value = int32[2] {-7, 7}>()
    y = If(on) <then_branch = p () => (u) { u = local.f(a) },
        else_branch = q () => (v) { v = Neg(c) }>
}""" + function("f <k: int = 3> (a) => (b) { b = Flatten<axis: int = @k>(a) }")


def sample():
    model = model_from(TEXT, w=np.ones((2, 3), np.float32))
    model.model_version, model.doc_string = -5, "中"
    onnx.helper.set_model_props(model, {"key": "value"})
    for kind, values in [
        (1, [0.5]),
        (7, [-(2**63)]),
        (8, [b"s"]),
        (11, [1e300]),
        (13, [2**64 - 1]),
    ]:
        model.graph.initializer.append(onnx.helper.make_tensor(f"t{kind}", kind, [1], values))
    return model.SerializeToString()


def assert_same(ours, theirs):
    for name, field in ours.fields.items():
        own, other = getattr(ours, name), getattr(theirs, name)
        described = theirs.DESCRIPTOR.fields_by_name[name]
        assert field.number == described.number, name
        if not field.is_repeated:
            if described.enum_type and own not in described.enum_type.values_by_number:
                continue  # Protobuf sets it aside.
            assert (name in vars(ours)) == theirs.HasField(name), name
            own, other = ([own], [other]) if theirs.HasField(name) else ([], [])
        elif isinstance(own, bytes | bytearray):
            own = np.frombuffer(
                own, "f4" if described.type == described.TYPE_FLOAT else "f8"
            ).tolist()
        for mine, its in zip(own, other, strict=True):
            if isinstance(mine, proto.Message):
                assert_same(mine, its)
            elif isinstance(mine, str) and isinstance(its, bytes):
                assert mine == its.decode(errors="backslashreplace"), name
            elif name == "uint64_data":
                assert mine % 2**64 == its
            elif not described.message_type:
                assert repr(mine) == repr(its), name


def mutated(data, rng):
    at = rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        case 2:
            return data[:at] + rng.randbytes(1) + data[at + 1 :]
    return data + mutated(data, rng)  # Protobuf merges the two.


def test_it_agrees_with_protobuf_on_damaged_files():
    data, rng, counts = sample(), random.Random(0), {"read": 0, "refused": 0}
    for each in [data, data * 2, *(mutated(data, rng) for _ in range(3000))]:
        try:
            theirs = onnx.ModelProto.FromString(each)
        except DecodeError:
            theirs = None
        try:
            ours = proto.Model.decode(each)
        except tailfuse.Error:
            counts["refused"] += 1
            assert theirs is None or has_a_group(theirs)
            continue
        if theirs is not None:  # Or else the damage may lie in a part that is skipped.
            counts["read"] += 1
            assert_same(ours, theirs)
    assert min(counts.values()) > 500


def has_a_group(message):
    """No ONNX file has this wire type, which protobuf would skip."""
    parts = [
        each
        for field, value in message.ListFields()
        if field.message_type
        for each in ([value] if hasattr(value, "ListFields") else value)
    ]
    return any(x.wire_type == 3 for x in UnknownFieldSet(message)) or any(map(has_a_group, parts))


def test_lists_may_be_packed_or_not():
    one = b"\x25" + struct.pack("f", 1)
    data = proto.field(1, 2) + proto.field(1, b"\x03\x80\x01") + one + proto.field(4, one[1:] * 2)
    tensor = proto.Tensor.decode(data)
    assert (tensor.dims, tensor.float_data) == ([2, 3, 128], struct.pack("3f", 1, 1, 1))


def test_a_later_kind_displaces_an_earlier_one():
    data = proto.encode(proto.Dimension, dim_value=3, dim_param="n")
    assert vars(proto.Dimension.decode(data)) == {"dim_param": "n"}


def test_deep_nesting_is_an_error():
    graph = b""
    for _ in range(3000):
        node = proto.encode(proto.Node, attribute=proto.encode(proto.Attribute, g=graph))
        graph = proto.encode(proto.Graph, node=node)
    with pytest.raises(tailfuse.Error, match="damaged"):
        tailfuse.load(proto.encode(proto.Model, graph=graph))


@pytest.mark.parametrize("size", [2**31, 2**63, 2**64 - 1])
def test_a_length_past_the_end_is_an_error(size):
    data = b"\x3a" + proto.varint(size) + bytes(5000)
    assert outline.read(io.BytesIO(data), len(data)) == data
    with pytest.raises(tailfuse.Error, match="cut short"):
        tailfuse.load(data)


def test_damage_in_a_skipped_part_is_an_error_once_it_is_needed():
    data = model_from("(float[2] x) => (y) { y = Neg(x) }").SerializeToString()
    program = tailfuse.load(data + proto.field(7, proto.field(13, b"\xff")))
    np.testing.assert_array_equal(program(np.ones(2, np.float32)), [-1, -1])
    with pytest.raises(tailfuse.Error, match="<bytes>: damaged"):
        print(program.outputs)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("kind", [1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16])
def test_every_type_of_tensor_is_read_as_onnx_reads_it(kind, raw):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
    values = np.array([0, 1, -1, 100, -100, 3]).astype(dtype)
    model = model_from("(float[6] x) => (y) { f = Cast<to = 1>(t)\n y = Add(x, f) }")
    given = values.tobytes() if raw else values
    model.graph.initializer.append(onnx.helper.make_tensor("t", kind, [6], given, raw=raw))
    constants = reading.read_bytes(model.SerializeToString()).body.constants
    np.testing.assert_array_equal(constants["f"], values.astype(np.float32))
