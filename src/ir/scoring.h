// What an `attend` op does between its two products.
//
// Its operands are q [..., queries, depth], k [..., keys, depth], v [..., keys, width], and then
// numbers and tensors that broadcast to the scores. All tensors have one rank. A leading extent of
// k or v may divide that of q, and each of its indices then serves so many neighbours.
#pragma once

#include <array>
#include <vector>

#include "ir/op.h"

namespace tailfuse::ir {

struct Scoring {
  static constexpr int kFirstSide = 3;  // Among the operands.
  static constexpr int kScores = 0;

  // An argument is kScores, the position of an operand from kFirstSide on, or ~i for map i's
  // result.
  struct Map {
    Op op = Op::copy;
    std::array<int, 3> arguments{};
    bool operator==(const Map&) const = default;
  };

  // Which rows get weights of zero, where a plain softmax would give NaN.
  enum class Zeroed : std::uint8_t { none, fully_masked, all };

  std::vector<Map> maps{};  // The last gives the scores that the softmax takes.
  Zeroed zeroed = Zeroed::none;

  bool operator==(const Scoring&) const = default;
};

}  // namespace tailfuse::ir
