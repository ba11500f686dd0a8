// Any safetensors header is either refused with a printable message, or gives tensors that fill
// the rest of the file. An input is the size of the data, a blank, and the header's JSON.
#include <cstdint>
#include <cstdlib>
#include <stdexcept>

#include "api/safetensors.h"

namespace tailfuse::safetensors {
namespace {

void check(bool holds, const std::string& what) {
  if (!holds) throw std::logic_error(what);
}

void try_header(std::string_view json, Index data_bytes) {
  const Index start = kLengthBytes + length(json);
  Header header;
  try {
    header = parse_header(json, start + data_bytes);
  } catch (const Error& error) {
    const std::string message = error.what();
    return check(std::ranges::all_of(message, [](char c) { return c >= ' ' && c <= '~'; }),
                 message);
  }
  Index total = 0;
  for (const auto& [name, tensor] : header) {
    check(start <= tensor.begin && tensor.begin <= tensor.end && tensor.end <= start + data_bytes,
          name + " lies outside the data");
    const Index bytes = tensor.end - tensor.begin;
    check(tensor.dtype != "F32" ||
              bytes == (contains(tensor.shape, 0) ? 0 : 4 * element_count(tensor.shape)),
          name + " does not have its shape's size");
    total += bytes;
  }
  check(total == data_bytes, "the tensors do not fill the file");
}

}  // namespace
}  // namespace tailfuse::safetensors

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const auto data_bytes = std::strtoull(std::string(text).c_str(), nullptr, 10) % (1ULL << 50);
  tailfuse::safetensors::try_header(text.substr(text.find(' ') + 1),
                                    static_cast<tailfuse::Index>(data_bytes));
  return 0;
}
