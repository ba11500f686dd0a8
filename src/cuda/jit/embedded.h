// What the build puts into the library; cmake/embed.cmake writes the definitions.
#pragma once

#include <span>
#include <string_view>

namespace tailfuse::cuda {

struct EmbeddedHeader {
  const char* name;  // As it is included.
  const char* text;
};

// Those of kernels/ and of math/.
std::span<const EmbeddedHeader> embedded_headers();

// SHA-256 over those headers and the code that plans and launches their kernels.
std::string_view source_hash();

// Whether gpu-results/ records that this very source passed on such a GPU, as in "sm_90a".
bool has_recorded_pass(std::string_view architecture);

}  // namespace tailfuse::cuda
