#include "plan/strassen.h"

#include <array>
#include <set>

namespace tailfuse::plan {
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

}  // namespace

Shape matrix_box(const Shape& domain, Index rows, Index columns) {
  Shape box = domain;
  box.back() = std::min(columns, domain.back());
  for (int axis = length(box) - 2; axis >= 0; --axis) {
    box[axis] = ceil_div(domain[axis], ceil_div(domain[axis], std::max<Index>(rows, 1)));
    rows = box[axis] < domain[axis] ? 1 : rows / box[axis];
  }
  return box;
}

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

}  // namespace tailfuse::plan
