// Stages through which each thread carries its rows.
#include <gtest/gtest.h>

#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

const cpu::Policy kRelayed{.forced = {{"carry_rows", true}}};

// Each layer reads the one before, and some an earlier one too.
class RandomNetwork {
 public:
  explicit RandomNetwork(Random& random) : random_(random) {
    Shape shape = {random.between(1, 2), random.pick<Index>({3, 16, 24}), random.between(5, 40)};
    for (Index more = random.between(0, 2); more > 0; --more) shape.push_back(random.between(2, 5));
    text_ = concat("v0 = input f32", shape, "\n");
    shapes_ = {shape};
    for (Index left = random.between(2, 7); left > 0; --left) add_layer();
    if (random.one_in(4)) add(concat("mean(", latest(), ", axes=[2])"));
  }

  std::string text() const { return concat(text_, "return ", latest()); }

 private:
  std::string latest() const { return concat("v", shapes_.size() - 1); }

  // This number for the rows, and `others` for the later axes.
  Shape along_rows(Index rows, Index others) const {
    Shape sizes(shapes_.back().size() - 2, others);
    sizes[0] = rows;
    return sizes;
  }

  void add(const std::string& definition) {
    text_ += concat("v", shapes_.size(), " = ", definition, "\n");
    const ir::Graph graph = ir::parse(concat(text_, "return v", shapes_.size()), "network");
    shapes_.push_back(graph[graph.outputs()[0]].shape);
  }

  void add_convolution(bool transposed) {
    const Index ins = shapes_.back()[1];
    const bool is_depthwise = !transposed && random_.one_in(3);
    const Index outs = is_depthwise ? ins : random_.pick<Index>({4, 16, 24, 32});
    const Index kernel = random_.pick<Index>({1, 1, 2, 3, 5});
    const Index dilation = random_.one_in(5) ? 2 : 1;
    Shape weights = along_rows(kernel, 1);
    weights.insert(weights.begin(), {transposed ? ins : outs, transposed     ? outs
                                                              : is_depthwise ? 1
                                                                             : ins});
    text_ += concat("w", shapes_.size(), " = param f32", weights, "\n");
    const Index padding = transposed ? 0 : kernel / 2 * dilation + (random_.one_in(6) ? 3 : 0);
    add(concat(transposed ? "conv_transpose(" : "conv(", latest(), ", w", shapes_.size(),
               ", stride=", along_rows(random_.pick<Index>({1, 1, 1, 2, 3}), 1),
               ", padding=", along_rows(padding, 0), ", dilation=", along_rows(dilation, 1),
               ", groups=", is_depthwise ? ins : 1, ")"));
  }

  void add_layer() {
    const Shape shape = shapes_.back();
    const Index kind = random_.between(0, 9);
    if (kind == 0 && shape[2] > 2) {
      add(concat(random_.pick<std::string>({"pad", "reflect_pad", "circular_pad"}), "(", latest(),
                 ", before=", along_rows(random_.between(0, 2), 0), ", after=", along_rows(2, 0),
                 ")"));
    } else if (kind == 1 && shape[2] < 30) {
      Shape larger(shape.begin() + 2, shape.end());
      larger[0] += random_.one_in(2) ? larger[0] : 3;
      add(concat("upsample(", latest(), ", shape=", larger, ")"));
    } else if (kind == 2) {
      add(concat("max_pool(", latest(), ", window=", along_rows(3, 1), ", stride=",
                 along_rows(random_.between(1, 2), 1), ", padding=", along_rows(1, 0), ")"));
    } else {
      add_convolution(kind == 3 && shape[2] < 30);
    }
    const auto twin = std::ranges::find(shapes_, shapes_.back()) - shapes_.begin();
    if (twin + 1 < length(shapes_) && !random_.one_in(3)) {
      add(random_.one_in(3) ? concat("concat(v", twin, ", ", latest(), ", axes=1)")
                            : concat("add(v", twin, ", ", latest(), ")"));
    }
    if (random_.one_in(2)) add(concat(random_.one_in(2) ? "relu(" : "tanh(", latest(), ")"));
  }

  Random& random_;
  std::string text_;
  std::vector<Shape> shapes_;
};

TEST(Relay, RandomNetworksMatchTheReference) {
  const Index count = from_environment("TAILFUSE_GRAPHS", 400) / 3;
  Index relayed = 0;
  for (Index seed = 0; seed < count && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    Random random(seed);
    const ir::Graph graph = ir::parse(RandomNetwork(random).text(), "network");
    const Arrays inputs = random_inputs(graph, random);
    const auto expected = reference_outputs(graph, inputs);
    Outcome outcome;
    for (Random* upset : {static_cast<Random*>(nullptr), &random}) {
      expect_outputs(graph, inputs, expected,
                     {.kernels = random.pick(all_kernels()),
                      .rewrites = {{"carry_rows", true}},
                      .frozen = random.one_in(2),
                      .upset = upset,
                      .outcome = &outcome});
    }
    relayed += outcome.plan.find("carried") != std::string::npos ? 1 : 0;
  }
  EXPECT_GT(relayed, count / 2);
}

std::string inverted_residual(Index side) {
  return concat("x = input f32[1, 16, ", side, ", ", side, R"(]
    e = param f32[96, 16, 1, 1]
    d = param f32[96, 1, 3, 3]
    p = param f32[16, 96, 1, 1]
    a = conv(x, e)
    wide = hardswish(a)
    b = conv(wide, d, padding=1, groups=96)
    deep = hardswish(b)
    c = conv(deep, p)
    y = add(c, x)
    return y)");
}

TEST(Relay, IsChosenForLargeMapsAndNeedsNoWorkspaceForThem) {
  const cpu::Policy policy{.otherwise = cpu::Use::if_it_pays};
  const cpu::Schedule large = plan_for(inverted_residual(160), {.cores = 2, .threads = 2}, policy);
  ASSERT_EQ(length(large.relays), 1);
  EXPECT_EQ(length(large.relays[0].trays), 2);
  EXPECT_EQ(large.workspace_floats, 0);
  EXPECT_TRUE(plan_for(inverted_residual(14), {.cores = 2, .threads = 2}, policy).relays.empty());
  // Each of so many cores has its few rows in its cache in any case.
  EXPECT_TRUE(
      plan_for(inverted_residual(160), {.cores = 64, .threads = 64}, policy).relays.empty());
}

TEST(Relay, IsChosenWhateverTheNumberOfThreads) {
  for (Index side = 30; side < 120; side += 3) {
    const auto stages_relayed = [&](int threads) {
      const cpu::Schedule plan = plan_for(inverted_residual(side), {.cores = 4, .threads = threads},
                                          {.otherwise = cpu::Use::if_it_pays});
      return plan.relays.empty() ? std::pair(0, 0)
                                 : std::pair(plan.relays[0].first, plan.relays[0].last);
    };
    EXPECT_EQ(stages_relayed(1), stages_relayed(4)) << side;
  }
}

TEST(Relay, GivesTheSameBitsOnAnyNumberOfThreads) {
  const Graph graph = Graph::parse(inverted_residual(61));
  const Program program = compile(graph, {.rewrites = {{"carry_rows", true}}});
  Random random(0);
  const Arrays inputs = random_inputs(ir::parse(graph.text(), "block"), random);
  const std::vector<float> alone = run(program, graph, inputs, {.threads = 1})[0].values();
  for (const int threads : {2, 5, 64})
    EXPECT_EQ(run(program, graph, inputs, {.threads = threads})[0].values(), alone);
}

TEST(Relay, LeavesInMemoryWhatIsReadAfterIt) {
  std::string text = inverted_residual(20);
  text.replace(text.find("return y"), 8, "return y, wide");
  const cpu::Schedule plan = plan_for(text, {}, kRelayed);
  ASSERT_EQ(length(plan.relays), 1);
  EXPECT_EQ(plan.relays[0].first, 1);
  expect_matches_reference(text, {}, kRelayed.forced);
}

}  // namespace
}  // namespace tailfuse::testing
