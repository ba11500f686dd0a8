// Strassen's algorithm for y = x * transpose(w), as a list of products.
#pragma once

#include <vector>

#include "base/sizes.h"

namespace tailfuse::cpu::streamed {

inline constexpr int kMostStrassenLevels = 3;

// One of the 2^levels by 2^levels parts of a matrix, added or subtracted.
struct Part {
  Index row = 0;
  Index column = 0;
  float sign = 1;
  // Of y: whether no earlier product goes there, and no later one.
  bool is_first = false;
  bool is_last = false;
};

// (sum of x) * transpose(sum of w) is added to each of y.
struct StrassenProduct {
  std::vector<Part> x;
  std::vector<Part> w;
  std::vector<Part> y;
  std::vector<Part> new_w{};  // Those of w that no earlier product has.
};

// All 7^levels of them.
const std::vector<StrassenProduct>& strassen_products(int levels);

}  // namespace tailfuse::cpu::streamed
