// Protobuf's wire format as Python objects. See onnx/proto.py, which has the schema.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <deque>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings.h"

namespace nb = nanobind;

namespace tailfuse {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int kMostNested = 100;  // As in protobuf.

enum class Wire : std::uint8_t { kVarint = 0, kFixed8 = 1, kSized = 2, kFixed4 = 5 };
enum class Kind : std::uint8_t { kInt64, kInt32, kFloat, kDouble, kText, kBytes, kMessage };

Wire wire_of(Kind kind) {
  if (kind == Kind::kInt64 || kind == Kind::kInt32) return Wire::kVarint;
  if (kind == Kind::kFloat) return Wire::kFixed4;
  return kind == Kind::kDouble ? Wire::kFixed8 : Wire::kSized;
}

class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] bool done() const { return rest_.empty(); }
  [[nodiscard]] std::size_t left() const { return rest_.size(); }

  // A field's number and wire type.
  std::pair<std::size_t, Wire> key() {
    const std::uint64_t key = varint();
    if (key < 8 || key > UINT32_MAX) throw nb::value_error("a field has no valid number");
    return {key >> 3, static_cast<Wire>(key & 7)};
  }

  std::uint64_t varint() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<std::uint8_t>(take(1)[0]);
      value |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    throw nb::value_error("a number has more than ten bytes");
  }

  // The bytes of one value.
  std::string_view value(Wire wire) {
    switch (wire) {
      case Wire::kVarint: {
        const std::string_view before = rest_;
        varint();
        return before.substr(0, before.size() - rest_.size());
      }
      case Wire::kFixed8:
        return take(8);
      case Wire::kSized:
        return take(varint());
      case Wire::kFixed4:
        return take(4);
    }
    throw nb::value_error("a field has an unknown wire type");
  }

 private:
  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) throw nb::value_error("a field ends past its message");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

struct Message;

struct Field {
  nb::object name;  // Null for a number that is skipped.
  Kind kind = Kind::kBytes;
  bool is_repeated = false;
  const Message* message = nullptr;
};

struct Message {
  nb::handle type;
  bool is_choice = false;
  std::vector<Field> fields;  // By number.
};

template <class Float>
nb::object to_float(std::string_view bytes) {
  std::array<char, sizeof(Float)> own{};
  bytes.copy(own.data(), own.size());
  return nb::float_(std::bit_cast<Float>(own));
}

nb::object scalar(Kind kind, std::string_view bytes) {
  switch (kind) {
    case Kind::kInt64:
      return nb::int_(static_cast<std::int64_t>(Cursor(bytes).varint()));
    case Kind::kInt32:
      return nb::int_(static_cast<std::int32_t>(Cursor(bytes).varint()));
    case Kind::kFloat:
      return to_float<float>(bytes);
    case Kind::kDouble:
      return to_float<double>(bytes);
    case Kind::kText:
      return checked(PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()),
                                          "backslashreplace"));
    default:
      return nb::bytes(bytes.data(), bytes.size());
  }
}

// What `values` has for the field, which `make` first supplies.
template <class Make>
nb::handle entry(const nb::dict& values, const Field& field, Make make) {
  if (PyObject* const found = PyDict_GetItem(values.ptr(), field.name.ptr())) return found;
  const nb::object made = make();
  values[field.name] = made;
  return made.ptr();
}

class Decoder {
 public:
  const Message& message_of(nb::handle type) {
    for (const Message& known : messages_)
      if (known.type.is(type)) return known;
    Message& message = messages_.emplace_back();
    message.type = type;
    message.is_choice = nb::cast<bool>(type.attr("is_choice"));
    for (const auto [name, spec] : nb::cast<nb::dict>(type.attr("fields"))) {
      Field field{.name = nb::borrow(name), .is_repeated = nb::cast<bool>(spec[2])};
      if (const nb::object kind = spec[1]; nb::isinstance<nb::int_>(kind)) {
        field.kind = static_cast<Kind>(nb::cast<int>(kind));
      } else {
        field.kind = Kind::kMessage;
        field.message = &message_of(kind());
      }
      const auto number = nb::cast<std::size_t>(spec[0]);
      message.fields.resize(std::max(message.fields.size(), number + 1));
      message.fields[number] = std::move(field);
    }
    return message;
  }

  // As in protobuf, a list grows, a message merges, and any other field's last value counts.
  void merge(nb::handle object, const Message& message, std::string_view bytes, int depth) const {
    if (depth > kMostNested) throw nb::value_error("messages nest too deep");
    const auto values = nb::borrow<nb::dict>(nb::getattr(object, dict_name_));
    for (Cursor cursor(bytes); !cursor.done();) {
      const auto [number, wire] = cursor.key();
      const std::string_view value = cursor.value(wire);
      if (number >= message.fields.size() || !message.fields[number].name) continue;
      const Field& field = message.fields[number];
      const bool is_packed = field.is_repeated && wire == Wire::kSized;
      if (wire != wire_of(field.kind) && !is_packed) continue;
      if (message.is_choice && !values.contains(field.name)) PyDict_Clear(values.ptr());
      add(values, field, value, depth);
    }
  }

 private:
  void add(const nb::dict& values, const Field& field, std::string_view bytes, int depth) const {
    const Wire wire = wire_of(field.kind);
    if (!field.is_repeated) {
      if (field.message == nullptr) {
        values[field.name] = scalar(field.kind, bytes);
      } else {
        merge(entry(values, field, field.message->type), *field.message, bytes, depth + 1);
      }
    } else if (wire == Wire::kFixed4 || wire == Wire::kFixed8) {
      if (bytes.size() % (wire == Wire::kFixed4 ? 4 : 8) != 0)
        throw nb::value_error("a list ends within a number");
      auto all = nb::borrow<nb::bytearray>(entry(values, field, [] { return nb::bytearray(); }));
      const std::size_t size = all.size();
      all.resize(size + bytes.size());
      bytes.copy(static_cast<char*>(all.data()) + size, bytes.size());
    } else {
      auto all = nb::borrow<nb::list>(entry(values, field, [] { return nb::list(); }));
      if (wire == Wire::kVarint) {
        for (Cursor packed(bytes); !packed.done();)
          all.append(scalar(field.kind, packed.value(wire)));
      } else if (field.message == nullptr) {
        all.append(scalar(field.kind, bytes));
      } else {
        const nb::object item = field.message->type();
        merge(item, *field.message, bytes, depth + 1);
        all.append(item);
      }
    }
  }

  std::deque<Message> messages_;
  nb::object dict_name_ = checked(PyUnicode_InternFromString("__dict__"));
};

// The fields of `least` bytes or more in a stretch of a file, of which it reads only their heads.
nb::list find_fields(const nb::callable& read, std::size_t at, std::size_t end, std::size_t least,
                     std::size_t most) {
  constexpr std::size_t kWindow = 4096, kLongestHead = 20;
  nb::list found;
  nb::bytes window;
  for (std::size_t count = 0, window_start = at, window_end = at; at < end; ++count) {
    if (count == most) throw nb::value_error("a message has too many fields");
    if (std::min(at + kLongestHead, end) > window_end) {
      window = nb::cast<nb::bytes>(read(at, std::min(at + kWindow, end)));
      window_start = at;
      window_end = at + window.size();
    }
    Cursor cursor(std::string_view(window.c_str(), window.size()).substr(at - window_start));
    const auto [number, wire] = cursor.key();
    std::uint64_t value = 0;
    if (wire == Wire::kVarint || wire == Wire::kSized) {
      value = cursor.varint();
    } else {
      cursor.value(wire);
    }
    const std::size_t start = std::exchange(at, window_end - cursor.left());
    if (wire == Wire::kSized) {
      if (value > end - at) throw nb::value_error("a field ends past its message");
      at += value;
    }
    if (at - start >= least)
      found.append(nb::make_tuple(number, start, value, at, wire == Wire::kSized));
  }
  return found;
}

}  // namespace

void bind_wire(nb::module_& m) {
  m.def("find_fields", &find_fields);
  m.def("decode_message", [](const nb::type_object& type, const nb::bytes& data) {
    Decoder decoder;
    nb::object object = type();
    decoder.merge(object, decoder.message_of(type), {data.c_str(), data.size()}, 0);
    return object;
  });
}

}  // namespace tailfuse
