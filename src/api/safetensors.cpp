#include "api/safetensors.h"

#include <charconv>
#include <set>
#include <utility>
#include <vector>

namespace tailfuse::safetensors {
namespace {

constexpr int kDeepestJson = 32;

class JsonReader {
 public:
  explicit JsonReader(std::string_view text) : text_(text) {}

  // Calls `read_value` with each key.
  template <class ReadValue>
  void object(ReadValue read_value) {
    std::set<std::string> keys;
    items("{", "}", [&] {
      const std::string key = string();
      require(keys.insert(key).second, "its header is damaged: ", key, " appears twice");
      expect(":");
      read_value(key);
    });
  }

  std::string string() {
    expect("\"");
    std::string result;
    for (unsigned code = next_byte(); code != '"'; code = next_byte()) {
      if (code < ' ') expected("the end of a string");
      const bool is_escape = code == '\\';
      if (is_escape) code = escape();
      if (code >= ' ' && code <= '~' && code != '\\') {
        result += static_cast<char>(code);
      } else {
        result += is_escape ? "\\u" : "\\x";
        for (int shift = is_escape ? 12 : 4; shift >= 0; shift -= 4)
          result += "0123456789abcdef"[(code >> shift) % 16];
      }
    }
    return result;
  }

  Shape counts() {
    Shape list;
    items("[", "]", [&] {
      skip_blanks();
      Index& count = list.emplace_back();
      if (!read_number(text_.size(), count) || count < 0) expected("a count");
    });
    return list;
  }

  void skip_value(int depth = 0) {
    if (depth > kDeepestJson) expected("less nesting");
    if (comes("{")) return object([&](const std::string&) { skip_value(depth + 1); });
    if (comes("[")) return items("[", "]", [&] { skip_value(depth + 1); });
    double number = 0;
    if (comes("\"")) {
      string();
    } else if (!accept("null") && !accept("true") && !accept("false") &&
               !read_number(text_.size(), number)) {
      expected("a value");
    }
  }

  void expect_end() {
    skip_blanks();
    if (at_ != text_.size()) expected("its end");
  }

 private:
  [[noreturn]] void expected(std::string_view what) const {
    fail("its header is damaged: expected ", what, " at byte ", kLengthBytes + at_);
  }

  void skip_blanks() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool comes(std::string_view token) {
    skip_blanks();
    return text_.substr(at_).starts_with(token);
  }

  bool accept(std::string_view token) {
    if (!comes(token)) return false;
    at_ += token.size();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) expected(concat("'", token, "'"));
  }

  template <class ReadItem>
  void items(std::string_view open, std::string_view close, ReadItem read_item) {
    expect(open);
    if (accept(close)) return;
    do {
      read_item();
    } while (accept(","));
    expect(close);
  }

  // From at most `most` bytes.
  template <class T, class... Base>
  bool read_number(std::size_t most, T& value, Base... base) {
    const std::string_view rest = text_.substr(at_, most);
    const char* begin = std::to_address(rest.begin());
    const auto [stop, error] = std::from_chars(begin, std::to_address(rest.end()), value, base...);
    at_ += stop - begin;
    return error == std::errc{};
  }

  unsigned next_byte() {
    if (at_ == text_.size()) expected("the end of a string");
    return static_cast<unsigned char>(text_[at_++]);
  }

  unsigned escape() {
    constexpr std::string_view kLetters = "\"\\/bfnrt";
    constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
    const auto letter = static_cast<char>(next_byte());
    if (const std::size_t i = kLetters.find(letter); i != std::string_view::npos)
      return kMeanings[i];
    const std::size_t end = at_ + 4;
    unsigned code = 0;
    if (letter != 'u' || !read_number(4, code, 16) || at_ != end) expected("an escape");
    return code;
  }

  std::string_view text_;
  std::size_t at_ = 0;
};

bool takes_bytes(const Shape& shape, Dtype dtype, Index bytes) {
  if (contains(shape, 0)) return bytes == 0;
  Index product = about(dtype).bytes;
  for (const Index extent : shape) {
    if (__builtin_mul_overflow(product, extent, &product)) return false;
  }
  return product == bytes;
}

Tensor read_tensor(JsonReader& json, const std::string& name, Index data_start) {
  std::string dtype;
  std::optional<Shape> shape;
  Shape range;
  json.object([&](const std::string& key) {
    if (key == "dtype") {
      dtype = json.string();
    } else if (key == "shape") {
      shape = json.counts();
    } else if (key == "data_offsets") {
      range = json.counts();
    } else {
      json.skip_value();
    }
  });
  if (dtype.empty() || !shape || range.size() != 2)
    fail("its header is damaged: ", name, " needs a dtype, a shape and two data_offsets");
  const std::optional<Dtype> known = find_dtype(&DtypeInfo::in_safetensors, dtype);
  require(range[0] <= range[1] && range[1] <= kMaxElements &&
              (!known || takes_bytes(*shape, *known, range[1] - range[0])),
          "its header is damaged: ", name, " of shape ", *shape, " cannot have the data_offsets ",
          range);
  return {std::move(dtype), std::move(*shape), data_start + range[0], data_start + range[1]};
}

// A wrong length, or bytes that a transfer added or lost, would shift every value.
void check_coverage(const Header& header, Index data_start, Index file_bytes) {
  std::vector<const Header::value_type*> in_order;
  for (const auto& entry : header) in_order.push_back(&entry);
  std::ranges::sort(in_order, {}, [](const Header::value_type* entry) {
    return std::pair(entry->second.begin, entry->second.end);
  });
  Index end = data_start;
  for (const Header::value_type* entry : in_order) {
    const auto& [name, tensor] = *entry;
    require(tensor.begin == end, "its header is damaged: ", name, " starts at byte ", tensor.begin,
            ", but what precedes it ends at ", end);
    require(tensor.end <= file_bytes, "is too short: it has ", file_bytes, " bytes, but ", name,
            " of shape ", tensor.shape, " takes those from ", tensor.begin, " to ", tensor.end);
    end = tensor.end;
  }
  require(end == file_bytes, "is damaged: it has ", file_bytes,
          " bytes, but its header accounts for ", end);
}

}  // namespace

Header parse_header(std::string_view json, Index file_bytes) {
  const Index data_start = kLengthBytes + std::ssize(json);
  Header header;
  JsonReader reader(json);
  reader.object([&](const std::string& name) {
    if (name == "__metadata__") return reader.skip_value();
    header[name] = read_tensor(reader, name, data_start);
  });
  reader.expect_end();
  check_coverage(header, data_start, file_bytes);
  return header;
}

}  // namespace tailfuse::safetensors
