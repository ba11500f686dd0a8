// What the planner may do beyond multiplying directly.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <string>

namespace tailfuse::cpu {

enum class Use : std::uint8_t { never, if_it_pays, wherever_possible };

// A graph's part in a step of training.
struct Training {
  // Its results are gradients, whose tolerance is relative to their norms.
  bool is_backward = false;
  int saved_outputs = 0;  // So many at the end serve only a backward pass, and have that tolerance.
};

struct Policy {
  std::map<std::string, bool> forced{};  // The option `rewrites`.
  Use otherwise = Use::never;            // For what that does not name.
  bool writes_through = true;
  bool frozen = false;           // Packing a param costs nothing, for it happens once.
  bool probed = false;           // The last output is only tested for being finite.
  bool hurries = false;          // Shapes may change on each call, so a search must be short.
  double most_error = INFINITY;  // Of a method.
  bool takes_any_tiles = false;  // A convolution may have to keep those of its bands.
  Training training{};

  Use use(const char* option) const {
    const auto found = forced.find(option);
    return found == forced.end() ? otherwise : found->second ? Use::wherever_possible : Use::never;
  }
};

}  // namespace tailfuse::cpu
