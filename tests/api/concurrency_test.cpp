// These mean most under ThreadSanitizer, in `make test-threads`.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <thread>

#include "ir/text_form.h"
#include "support/random_graph.h"

namespace tailfuse::testing {
namespace {

// NaN is one value here: which payload survives an op is left to the hardware.
std::vector<std::uint32_t> bits_of(const Arrays& outputs) {
  std::vector<std::uint32_t> bits;
  for (const Array& output : outputs) {
    for (const float value : output.values())
      bits.push_back(std::isnan(value) ? ~0U : std::bit_cast<std::uint32_t>(value));
  }
  return bits;
}

// The callers race to plan, to pack frozen weights, to fall back from a failed guard, and for the
// pool, each with a thread count and a layout of its own.
void expect_same_bits_from_racing_callers(const std::string& text, const Options& options,
                                          Random& random) {
  const Graph graph = Graph::parse(text);
  const ir::Graph parsed = ir::parse(text, "");
  std::vector<Arrays> calls;
  std::vector<std::vector<std::uint32_t>> alone;
  for (const Layout layout : {Layout::row_major, Layout::channels_last, Layout::row_major}) {
    Arrays& inputs = calls.emplace_back(random_inputs(parsed, random, layout));
    if (calls.size() == 3 && inputs[0].size() > 0) inputs[0][0] = INFINITY;
    alone.push_back(bits_of(run(compile(graph, options), graph, inputs, {.threads = 1})));
  }
  const Program program = compile(graph, options);
  std::vector<std::jthread> callers;
  callers.reserve(6);
  for (int caller = 0; caller < 6; ++caller) {
    callers.emplace_back([&, caller] {
      const int call = caller % length(calls);
      EXPECT_EQ(bits_of(run(program, graph, calls[call], {.threads = 1 + caller})), alone[call])
          << text;
      if (caller % 2 == 0) empty_cache();
      if (caller == 1) program.explain();
    });
  }
}

TEST(Concurrency, RandomGraphsGiveTheSameBits) {
  Random random(7);
  for (Index i = from_environment("TAILFUSE_GRAPHS", 400) / 20; i > 0; --i) {
    const std::string text = ir::print(random_graph(random));
    expect_same_bits_from_racing_callers(
        text, {.rewrites = random_rewrites(random), .freeze = random.one_in(2)}, random);
  }
}

TEST(Concurrency, DotProductsGiveTheSameBits) {
  Random random(9);
  for (const Index width : {3, 4, 6, 9}) {
    expect_same_bits_from_racing_callers(
        concat("x = input f32[1, 20, 4, 4, ", width,
               "]\nw = param f32[1, 20, 2, 2, 1]\nc = conv(x, w, padding=3)\ne = elu(c, c)\n"
               "y = max(e, axes=[0, 1, 2, 3])\nreturn y"),
        {}, random);
  }
}

TEST(Concurrency, EachAlgorithmGivesTheSameBitsOverManyTiles) {
  const std::string convolution =
      "x = input f32[3, 16, 20, 20]\nw = param f32[32, 16, 3, 3]\nc = conv(x, w, padding=1)\n"
      "y = batch_norm(c)\nreturn y";
  const std::string linear =
      "x = input f32[70, 128]\nw = param f32[300, 128]\nc = linear(x, w)\ny = softmax(c)\nreturn y";
  Random random(8);
  for (const auto& [text, algorithm] :
       {std::pair{convolution, "winograd"}, {linear, "strassen"}, {linear, "stream_weights"}}) {
    for (const bool forced : {false, true}) {
      expect_same_bits_from_racing_callers(
          text, {.rewrites = {{algorithm, forced}}, .freeze = true}, random);
    }
  }
}

}  // namespace
}  // namespace tailfuse::testing
