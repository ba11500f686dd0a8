// Attention, as an op and spelled out, and the products of computed tensors.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

std::string qkv(const Shape& q, const Shape& k, Index width) {
  Shape v = k;
  v.back() = width;
  return concat("q = input f32", q, "\nk = input f32", k, "\nv = input f32", v, "\n");
}

std::string plan_of(const std::string& text, const Options& options = {}) {
  return compile(Graph::parse(text), options).explain();
}

void expect_fused(const std::string& text, const std::function<void(Arrays&)>& edit = {}) {
  const std::string plan = plan_of(text);
  EXPECT_NE(plan.find("fused attention"), std::string::npos) << plan;
  EXPECT_EQ(plan.find("matmul"), std::string::npos) << plan;
  expect_matches_reference(text, edit);
}

const std::string kScores = "kt = permute(k, axes=[0, 1, 3, 2])\ns = matmul(q, kt)\n";
const std::string kWeigh = "p = softmax(t)\ny = matmul(p, v)\nreturn y";

TEST(Attention, TakesAnyLengthsAndWidths) {
  for (const auto& [queries, keys, depth, width] :
       std::vector<std::array<Index, 4>>{{1, 1, 1, 1},
                                         {1, 150, 16, 80},
                                         {3, 9, 32, 16},
                                         {2, 7, 5, 3},
                                         {70, 131, 8, 7},
                                         {17, 16, 20, 33}}) {
    expect_fused(qkv({1, 2, queries, depth}, {1, 2, keys, depth}, width) +
                 "y = attention(q, k, v)\nreturn y");
  }
  expect_fused(qkv({5, 4}, {6, 4}, 3) + "y = attention(q, k, v, scale=0)\nreturn y");
}

TEST(Attention, SharedKeyHeadsAreNotCopied) {
  for (const Shape& k : {Shape{2, 2, 9, 16}, Shape{1, 3, 9, 16}, Shape{2, 1, 9, 16}}) {
    for (const Index queries : {1, 18}) {
      const std::string text = qkv({2, 6, queries, 16}, k, 16) + "y = attention(q, k, v)\nreturn y";
      expect_fused(text);
      EXPECT_EQ(plan_of(text).find("stage 2"), std::string::npos) << plan_of(text);
    }
  }
}

TEST(Attention, SingleQueriesThatShareKeysReadThemTogether) {
  for (const auto& [heads, stacked] : std::vector<std::pair<Index, const char*>>{
           {6, "[2, 2, 3, 16]"}, {16, "[2, 4, 4, 16]"}, {10, "[2, 10, 1, 16]"}}) {
    for (const Shape& mask : {Shape{2, 1, 1, 150}, Shape{heads, 1, 150}, Shape{150}}) {
      const std::string start =
          concat(qkv({2, heads, 1, 16}, {2, 2, 150, 16}, 16), "m = input f32", mask, "\n");
      expect_fused(start + "b = greater(m, 0.5)\ny = attention(q, k, v, b)\nreturn y");
      const std::string text = start + "y = attention(q, k, v, m)\nreturn y";
      expect_fused(text);
      EXPECT_NE(plan_of(text).find(concat("a routine for float32 ", stacked)), std::string::npos);
    }
  }
}

TEST(Attention, CausalMasksTakeAnyDiagonal) {
  for (const int diagonal : {0, 130, -20}) {
    expect_fused(concat(qkv({1, 1, 100, 4}, {1, 1, 270, 4}, 4),
                        "y = attention(q, k, v, causal=true, diagonal=", diagonal, ")\nreturn y"));
  }
}

TEST(Attention, MasksBroadcastAlongAnyAxes) {
  for (const Shape& mask :
       {Shape{20, 100}, Shape{2, 1, 1, 100}, Shape{2, 20, 1}, Shape{2, 2, 20, 100}, Shape{}}) {
    const std::string start =
        concat(qkv({2, 2, 20, 4}, {2, 2, 100, 4}, 4), "m = input f32", mask, "\n");
    expect_fused(start + "y = attention(q, k, v, m)\nreturn y");
    expect_fused(start + "b = greater(m, 1)\ny = attention(q, k, v, b, causal=true)\nreturn y");
  }
}

TEST(Attention, AMaskOfKeysStaysNarrow) {
  const auto text = [](int least) {
    return concat(qkv({2, 2, 20, 4}, {2, 2, 30, 4}, 4),
                  "m = input f32[2, 1, 1, 30]\nkept = greater(m, 0)\n",
                  "i = arange(shape=[20])\nr = reshape(i, shape=[20, 1])\nall = greater_equal(r, ",
                  least, ")\nb = bitwise_and(all, kept)\ny = attention(q, k, v, b)\nreturn y");
  };
  for (const int least : {0, 1}) {
    expect_fused(text(least));
    EXPECT_EQ(plan_of(text(least)).find("arange") == std::string::npos, least == 0);
  }
}

TEST(Attention, AFullyMaskedRowGivesWhatEagerGives) {
  for (const float fill : {-INFINITY, -FLT_MAX}) {
    const auto mask_rows = [&](Arrays& arrays) {
      for (Index i = 0; i < arrays[3].size(); ++i)
        arrays[3][i] = i / 300 % 3 == 0 || i % 300 > 90 ? fill : 0;
    };
    const std::string start = qkv({1, 1, 18, 4}, {1, 1, 300, 4}, 4) + "m = input f32[18, 300]\n";
    expect_fused(start + "y = attention(q, k, v, m)\nreturn y", mask_rows);
    expect_fused(concat(start, kScores, "t = add(s, m)\n", kWeigh), mask_rows);
    expect_fused(concat(start, kScores,
                        "t = add(s, m)\np = softmax(t)\nmost = max(t, axes=-1, keepdim=true)\n",
                        "n = equal(most, -inf)\nz = where(n, 0, p)\ny = matmul(z, v)\nreturn y"),
                 mask_rows);
    expect_fused(concat(start, kScores, "t = add(s, m)\np = softmax(t)\nn = not_equal(p, p)\n",
                        "z = where(n, 0, p)\ny = matmul(z, v)\nreturn y"),
                 mask_rows);
  }
}

TEST(Attention, NanAndInfReachWhatTheyReachUnfused) {
  const std::string start =
      qkv({1, 1, 20, 4}, {1, 1, 260, 4}, 4) + "m = input f32[260]\n" + kScores + "t = add(s, m)\n";
  for (const int operand : {0, 1, 2, 3}) {
    for (const float value : {NAN, INFINITY}) {
      const auto spoil = [&](Arrays& arrays) {
        for (Index i = 100; i < 260; ++i) arrays[3][i] = -INFINITY;
        arrays[operand][arrays[operand].size() - 2] = value;
      };
      expect_fused(start + kWeigh, spoil);
      expect_fused(
          start +
              "p = softmax(t)\nn = not_equal(p, p)\nz = where(n, 0, p)\ny = matmul(z, v)\nreturn y",
          spoil);
    }
  }
}

TEST(Attention, AnyMapsMayStandBetweenTheProducts) {
  const std::string start =
      qkv({2, 3, 19, 8}, {2, 3, 140, 8}, 8) + "m = input f32[3, 1, 1]\n" + kScores;
  for (const char* maps : {"t = div(s, 3)", "a = div(s, 5)\nb = tanh(a)\nt = mul(b, 5)",
                           "a = sigmoid(s)\nb = mul(s, 0.5)\nt = mul(a, b)",
                           "a = mul(s, 0.5)\nb = relu(a)\nt = add(a, b)",
                           "a = less(s, 0)\nt = where(a, -inf, s)", "t = mul(m, s)",
                           "o = full(shape=[19, 140], fill=1)\nu = triu(o, diagonal=1)\nb = "
                           "cast(u, dtype=bool)\nt = where(b, -inf, s)",
                           "i = arange(shape=[140])\nf = cast(i, dtype=f32)\ng = mul(f, m)\nh = "
                           "mul(g, 0.01)\nt = add(s, h)"}) {
    expect_fused(concat(start, maps, "\n", kWeigh));
  }
}

TEST(Attention, PaddingAddsToTheScoresThatItDoesNotHide) {
  const std::string text = qkv({1, 1, 20, 4}, {1, 1, 300, 4}, 4) +
                           "m = input f32[300]\ny = attention(q, k, v, m)\nreturn y";
  for (const Index biased : {-1, 0, 99, 100, 219}) {
    expect_fused(text, [&](Arrays& in) {
      for (Index i = 0; i < 300; ++i) in[3][i] = i == biased ? 5 : i < 220 ? 0 : -INFINITY;
    });
  }
}

const std::map<std::string, bool> kPaired = {{"paired_products", true}};
const std::string kAttend = "y = attention(q, k, v)\nreturn y";

// The screen hands a task to the plain products, whose bits it then has.
bool runs_paired(const std::string& text, const std::function<void(Arrays&)>& edit = {}) {
  expect_matches_reference(text, edit, kPaired);
  Random random(1);
  const Graph graph = Graph::parse(text);
  Arrays inputs = random_inputs(ir::parse(text, "test"), random);
  if (edit) edit(inputs);
  const auto result = [&](bool pairs) {
    const Program program = compile(graph, {.rewrites = {{"paired_products", pairs}}});
    EXPECT_EQ(program.explain().find("paired") != std::string::npos, pairs);
    return run(program, graph, inputs)[0].values();
  };
  return !std::ranges::equal(result(true), result(false), [](float a, float b) {
    return a == b || (std::isnan(a) && std::isnan(b));
  });
}

TEST(PairedAttention, TakesAnyLengths) {
  for (const auto& [queries, keys, depth, width] : std::vector<std::array<Index, 4>>{
           {17, 1, 16, 16}, {33, 128, 16, 48}, {70, 131, 32, 16}, {100, 400, 48, 32}}) {
    EXPECT_TRUE(runs_paired(qkv({1, 2, queries, depth}, {1, 1, keys, depth}, width) + kAttend));
  }
}

TEST(PairedAttention, FeaturesMayDifferInSizeAndScoresBePeaked) {
  const std::string text = qkv({1, 1, 40, 16}, {1, 1, 256, 16}, 16) + kAttend;
  EXPECT_TRUE(runs_paired(text, [](Arrays& in) {
    for (Index i = 3; i < in[0].size(); i += 16) in[0][i] *= 1e-6f;
    for (Index i = 3; i < in[1].size(); i += 16) in[1][i] *= 1e6f;
    for (Index i = 4; i < in[1].size(); i += 16) in[1][i] += 50;
    for (Index i = 5; i < in[2].size(); i += 16) in[2][i] *= 1e-6f;
  }));
  EXPECT_TRUE(runs_paired(text, [](Arrays& in) {
    for (Index i = 0; i < in[0].size(); ++i) in[0][i] *= 10;
  }));
}

TEST(PairedAttention, LargeTermsThatMeetZerosAreMultipliedPlainly) {
  const std::string text = qkv({1, 1, 40, 16}, {1, 1, 256, 16}, 16) + kAttend;
  // The first feature hides keys from every query, as a mask would.
  const auto hide = [](Arrays& in, Index first, float score, float value) {
    for (Index query = 0; query < 40; ++query) in[0][query * 16] = 1;
    for (Index key = 0; key < 256; ++key) {
      in[1][key * 16] = key < first ? 0 : score;
      if (key >= first) in[2][key * 16 + 1] *= value;
    }
  };
  for (const Index first : {10, 128, 255}) {
    EXPECT_FALSE(runs_paired(text, [&](Arrays& in) { hide(in, first, -1e7f, 1); }));
    EXPECT_FALSE(runs_paired(text, [&](Arrays& in) { hide(in, first, -15, 1e7f); }));
  }
  for (const int operand : {0, 1, 2}) {
    for (const float value : {NAN, INFINITY, 1e30f}) {
      EXPECT_FALSE(runs_paired(text, [&](Arrays& in) {
        for (Index row = 0; row < 40; row += 8) in[operand][row * 16 + 2] = value;
      }));
    }
  }
}

TEST(Attention, HeadsNeedNoPassOfTheirOwn) {
  const std::string text = R"(
    x = input f32[2, 21, 96]
    w = param f32[8, 32]
    all = reshape(x, shape=[2, 21, 12, 8])
    heads = permute(all, axes=[0, 2, 1, 3])
    q4 = slice(heads, shape=[2, 4, 21, 8])
    k4 = slice(heads, start=[0, 4, 0, 0], shape=[2, 4, 21, 8])
    v4 = slice(heads, start=[0, 8, 0, 0], shape=[2, 4, 21, 8])
    scaled = mul(q4, 0.3)
    kt = permute(k4, axes=[0, 1, 3, 2])
    q = reshape(scaled, shape=[8, 21, 8])
    k = reshape(kt, shape=[8, 8, 21])
    v = reshape(v4, shape=[8, 21, 8])
    s3 = matmul(q, k)
    s = reshape(s3, shape=[2, 4, 21, 21])
    p4 = softmax(s)
    p = reshape(p4, shape=[8, 21, 21])
    y3 = matmul(p, v)
    y4 = reshape(y3, shape=[2, 4, 21, 8])
    back = permute(y4, axes=[0, 2, 1, 3])
    rows = reshape(back, shape=[42, 32])
    y = linear(rows, w)
    return y)";
  expect_fused(text);
  EXPECT_EQ(plan_of(text).find("stage 3"), std::string::npos) << plan_of(text);
}

TEST(Attention, ScoresThatAreReadElsewhereStayInMemory) {
  const std::string start =
      qkv({2, 2, 9, 4}, {2, 2, 11, 4}, 5) + kScores + "t = mul(s, 2)\n" + kWeigh;
  for (const char* also : {", s", ", t", ", p"}) {
    EXPECT_EQ(plan_of(start + also).find("fused attention"), std::string::npos);
    expect_matches_reference(start + also);
  }
}

TEST(Attention, TheDecomposedFormGivesTheSame) {
  expect_matches_reference(qkv({2, 4, 9, 4}, {2, 2, 11, 4}, 5) +
                               "y = attention(q, k, v, causal=true, diagonal=-2)\nreturn y",
                           {}, {{"fuse_attention", false}});
}

TEST(Attention, NeedsNoMemoryForTheScores) {
  const std::string start = qkv({1, 2, 10000, 16}, {1, 2, 10000, 16}, 16);
  for (const std::string& rest :
       {std::string("y = attention(q, k, v, causal=true)\nreturn y"),
        std::string("m = input bool[10000, 10000]\ny = attention(q, k, v, m)\nreturn y"),
        concat(
            kScores,
            "o = full(shape=[10000, 10000], fill=-inf)\nm = triu(o, diagonal=1)\nt = add(s, m)\n",
            kWeigh)}) {
    EXPECT_NE(plan_of(start + rest).find("intermediates 0."), std::string::npos)
        << plan_of(start + rest);
  }
}

TEST(Attention, ReadsALargeBoolMaskWhereItLies) {
  constexpr Index kLength = 2050;
  const Graph graph =
      Graph::parse(concat("x = input f32[", kLength, ", 1]\nm = input bool[", kLength, ", ",
                          kLength, "]\nq = mul(x, 0)\ny = attention(q, x, x, m)\nreturn y"));
  std::vector<float> x(kLength);
  std::vector<float> y(kLength);
  std::vector<std::uint8_t> mask(kLength * kLength);
  for (Index i = 0; i < kLength; ++i) {
    x[i] = static_cast<float>(i);
    mask[i * kLength + i / 2] = mask[i * kLength + kLength - 1] = 1;
  }
  compile(graph).run_typed(
      {{x.data(), {kLength, 1}}, {mask.data(), Dtype::boolean, {kLength, kLength}}},
      {{y.data(), {kLength, 1}}});
  for (Index i = 0; i < kLength; ++i) ASSERT_EQ(y[i], (x[i / 2] + x.back()) / 2) << i;
}

TEST(Rotary, TurnsInTheTailOfItsProjection) {
  for (const Index length : {1, 19}) {
    const std::string start =
        concat("x = input f32[2, ", length, ", 8]\nw = param f32[192, 8]\ny = linear(x, w)\n",
               "split = reshape(y, shape=[2, ", length,
               ", 3, 64])\nq = permute(split, axes=[0, 2, 1, 3])\n", "low = slice(q, shape=[2, 3, ",
               length, ", 32])\n", "high = slice(q, start=[0, 0, 0, 32], shape=[2, 3, ", length,
               ", 32])\n");
    const auto tables = [&](int width) {
      return concat("a = input f32[2, 1, ", length, ", ", width, "]\nc = cos(a)\ns = sin(a)\n");
    };
    for (const std::string& rest :
         {tables(64) + "n = neg(high)\nr = concat(n, low, axes=-1)\nu = mul(q, c)\nv = mul(s, "
                       "r)\nout = add(u, v)",
          tables(32) +
              "lc = mul(low, c)\nhs = mul(s, high)\nls = mul(low, s)\nhc = mul(high, c)\n" +
              "u = sub(lc, hs)\nv = add(hc, ls)\nout = concat(u, v, axes=3)"}) {
      const std::string text = concat(start, rest, "\nreturn out");
      const std::string plan = plan_of(text);
      EXPECT_LT(plan.find("rotate("), plan.find("stage", plan.find("linear("))) << plan;
      expect_matches_reference(text);
      expect_matches_reference(text + ", y, low");
    }
  }
}

TEST(Matmul, BroadcastsAsNumPyDoesAndKeepsItsTail) {
  for (const auto& [a, b] : std::vector<std::pair<Shape, Shape>>{{{7}, {7}},
                                                                 {{7}, {2, 7, 3}},
                                                                 {{2, 5, 7}, {7}},
                                                                 {{5, 7}, {7, 20}},
                                                                 {{5, 7}, {1, 1, 7, 20}},
                                                                 {{3, 1, 9, 40}, {2, 40, 70}},
                                                                 {{2, 3, 900}, {2, 900, 17}},
                                                                 {{2, 3, 0}, {2, 0, 4}}}) {
    expect_matches_reference(
        concat("a = input f32", a, "\nb = input f32", b,
               "\nc = matmul(a, b)\nr = relu(c)\nd = mul(r, 0.1)\ne = sum(d)\nreturn d, e"));
  }
  const std::string plan = plan_of(
      "a = input f32[2, 9, 8]\nb = input f32[2, 8, 9]\nc = matmul(a, b)\nd = tanh(c)\nreturn d");
  EXPECT_EQ(plan.find("stage 2"), std::string::npos) << plan;
}

}  // namespace
}  // namespace tailfuse::testing
