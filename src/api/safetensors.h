// The header of a safetensors file: its length in 8 bytes, then a JSON object of tensors by name.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "ir/dtype.h"

namespace tailfuse::safetensors {

inline constexpr Index kLengthBytes = 8;
inline constexpr Index kMaxHeaderBytes = 100'000'000;  // The format's own limit.

struct Tensor {
  std::string dtype{};
  Shape shape{};
  Index begin = 0;  // In bytes, from the start of the file.
  Index end = 0;
};

// A character of a name that is not printable ASCII, as every param's is, is spelt as an escape.
using Header = std::map<std::string, Tensor>;

// Fails unless the tensors fill the rest of the file, and each of a known type has its shape's
// size.
Header parse_header(std::string_view json, Index file_bytes);

}  // namespace tailfuse::safetensors
