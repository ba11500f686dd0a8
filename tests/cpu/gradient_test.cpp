// The ops of a backward pass, which have no text form.
#include <gtest/gtest.h>

#include <cmath>

#include "cpu/routine/gradient/weight_plan.h"
#include "rewrite/rewrite.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

class Backward {
 public:
  Id input(const Shape& shape) {
    return graph.add_checked(
        {.op = Op::input, .attributes = {.shape = shape}, .name = concat("in", graph.size())});
  }
  Id add(Op op, std::vector<Id> operands, Attributes attributes = {}) {
    return graph.add_checked(
        {.op = op, .operands = std::move(operands), .attributes = std::move(attributes)});
  }
  Id number(double value) { return graph.add_checked({.op = Op::constant, .value = value}); }

  // A norm and a gate, as a backward pass computes them again. They round as the reference does.
  Id activation(Id x) {
    Shape by_channel(graph[x].rank(), 1);
    by_channel[1] = graph[x].shape[1];
    return add(Op::relu, {add(Op::sub_mul, {x, input(by_channel), number(2)})});
  }

  // The gradients of a convolution of that, given the shape of its weights.
  void convolution(const Shape& x, const Shape& w, Attributes at, bool recomputes) {
    Backward forward;
    const Shape y =
        forward.graph[forward.add(Op::conv, {forward.input(x), forward.input(w)}, at)].shape;
    const Id a = recomputes ? activation(input(x)) : input(x);
    const Id g = input(y);
    Attributes back = at;
    at.window.assign(w.begin() + 2, w.end());
    graph.add_output(add(Op::weight_gradient, {a, g}, at));
    if (!recomputes) return;
    Shape positions = {0};
    for (int i = 0; i < length(at.window); ++i) {
      back.output_padding.push_back(
          (x[2 + i] + 2 * at.padding[i] - at.dilation[i] * (w[2 + i] - 1) - 1) % at.stride[i]);
      positions.push_back(2 + i);
    }
    const Id weights =
        graph.add_checked({.op = Op::param, .attributes = {.shape = w}, .name = "w"});
    const Id passed =
        add(Op::pass_above, {add(Op::conv_transpose, {g, weights}, back), a, number(0)});
    graph.add_output(passed);
    graph.add_output(add(Op::mean, {add(Op::mul, {passed, a})}, {.axes = positions}));
  }

  cpu::Schedule plan(int cores) const {
    std::vector<Shape> strides;
    for (const auto* ids : {&graph.sources(), &graph.outputs()}) {
      for (const Id id : *ids) strides.push_back(dense_strides(graph[id].shape));
    }
    return cpu::make_schedule(
        rewrite::run(graph, {}, false).graph, strides, {.cores = cores, .threads = cores},
        {.otherwise = cpu::Use::if_it_pays, .training = {.is_backward = true}});
  }

  // On all kernels.
  void check(Random& random, const std::function<void(Arrays&)>& edit = {},
             Trial trial = {}) const {
    trial.layout =
        random.pick<Layout>({Layout::row_major, Layout::channels_last, Layout::scattered});
    Arrays inputs = random_inputs(graph, random, trial.layout);
    if (edit) edit(inputs);
    const Expected expected = reference_outputs(graph, inputs);
    trial.training.is_backward = true;
    for (const cpu::Kernels* kernels : all_kernels()) {
      trial.kernels = kernels;
      trial.upset = random.one_in(3) ? nullptr : &random;
      expect_outputs(graph, inputs, expected, trial);
    }
  }

  ir::Graph graph;
};

TEST(Gradients, OfRandomConvolutions) {
  for (Index seed = 0; seed < from_environment("TAILFUSE_GRAPHS", 400) / 5 && !HasFailure();
       ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const bool is_plain = random.one_in(2);
    Attributes at{.groups = random.pick<Index>({1, 1, 1, 2, 5, 19})};
    const std::vector<Index> widths =
        at.groups > 2 ? Shape{1, 1, 2, 3} : Shape{1, 3, 8, 16, 21, at.groups > 1 ? 5 : 70};
    Shape w = {at.groups * random.pick(widths), random.pick(widths)};
    Shape x = {random.between(1, 3), at.groups * w[1]};
    const Index rank = random.between(1, w[0] * w[1] > 500 ? 2 : 3);
    for (Index i = 0; i < rank; ++i) {
      w.push_back(is_plain ? random.pick<Index>({3, 3, 3, 4, 5, rank < 3 ? 9 : 3})
                           : random.between(1, 4));
      at.stride.push_back(is_plain ? 1 : random.between(1, 3));
      at.dilation.push_back(is_plain ? 1 : random.between(1, 2));
      at.padding.push_back(random.between(0, 5 - rank));
      const Index least = at.dilation[i] * (w.back() - 1) + 1 - 2 * at.padding[i];
      x.push_back(std::max<Index>(least, 1) + random.between(0, rank == 1 ? 90 : 14 - 4 * rank));
    }
    Backward backward;
    backward.convolution(x, w, at, random.one_in(2));
    backward.check(random, {}, {.rewrites = {{"winograd", !random.one_in(4)}}});
  }
}

TEST(Gradients, OfRandomMaxPoolsWithTies) {
  for (Index seed = 0; seed < from_environment("TAILFUSE_GRAPHS", 400) / 5 && !HasFailure();
       ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Attributes at{.ceil_mode = random.one_in(2)};
    Shape x = {random.between(1, 2), random.pick<Index>({1, 5, 16, 35})};
    const Index rank = random.between(1, 3);
    for (Index i = 0; i < rank; ++i) {
      at.window.push_back(random.between(1, 3));
      at.stride.push_back(random.between(1, 4));
      at.dilation.push_back(random.between(1, 2));
      at.padding.push_back(random.between(0, at.window[i] / 2));
      x.push_back(at.dilation[i] * (at.window[i] - 1) + random.between(1, 10 - 2 * rank));
    }
    if (seed % 8 == 0 && rank == 1) x = {1, 2, 700};  // It takes several tasks.
    Backward backward;
    const Id given = backward.input(x);
    const Id a = random.one_in(2) ? backward.activation(given) : given;
    const Id g = backward.input(backward.graph[backward.add(Op::max_pool, {a}, at)].shape);
    backward.graph.add_output(backward.add(Op::max_pool_gradient, {a, g}, at));
    backward.check(random, [&](Arrays& inputs) {
      for (Index i = 0; i < inputs[0].size(); ++i)
        inputs[0][i] =
            random.one_in(50) ? random.pick<float>({NAN, -INFINITY}) : std::round(2 * inputs[0][i]);
    });
  }
}

TEST(Gradients, GroupStatistics) {
  for (const Index groups : {1, 3, 12}) {
    for (const Shape& shape : {Shape{3, 12}, Shape{2, 12, 5, 7}}) {
      Backward backward;
      const Id x = backward.input(shape);
      for (const Op op : {Op::group_mean, Op::group_variance})
        backward.graph.add_output(backward.add(op, {x}, {.groups = groups}));
      Random random(groups);
      backward.check(random);
    }
  }
}

const Attributes kSame{.stride = {1, 1}, .padding = {1, 1}, .dilation = {1, 1}};

// Every sample has the same input, and their gradients all but cancel. The direct method is exact
// on these whole numbers.
TEST(Gradients, WinogradStepsAsideWhereTermsCancel) {
  Backward backward;
  backward.convolution({2, 16, 8, 8}, {16, 16, 3, 3}, kSame, false);
  Random random(1);
  backward.check(random, [](Arrays& inputs) {
    const Index half = inputs[0].size() / 2;
    for (Index i = 0; i < half; ++i) {
      inputs[0][i] = inputs[0][half + i] = std::round(100 * inputs[0][i]);
      inputs[1][i] = std::round(100 * inputs[1][i]);
      inputs[1][half + i] = (i == 77 ? 1.0f : 0.0f) - inputs[1][i];
    }
  });
}

TEST(Gradients, ActivationsAreComputedAgainWhereTheyAreUsed) {
  Backward backward;
  backward.convolution({4, 32, 28, 28}, {32, 32, 3, 3}, kSame, true);
  const Id loaded = backward.graph.sources()[0];
  const cpu::Schedule plan = backward.plan(2);
  ASSERT_EQ(plan.stages.size(), 2);
  EXPECT_EQ(plan.stages[0].intake.source, loaded);
  EXPECT_EQ(plan.workspace_floats, 0);
}

TEST(Gradients, ManyCoresShareTheWeightsOfAnyLayer) {
  for (const auto& [channels, side] : {std::pair<Index, Index>{32, 112}, {64, 56}, {512, 7}}) {
    Backward backward;
    backward.convolution({32, channels, side, side}, {channels, channels, 3, 3}, kSame, false);
    const cpu::Schedule plan = backward.plan(64);
    const cpu::gradient::WeightPlan cut(plan, plan.graph[plan.graph.outputs()[0]]);
    EXPECT_GE(cut.panes() * cut.shares, 64) << channels;
  }
}

}  // namespace
}  // namespace tailfuse::testing
