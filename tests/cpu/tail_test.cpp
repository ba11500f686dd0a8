#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "base/pool.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

void fill(Array& array, Index begin, Index end, float value) {
  for (Index i = begin; i < end; ++i) array[i] = value;
}

TEST(Norm, LargeMeanKeepsItsVariance) {
  for (const char* norm : {"layer_norm(x, axes=[1, 2])", "instance_norm(x)", "batch_norm(x)",
                           "group_norm(x, groups=2)"}) {
    expect_matches_reference(concat("x = input f32[2, 6, 700]\ny = ", norm, "\nreturn y"),
                             [](Arrays& in) {
                               for (Index i = 0; i < in[0].size(); ++i)
                                 in[0][i] = 100 + in[0][i] / 4;
                             });
  }
}

TEST(Norm, ConstantRowsGiveZero) {
  expect_matches_reference("x = input f32[5, 75]\ny = layer_norm(x)\nreturn y",
                           [](Arrays& in) { fill(in[0], 0, 150, 61.7f); });
}

TEST(Norm, GroupsOfAnySize) {
  for (const Index groups : {1, 2, 3, 5, 12, 20, 60}) {
    expect_matches_reference(
        concat("x = input f32[3, 4]\nw = param f32[60, 4]\ng = input f32[60]\nc = linear(x, w)\n",
               "y = group_norm(c, g, g, eps=0.01, groups=", groups, ")\nreturn y"));
  }
}

TEST(Reduce, LongSumsDoNotDrift) {
  expect_matches_reference("x = input f32[70001]\ny = sum(x)\nreturn y",
                           [](Arrays& in) { fill(in[0], 0, in[0].size(), 0.1f); });
}

TEST(Reduce, SquaresNeedNoPassUnlessSomethingElseReadsThem) {
  const auto absorbs = [](const std::string& lines) {
    const std::string text = "x = input f32[3, 20, 37]\nt = tanh(x)\n" + lines;
    expect_matches_reference(text);
    return cpu::describe(plan_for(text)).find("in registers") != std::string::npos;
  };
  for (const char* x : {"x", "t"}) {
    for (const char* axes : {"[2]", "[1]", "[0, 2]", "[0, 1, 2]"}) {
      const std::string squares = concat("s = mul(", x, ", ", x, ")\n");
      EXPECT_TRUE(absorbs(concat(squares, "y = sum(s, axes=", axes, ")\nreturn y")));
      const std::string mean = concat(squares, "m = mean(s, axes=", axes, ", keepdim=true)\n");
      EXPECT_TRUE(absorbs(concat(mean, "y = div(", x, ", m)\nreturn y")));
      EXPECT_FALSE(absorbs(mean + "y = sub(s, m)\nreturn y"));
      EXPECT_FALSE(absorbs(mean + "return m, s"));
    }
  }
  EXPECT_FALSE(absorbs("s = mul(x, t)\ny = sum(s)\nreturn y"));
}

TEST(Reduce, LogSumExpAndSoftmaxOfExtremeRows) {
  constexpr Index kRow = 50;
  expect_matches_reference(
      "x = input f32[6, 50]\nl = logsumexp(x, axes=1)\ns = softmax(x)\nt = log_softmax(x)\nreturn "
      "l, s, t",
      [](Arrays& in) {
        fill(in[0], 0, kRow + 40, -INFINITY);  // All of one row, and most of the next.
        in[0][2 * kRow + 45] = INFINITY;
        in[0][3 * kRow + 20] = NAN;
        in[0][4 * kRow + 3] = 3000;
        fill(in[0], 5 * kRow, 6 * kRow, -3000);
      });
}

TEST(Reduce, NanWinsFromEveryPosition) {
  constexpr Index kRow = 9 * cpu::kCell + 3;
  expect_matches_reference(concat("x = input f32", Shape{kRow, kRow}, R"(
      a = max(x, axes=[0])
      b = max(x, axes=[1])
      c = min(x, axes=[0])
      d = min(x, axes=[1])
      return a, b, c, d)"),
                           [](Arrays& in) {
                             for (Index i = 1; i < kRow; ++i) in[0][i * kRow + i] = NAN;
                           });
}

TEST(Window, NanWinsFromEveryPosition) {
  for (Index position = 0; position < 9; ++position) {
    expect_matches_reference("x = input f32[1, 3, 3]\ny = max_pool(x, window=[3, 3])\nreturn y",
                             [&](Arrays& in) { in[0][position] = NAN; });
  }
}

TEST(Window, WhollyInThePaddingGivesMinusInfinity) {
  expect_matches_reference(
      "x = input f32[3, 2]\nt = tanh(x)\ny = max_pool(t, window=2, dilation=3, padding=1)\nreturn "
      "y");
}

TEST(Window, AlongTheChannelsOfALinearLayer) {
  expect_matches_reference(
      "x = input f32[3, 5]\nw = param f32[70, 5]\nc = linear(x, w)\ny = avg_pool(c, "
      "window=3)\nreturn y");
}

TEST(Stage, ValueAndItsPoolAreBothOutputs) {
  expect_matches_reference(R"(
      x = input f32[2, 3, 13, 12]
      w = param f32[20, 3, 3, 3]
      c = conv(x, w)
      p = max_pool(c, window=[3, 3], stride=2, padding=1, ceil_mode=true)
      t = tanh(c)
      return p, t, c)");
}

TEST(Stage, OutputsThatAreInputsRepeatsOrViews) {
  expect_matches_reference(R"(
      x = input f32[3, 4, 5]
      s = input f32[]
      t = tanh(x)
      p = permute(t, axes=[2, 0, 1])
      r = reshape(p, shape=[-1, 4])
      return x, s, t, t, p, r)");
}

// Outputs of this size are written with streaming stores, cut at each row's own line boundaries.
TEST(Stage, HugeOutputWithOddRows) {
  constexpr Index kChannels = 21;
  constexpr Index kWidth = 400'003;
  const Graph graph = Graph::parse(concat("x = input f32[1, 1, ", kWidth, "]\nw = param f32[",
                                          kChannels, ", 1, 1]\ny = conv(x, w)\nreturn y"));
  std::vector<float> x(kWidth);
  std::iota(x.begin(), x.end(), 1.0f);
  std::vector<float> y(kChannels * kWidth);
  compile(graph).run({{x.data(), {1, 1, kWidth}}, {x.data(), {kChannels, 1, 1}}},
                     {{y.data(), {1, kChannels, kWidth}}});
  const float* got = y.data();
  Index wrong = 0;
  for (Index c = 1; c <= kChannels; ++c) {
    for (Index i = 1; i <= kWidth; ++i) wrong += *got++ == static_cast<float>(c * i) ? 0 : 1;
  }
  EXPECT_EQ(wrong, 0);
}

TEST(Stage, LongerChainThanOneStageHolds) {
  std::string text = "v0 = input f32[3, 20]\n";
  for (int i = 0; i < 250; ++i)
    text += concat("v", i + 1, " = add(v", i, ", ", i % 2 == 0 ? i : -i, "e-3)\n");
  expect_matches_reference(text + "return v250");
}

TEST(Stage, TakesTheMapsThatServeItAlone) {
  const auto stages = [](const std::string& lines) {
    const std::string text = "a = input f32[3, 20, 37]\nb = input f32[3, 20, 37]\n" + lines;
    expect_matches_reference(text);
    return plan_for(text).stages.size();
  };
  const std::string gate = "t = tanh(a)\nn = neg(b)\ns = sigmoid(n)\ny = mul(t, s)\n";
  EXPECT_EQ(stages(gate + "return y"), 1);
  EXPECT_EQ(stages(gate + "return y, s"), 2);
  EXPECT_EQ(stages(gate + "z = sum(y, axes=[2])\nreturn z"), 1);
  EXPECT_EQ(stages(R"(p = max_pool(a, window=[2])
                      h = slice(b, shape=[3, 20, 18])
                      s = sigmoid(h)
                      y = mul(p, s)
                      return y)"),
            1);
}

// What passes between such maps lies in strips, and a load may come between any two.
TEST(Tail, RandomTreesOfMapsAreRight) {
  Random random(0);
  for (int trial = 0; trial < 40; ++trial) {
    const Shape shape = {random.between(1, 5), random.pick<Index>({7, 48, 200, 512, 1100, 4111})};
    std::string text = concat("row = input f32", Shape{shape[1]}, "\ncolumn = input f32",
                              Shape{shape[0], 1}, "\n");
    int count = 0;
    const auto make = [&](const auto& self, int depth) -> std::string {
      if (count > 0 && random.one_in(6)) return concat("v", random.between(0, count - 1));
      std::string value = concat("input f32", shape);
      if (depth > 0 && random.one_in(3)) {
        value = concat(random.pick<const char*>({"tanh", "sigmoid", "abs"}), "(",
                       self(self, depth - 1), ")");
      } else if (depth > 0) {
        const std::string first = self(self, depth - 1);
        const std::string second = random.one_in(4)
                                       ? random.pick<std::string>({"row", "column", "0.5"})
                                       : self(self, depth - 1);
        value = concat(random.pick<const char*>({"sub", "mul", "maximum"}), "(", first, ", ",
                       second, ")");
      }
      text += concat("v", count, " = ", value, "\n");
      return concat("v", count++);
    };
    const std::string result = make(make, static_cast<int>(random.between(2, 5)));
    expect_matches_reference(concat(text, "return ", result));
  }
}

TEST(Tail, AnyOfItsValuesMayBeStoredIn16Bits) {
  for (const char* value : {"x", "a", "b", "c", "y"}) {
    expect_matches_reference(concat("x = input f32[3, 48]\na = tanh(x)\nb = mish(a)\nc = sin(b)\n",
                                    "y = sub(c, x)\nz = cast(", value,
                                    ", dtype=bf16)\nreturn y, z"));
  }
}

// The last maps shift their cells to the lines of each row, with operands of every kind.
TEST(Tail, LongRowsMayEndAnywhereInACell) {
  for (Index columns = 513; columns < 528; ++columns) {
    const std::string inputs = concat("x = input f32", Shape{2, 3, columns}, "\ng = input f32",
                                      Shape{columns}, "\nr = input f32[3, 1]\n");
    for (const char* tail : {"y = mul(x, g)", "a = sub(x, r)\ny = tanh(a)", "y = softmax(x)",
                             "y = layer_norm(x, g, g)", "y = batch_norm(x)"}) {
      expect_matches_reference(concat(inputs, tail, "\nreturn y"));
    }
  }
}

// Results of this size go past the caches, in strips, whether or not their rows start on a line.
TEST(Tail, HugeResultsAreRightAtEveryAlignment) {
  constexpr Index kRows = 1300;
  constexpr Index kColumns = 4099;
  std::vector<float> x(kRows * kColumns);
  for (int i = 0; i < length(x); ++i) x[i] = static_cast<float>(i % 251 - 100);
  for (const Index columns : {kColumns - 3, kColumns}) {
    const Shape shape = {kRows, columns};
    const Program program = compile(Graph::parse(concat(
        "x = input f32", shape,
        "\nm = max(x, axes=[1], keepdim=true)\nd = sub(m, x)\ny = minimum(d, 200)\nreturn y")));
    const Buffer memory = allocate(kRows * columns + 16);
    for (const Index offset : {0, 5}) {
      float* const y = memory.get() + offset;
      program.run({{x.data(), shape}}, {{y, shape}});
      Index wrong = 0;
      for (Index i = 0; i < kRows * columns; ++i)
        wrong += y[i] != std::min(150 - x[i], 200.0f) ? 1 : 0;
      EXPECT_EQ(wrong, 0) << columns << " columns from float " << offset;
    }
  }
}

// So do smaller ones, where the stage reads enough besides.
TEST(Tail, ResultsOfManyLargeInputsAreRightAtEveryAlignment) {
  const Shape shape = {3, 900'016};
  const Index count = element_count(shape);
  std::vector<float> x(count + 2);
  for (int i = 0; i < length(x); ++i) x[i] = static_cast<float>(i % 251 - 100);
  const Program program = compile(
      Graph::parse(concat("a = input f32", shape, "\nb = input f32", shape, "\nc = input f32",
                          shape, "\nd = sub(a, b)\ny = mul(d, c)\nreturn y")));
  const Buffer memory = allocate(count + 16);
  for (const Index offset : {0, 5}) {
    float* const y = memory.get() + offset;
    program.run({{&x[0], shape}, {&x[1], shape}, {&x[2], shape}}, {{y, shape}});
    Index wrong = 0;
    for (Index i = 0; i < count; ++i) wrong += y[i] != (x[i] - x[i + 1]) * x[i + 2] ? 1 : 0;
    EXPECT_EQ(wrong, 0) << "from float " << offset;
  }
}

}  // namespace
}  // namespace tailfuse::testing
