#include "cpu/contraction/streamed/strassen.h"

#include <array>
#include <set>

#include "base/fork.h"

namespace tailfuse::cpu::streamed {
namespace {

std::vector<Part> refine(const std::vector<Part>& outer, const std::vector<Part>& inner) {
  std::vector<Part> parts;
  for (const Part& a : outer) {
    for (const Part& b : inner)
      parts.push_back({2 * a.row + b.row, 2 * a.column + b.column, a.sign * b.sign});
  }
  return parts;
}

void mark_uses(std::vector<StrassenProduct>& products) {
  std::set<std::pair<Index, Index>> seen_w;
  std::set<std::pair<Index, Index>> seen_y;
  for (StrassenProduct& product : products) {
    for (const Part& part : product.w) {
      if (seen_w.emplace(part.row, part.column).second) product.new_w.push_back(part);
    }
    for (Part& part : product.y) part.is_first = seen_y.emplace(part.row, part.column).second;
  }
  for (int i = length(products) - 1; i >= 0; --i) {
    for (Part& part : products[i].y) part.is_last = seen_y.erase({part.row, part.column}) > 0;
  }
}

[[maybe_unused]] const bool kProductsSurviveForks =
    finish_before_fork([] { strassen_products(0); });

}  // namespace

const std::vector<StrassenProduct>& strassen_products(int levels) {
  static const auto kByLevels = [] {
    const std::vector<StrassenProduct> seven = {
        {.x = {{0, 0}, {1, 1}}, .w = {{0, 0}, {1, 1}}, .y = {{0, 0}, {1, 1}}},
        {.x = {{1, 0}, {1, 1}}, .w = {{0, 0}}, .y = {{1, 0}, {1, 1, -1}}},
        {.x = {{1, 0}, {0, 0, -1}}, .w = {{0, 0}, {1, 0}}, .y = {{1, 1}}},
        {.x = {{0, 0}}, .w = {{1, 0}, {1, 1, -1}}, .y = {{0, 1}, {1, 1}}},
        {.x = {{0, 0}, {0, 1}}, .w = {{1, 1}}, .y = {{0, 1}, {0, 0, -1}}},
        {.x = {{0, 1}, {1, 1, -1}}, .w = {{0, 1}, {1, 1}}, .y = {{0, 0}}},
        {.x = {{1, 1}}, .w = {{0, 1}, {0, 0, -1}}, .y = {{0, 0}, {1, 0}}}};
    std::array<std::vector<StrassenProduct>, kMostStrassenLevels + 1> all;
    all[0] = {{.x = {Part{}}, .w = {Part{}}, .y = {Part{}}}};
    for (int level = 1; level <= kMostStrassenLevels; ++level) {
      for (const StrassenProduct& a : all[level - 1]) {
        for (const StrassenProduct& b : seven)
          all[level].push_back({refine(a.x, b.x), refine(a.w, b.w), refine(a.y, b.y)});
      }
    }
    for (auto& products : all) mark_uses(products);
    return all;
  }();
  return kByLevels.at(levels);
}

}  // namespace tailfuse::cpu::streamed
