// The error budget trusts each op's slope, so the op table must not understate it.
#include <gtest/gtest.h>

#include <cmath>

#include "budget/slopes.h"
#include "reference/reference.h"

namespace tailfuse::testing {
namespace {

TEST(Slopes, NoPointwiseOpIsSteeperThanItsRowSays) {
  constexpr double kStep = 1e-6;
  const std::vector<double> further = {0.5, 3};
  for (const ir::OpInfo& row : ir::all_ops()) {
    if (row.kind != ir::Kind::map || row.op == ir::Op::where || row.has(ir::kNoFloats)) continue;
    if (ir::rounds_to_16_bits(row.op)) continue;  // On average they pass an error on as it is.
    SCOPED_TRACE(row.name);
    ir::Graph graph;
    ir::Node node{.op = row.op};
    node.operands.push_back(graph.add({.op = ir::Op::input, .attributes = {.shape = {1}}}));
    for (int i = 1; i < row.min_operands; ++i)
      node.operands.push_back(graph.add({.op = ir::Op::constant, .value = further[i - 1]}));
    const budget::Slope slope = budget::slope_of(graph, graph.add(node), 0);
    EXPECT_TRUE(std::isfinite(slope.steepest)) << "its slope varies, but has no rule";
    if (row.slope == ir::kVaries && !slope.terms.empty()) continue;

    const auto f = [&](double x) {
      return reference::pointwise(row.op, x, further[0], further[1]);
    };
    double steepest = 0;
    for (int i = -2000; i < 2000; ++i) {
      const double x = (i + 0.5) / 100;  // Between the round numbers, where an op may jump.
      steepest = std::max(steepest, std::abs(f(x + kStep) - f(x)) / kStep);
    }
    EXPECT_LE(steepest, slope.steepest + kStep);
  }
}

}  // namespace
}  // namespace tailfuse::testing
