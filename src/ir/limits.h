// What a graph from outside may hold, as docs/graph-format.md states it. Rank and tensor size are
// in base/sizes.h.
#pragma once

#include <cstddef>

namespace tailfuse::ir {

inline constexpr std::size_t kMaxTextBytes = std::size_t{64} << 20;
inline constexpr int kMaxNodes = 250'000;
inline constexpr int kMaxListEntries = 4096;  // Operands, outputs, and entries of an attribute.
inline constexpr std::size_t kMaxNameBytes = 1024;
inline constexpr std::size_t kMaxFileNameBytes = 255;

}  // namespace tailfuse::ir
