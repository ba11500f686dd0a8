// Seeded random graphs, layouts, tiles and rewrite settings against the reference.
// TAILFUSE_GRAPHS sets how many, and TAILFUSE_SEED the first.
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "ir/text_form.h"
#include "support/random_graph.h"

namespace tailfuse::testing {
namespace {

constexpr int kParts = 4;

void check_graphs(int part, ir::Graph (*draw)(Random&), bool with_nan) {
  const Index share = draw == random_attention ? 2 : 1;  // Its reference is the slowest.
  const Index count = from_environment("TAILFUSE_GRAPHS", 400) / kParts / share;
  const Index first = from_environment("TAILFUSE_SEED", 0) + (with_nan ? Index{1} << 40 : 0);
  const bool is_typed = draw == random_typed_graph || draw == random_attention;
  Index skipped = 0;
  for (Index i = 0; i < count && !::testing::Test::HasFailure(); ++i) {
    const Index seed = first + i * kParts + part;
    SCOPED_TRACE(concat("seed ", seed));
    Random random(seed);
    const ir::Graph graph = draw(random);
    const std::vector<Layout> layouts = {Layout::row_major, Layout::channels_last,
                                         Layout::scattered};
    Arrays inputs = random_inputs(graph, random, random.pick(layouts));
    if (with_nan) {
      Array& spoilt = inputs[random.one_in(2) ? 0 : random.between(0, length(inputs) - 1)];
      if (spoilt.is_float() && spoilt.size() > 0)
        spoilt[random.between(0, spoilt.size() - 1)] =
            random.pick<float>({NAN, INFINITY, -INFINITY});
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
      if (is_typed && random.one_in(3)) {
        trial.rewrites[random.pick<std::string>({"winograd", "strassen", "split_batch"})] = true;
      }
      expect_outputs(graph, inputs, expected, trial);
    }
  }
  EXPECT_LE(skipped, is_typed ? count / 5 + 2 : count / 10 + 1);  // Steps take the more.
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

TEST_P(Property, TypedGraphsMatchReference) {
  check_graphs(GetParam(), random_typed_graph, GetParam() == 3);
}

TEST_P(Property, AttentionMatchesReference) {
  check_graphs(GetParam(), random_attention, GetParam() == 3);
}

TEST_P(Property, PrintedGraphsReadBackTheSame) {
  Random random(GetParam());
  for (int i = 0; i < 100; ++i) {
    const ir::Graph graph = i % 2 == 0 ? random_graph(random) : random_typed_graph(random);
    const ir::Graph again = ir::parse(ir::print(graph), "printed");
    ASSERT_EQ(ir::print(again), ir::print(graph));
    const Arrays inputs = random_inputs(graph, random);
    if (i >= 10) continue;
    const auto before = reference_outputs(graph, inputs)[0];
    const auto after = reference_outputs(again, inputs)[0];
    ASSERT_TRUE(
        std::ranges::equal(before, after, [](Exact a, Exact b) { return error_ratio(a, b) == 0; }));
  }
}

TEST(RandomGraphs, DrawEveryOpThatUsersMayApply) {
  std::set<ir::Op> drawn;
  for (Index seed = 0; seed < 1000; ++seed) {
    Random random(seed);
    const ir::Graph graph = seed < 400 ? random_graph(random) : random_typed_graph(random);
    for (ir::Id id = 0; id < graph.size(); ++id) drawn.insert(graph[id].op);
  }
  for (const ir::OpInfo& row : ir::all_ops())
    EXPECT_TRUE(drawn.contains(row.op) || !ir::find_op(row.name)) << row.name;
}

TEST(RandomGraphs, OftenDrawWhatTheRewritesFuse) {
  int fused = 0;
  int rotated = 0;
  for (Index seed = 0; seed < 60; ++seed) {
    Random random(seed);
    const std::string plan = compile(Graph::parse(ir::print(random_attention(random)))).explain();
    fused += plan.find("fused attention") != std::string::npos ? 1 : 0;
    rotated += plan.find("rotate(") != std::string::npos ? 1 : 0;
  }
  EXPECT_GT(fused, 30);
  EXPECT_GT(rotated, 5);
}

INSTANTIATE_TEST_SUITE_P(Seeds, Property, ::testing::Range(0, kParts));

}  // namespace
}  // namespace tailfuse::testing
