// Seeded random graphs, layouts, tiles and GPUs against the reference. Each takes a second or two
// to compile, so TAILFUSE_GPU_GRAPHS sets how many, and long runs ask for more.
#include <cmath>

#include "api/access.h"
#include "cuda/gpu.h"
#include "cuda/narrow_graphs.h"
#include "ir/text_form.h"
#include "support/random_graph.h"

namespace tailfuse::testing {
namespace {

constexpr int kParts = 4;

constexpr double kErrorOfThreeProducts = 0x1p-17;  // In bfloat16.

// Moves a power of two from a contraction's weights to its input, which changes no product.
void unbalance(const ir::Graph& graph, Arrays& inputs, int exponent) {
  for (ir::Id id = 0; id < graph.size(); ++id) {
    for (int i = 0; i < 2 && graph[id].kind() == ir::Kind::contraction; ++i) {
      const auto source =
          std::ranges::find(graph.sources(), graph.view_root(graph[id].operands[i]));
      Array& array = inputs.at(source - graph.sources().begin());
      for (Index k = 0; k < array.size(); ++k)
        array[k] = std::ldexp(array[k], i == 0 ? exponent : -exponent);
    }
  }
}

// With that type for all floats, or only at the ends if it would round any value on the way.
ir::Graph narrowed(const ir::Graph& graph, Dtype dtype, Random& random) {
  bool rounds = ir::least_version(graph) >= 3;
  for (ir::Id id = 0; id < graph.size(); ++id) {
    for (int i = 0; i < 2 && graph[id].kind() == ir::Kind::contraction; ++i)
      rounds = rounds || graph[graph.view_root(graph[id].operands[i])].kind() != ir::Kind::source;
  }
  return rounds ? with_narrow_ends(graph, dtype, random)
                : ir::parse(with_floats(ir::print(graph), dtype), "narrowed");
}

// Draws inputs in the graph's types, and gives `inputs` the same values.
Arrays redrawn(const ir::Graph& graph, Arrays& inputs, Random& random, Layout layout) {
  Arrays narrow = random_inputs(graph, random, layout);
  for (int s = 0; s < length(inputs); ++s) {
    for (Index i = 0; i < inputs[s].size(); ++i) inputs[s].set(i, narrow[s].get(i));
  }
  return narrow;
}

class GpuProperty : public Gpu, public ::testing::WithParamInterface<int> {
 protected:
  void check(ir::Graph (*draw)(Random&), bool may_round, Index usual = 8) {
    const Index count = from_environment("TAILFUSE_GPU_GRAPHS", usual) / kParts;
    const Index first = from_environment("TAILFUSE_GPU_SEED", 0) + GetParam();
    may_go_unchecked = true;  // Every element is compared here.
    Index skipped = 0;
    for (Index seed = first; seed < first + count * kParts && !HasFailure(); seed += kParts) {
      SCOPED_TRACE(concat("seed ", seed));
      Random random(seed);
      Graph graph;
      const ir::Graph ir = draw(random);
      Access::ir(graph) = dtype == Dtype::float32 ? ir : narrowed(ir, dtype, random);
      use({random.one_in(3) ? 80 : 90, may_round && random.one_in(2)});
      controls().multiprocessors = random.pick<int>({1, 2, 5});
      options.rounding = random.pick<std::string>({"even", "away", "truncate"});
      tuning.tile_rank = random.one_in(3) ? 0 : static_cast<int>(random.between(0, 200));
      tuning.core = random.one_in(8) ? "generic" : "wgmma";
      const std::vector<Layout> layouts = {Layout::row_major, Layout::channels_last,
                                           Layout::scattered};
      layout = random.pick(layouts);
      if (!may_round) options.rewrites = random_rewrites(random);
      Arrays inputs = random_inputs(ir, random, random.pick(layouts));
      if (may_round && random.one_in(3)) unbalance(ir, inputs, random.one_in(2) ? -30 : 30);
      const Arrays given = dtype == Dtype::float32
                               ? inputs
                               : redrawn(Access::ir(graph), inputs, random, random.pick(layouts));
      const auto expected = reference_outputs(ir, inputs);
      controls().may_recompute =
          std::ranges::any_of(expected, [](const std::vector<Exact>& output) {
            return !std::ranges::all_of(output, [](Exact x) { return std::isfinite(x); });
          });
      controls().may_recompute |= draw == random_typed_graph;  // A mask may hide an Inf.
      if (is_ill_conditioned(ir, inputs, expected, random, kErrorOfThreeProducts, 0.5)) {
        ++skipped;
      } else if (dtype == Dtype::float32) {
        expect_matches(graph, inputs);
      } else {
        expect_matches(graph, given, expected);
      }
    }
    EXPECT_LE(skipped, count / 5 + 1);
  }

  Dtype dtype = Dtype::float32;  // The results are always held to those of the graph of float32.
};

TEST_P(GpuProperty, ContractionsMatchReference) { check(random_contraction, true); }
TEST_P(GpuProperty, GraphsMatchReference) { check(random_graph, false); }
TEST_P(GpuProperty, LinearTailsMatchReference) { check(random_linear_tail, false); }
TEST_P(GpuProperty, TypedGraphsMatchReference) { check(random_typed_graph, false, 4); }

TEST_P(GpuProperty, GraphsOf16BitsMatchReference) {
  dtype = GetParam() % 2 == 0 ? Dtype::bfloat16 : Dtype::float16;
  check(random_contraction, true, 4);
  check(random_graph, false, 4);
  check(random_linear_tail, false, 4);
  check(random_typed_graph, false, 4);
}

INSTANTIATE_TEST_SUITE_P(Seeds, GpuProperty, ::testing::Range(0, kParts));

}  // namespace
}  // namespace tailfuse::testing
