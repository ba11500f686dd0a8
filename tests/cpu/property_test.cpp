// Seeded random graphs, layouts, tiles and rewrite settings against the reference.
// TAILFUSE_GRAPHS sets how many.
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "ir/text_form.h"
#include "support/random_graph.h"

namespace tailfuse::testing {
namespace {

constexpr int kParts = 4;

// Whether some value may be exactly 0 in float32 but is not in float64: it underflows, or is what
// rounding leaves of a constant less its mean. Or the reverse, for the logsumexp of a log-softmax.
// Times Inf, the one is NaN and the other is not.
bool has_near_zero(const ir::Graph& graph, const Arrays& inputs) {
  ir::Graph exposed = graph;
  for (ir::Id id = 0; id < graph.size(); ++id) {
    if (graph[id].op != ir::Op::constant) exposed.add_output(id);
  }
  const auto values = reference_outputs(exposed, inputs);
  for (int o = 0; o < length(values); ++o) {
    const bool cancels = exposed[exposed.outputs()[o]].op == ir::Op::logsumexp;
    const auto is_tiny = [&](double x) { return (x != 0 || cancels) && std::abs(x) < 1e-12; };
    if (std::ranges::any_of(values[o], is_tiny)) return true;
  }
  return false;
}

void check_graphs(int part, ir::Graph (*draw)(Random&), bool with_nan) {
  const Index count = from_environment("TAILFUSE_GRAPHS", 400) / kParts;
  Index skipped = 0;
  for (Index i = 0; i < count && !::testing::Test::HasFailure(); ++i) {
    const Index seed = i * kParts + part + (with_nan ? Index{1} << 40 : 0);
    SCOPED_TRACE(concat("seed ", seed));
    Random random(seed);
    const ir::Graph graph = draw(random);
    const std::vector<Layout> layouts = {Layout::row_major, Layout::channels_last,
                                         Layout::scattered};
    Arrays inputs = random_inputs(graph, random, random.pick(layouts));
    if (with_nan) {
      Array& spoilt = inputs[random.one_in(2) ? 0 : random.between(0, length(inputs) - 1)];
      spoilt[random.between(0, spoilt.size() - 1)] = random.pick<float>({NAN, INFINITY, -INFINITY});
    }
    const auto expected = reference_outputs(graph, inputs);
    if (is_ill_conditioned(graph, inputs, expected, random) ||
        (with_nan && has_near_zero(graph, inputs))) {
      ++skipped;
      continue;
    }
    for (const cpu::Kernels* kernels : all_kernels()) {
      Trial trial{.kernels = kernels,
                  .layout = random.pick(layouts),
                  .rewrites = random_rewrites(random),
                  .frozen = random.one_in(2),
                  .upset = random.one_in(4) ? nullptr : &random};
      expect_outputs(graph, inputs, expected, trial);
    }
  }
  EXPECT_LE(skipped, count / 10 + 1);
}

class Property : public ::testing::TestWithParam<int> {};

TEST_P(Property, ContractionsMatchReference) {
  check_graphs(GetParam(), random_contraction, false);
}
TEST_P(Property, GraphsMatchReference) { check_graphs(GetParam(), random_graph, false); }
TEST_P(Property, NanAndInfLandWhereTheReferencePutsThem) {
  check_graphs(GetParam(), random_graph, true);
}

TEST_P(Property, LinearTailsMatchReference) {
  check_graphs(GetParam(), random_linear_tail, GetParam() % 2 == 1);
}

TEST_P(Property, PrintedGraphsReadBackTheSame) {
  Random random(GetParam());
  for (int i = 0; i < 50; ++i) {
    const ir::Graph graph = random_graph(random);
    const ir::Graph again = ir::parse(ir::print(graph), "printed");
    ASSERT_EQ(ir::print(again), ir::print(graph));
    const Arrays inputs = random_inputs(graph, random);
    if (i >= 5) continue;
    const auto before = reference_outputs(graph, inputs)[0];
    const auto after = reference_outputs(again, inputs)[0];
    ASSERT_TRUE(std::ranges::equal(before, after,
                                   [](double a, double b) { return error_ratio(a, b) == 0; }));
  }
}

TEST(RandomGraphs, DrawEveryOpThatUsersMayApply) {
  std::set<ir::Op> drawn;
  for (Index seed = 0; seed < 400; ++seed) {
    Random random(seed);
    const ir::Graph graph = random_graph(random);
    for (ir::Id id = 0; id < graph.size(); ++id) drawn.insert(graph[id].op);
  }
  for (const ir::OpInfo& row : ir::all_ops())
    EXPECT_TRUE(drawn.contains(row.op) || !ir::find_op(row.name)) << row.name;
}

INSTANTIATE_TEST_SUITE_P(Seeds, Property, ::testing::Range(0, kParts));

}  // namespace
}  // namespace tailfuse::testing
