// The types and ops of format 3: their text, and what inference refuses.
#include <gtest/gtest.h>

#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

// Every later release has to read it to the same graph.
constexpr const char* kVersion3 = R"(tfg 3
dim n = 5
ids = input i64[2, n] ~ uniform(0, 30)
keep = input bool[2, 1, 1, n]
table = param f32[30, 8]
codes = param u8[30]
x = embedding(table, ids)
q = reshape(x, shape=[2, 1, n, 8])
y = attention(q, q, q, keep, causal=true, diagonal=[n - 3], scale=[0.25])
wide = upsample_cubic(y, shape=[7, 12], align_corners=true, scale=[1.5, 1.5])
places = arange(stride=[-2], start=[n], shape=[n])
turned = roll(places, axes=[0], shift=[n - 1])
small = cast(turned, dtype=i32)
ones = full(fill=255, shape=[2, n], dtype=u8)
more = index_put(codes, ones, ids, axes=[0], accumulate=true)
best = argmax(wide, axes=[3], keepdim=true)
late = greater(best, 9007199254740992)
return small, more, late
)";

TEST(Format3, ReadsAndPrintsUnchanged) {
  const ir::Graph graph = ir::parse(kVersion3, "net.tfg");
  EXPECT_EQ(ir::print(graph), kVersion3);
  std::vector<std::pair<Dtype, Shape>> outputs;
  for (const Id id : graph.outputs()) outputs.emplace_back(graph[id].dtype, graph[id].shape);
  EXPECT_EQ(outputs,
            (std::vector<std::pair<Dtype, Shape>>{
                {Dtype::int32, {5}}, {Dtype::uint8, {30}}, {Dtype::boolean, {2, 1, 7, 1}}}));
}

TEST(Format3, IsWrittenOnlyForAGraphThatNeedsIt) {
  for (const auto& [body, version] : std::vector<std::pair<const char*, const char*>>{
           {"x = input f32[2]\ny = tanh(x)", "tfg 1"},
           {"x = input f32[n]\ny = tanh(x)", "tfg 2"},
           {"x = input f32[2]\ny = sin(x)", "tfg 3"},
           {"x = input f32[2]\ny = matmul(x, x)", "tfg 3"},
           {"x = input i32[2]\ny = neg(x)", "tfg 3"},
           {"x = input f32[2]\nunused = input bool[1]\ny = tanh(x)", "tfg 3"}}) {
    EXPECT_EQ(ir::print(ir::parse(concat("tfg 3\n", body, "\nreturn y"), "")).substr(0, 5), version)
        << body;
  }
}

using Refusals = std::vector<std::pair<const char*, const char*>>;

void expect_refusals(const Refusals& cases) {
  constexpr const char* kSources = R"(x = input f32[2, 3, 4]
    m = input f32[3, 4]
    s = input f32[]
    none = input f32[2, 0]
    i = input i64[2, 5]
    j = input i32[3]
    u = input u8[4]
    b = input bool[4]
    y = )";
  for (const auto& [call, message] : cases) {
    EXPECT_EQ(error_of([&] { ir::parse(concat(kSources, call, "\nreturn y"), "net.tfg"); }),
              concat("net.tfg:9: ", message));
  }
}

TEST(Format3, ErrorsNameTheTypes) {
  expect_refusals({
      {"add(x, u)", "add: u has type uint8, but x has float32; cast one of them"},
      {"concat(j, u, axes=0)", "concat: u has type uint8, but j has int32; cast one of them"},
      {"sin(j)", "sin: j has type int32, but this op does not take that; cast it first"},
      {"add(b, b)", "add: b has type bool, but this op does not take that; cast it first"},
      {"mean(i)", "mean: i has type int64, but this op does not take that; cast it first"},
      {"bitwise_not(m)",
       "bitwise_not: m has type float32, but this op does not take that; cast it first"},
      {"shift_left(b, b)",
       "shift_left: b has type bool, but this op does not take that; cast it first"},
      {"where(u, x, x)", "where: u has type uint8, but a condition must be bool"},
      {"where(1, x, x)", "where: the condition must be a tensor"},
      {"attention(m, m, m, j)", "attention: j has type int32, but a mask must be bool or a float"},
      {"embedding(m, u)", "embedding: u has type uint8, but indices must be int64 or int32"},
      {"index_put(b, b, j, axes=0, accumulate=true)", "index_put: bools cannot be accumulated"},
      {"add(u, 256)", "add: a number of type uint8 must be whole and between 0 and 255, not 256"},
      {"less(u, 0.5)", "less: a number of type uint8 must be whole and between 0 and 255, not 0.5"},
      {"equal(b, nan)", "equal: a number of type bool must be whole and between 0 and 1, not nan"},
      {"full(shape=[2], fill=-1, dtype=u8)",
       "full: a number of type uint8 must be whole and between 0 and 255, not -1"},
      {"cast(x, dtype=f64)",
       "the element type must be f32, bf16, f16, i64, i32, u8 or bool, not 'f64'"},
  });
}

// As a float64, the first would pass for 2^53.
TEST(Format3, AnIntegerThatNoNumberHoldsIsRefused) {
  for (const char* number : {"9007199254740993", "-9007199254740993", "1e19"}) {
    for (const std::string& call :
         {concat("add(i, ", number, ")"), concat("full(dtype=i64, fill=", number, ")")}) {
      const std::string error =
          error_of([&] { ir::parse("i = input i64[2]\ny = " + call + "\nreturn y", ""); });
      EXPECT_NE(error.find("must be whole and between"), std::string::npos) << call << error;
    }
  }
}

TEST(Format3, ErrorsNameTheShapes) {
  expect_refusals({
      {"matmul(x, m)", "matmul: x has 4 columns but m has 3 rows"},
      {"matmul(x, s)", "matmul: s must have rank 1 or more"},
      {"attention(x, m, m)", "attention: x has rank 3 but m has rank 2"},
      {"attention(m, none, none)", "attention: m has 4 features but none has 0"},
      {"attention(none, none, none)", "attention: none of shape [2, 0] has no features"},
      {"attention(m, m, none)", "attention: m has 3 keys but none has 2 values"},
      {"attention(m, m, m, b)", "attention: b of shape [4] does not broadcast to [3, 3]"},
      {"attention(m, m, m, scale=[1, 2])", "attention: scale must have one entry, not 2"},
      {"attention(m, m, m, scale=inf)", "attention: scale must be finite"},
      {"attention(m, m, m, diagonal=1)", "attention: diagonal needs causal=true"},
      {"embedding(x, j)", "embedding: x must have rank 2, not shape [2, 3, 4]"},
      {"index_select(x, i, axes=0)", "index_select: i must have rank 1, not shape [2, 5]"},
      {"index_select(none, j, axes=1)",
       "index_select: axis 1 of none is empty, so every index is out of range"},
      {"gather(m, i, axes=0)", "gather: i of shape [2, 5] does not fit within m of shape [3, 4]"},
      {"gather(m, j, axes=0)", "gather: j of shape [3] does not fit within m of shape [3, 4]"},
      {"index(m, j, j, axes=1)", "index: m of shape [3, 4] has no 2 axes from axis 1 on"},
      {"index(m, i, j, axes=0)", "index: j of shape [3] does not broadcast with [2, 5]"},
      {"index_put(m, x, j, axes=0)",
       "index_put: x of shape [2, 3, 4] does not broadcast to [3, 4]"},
      {"cumsum(x)", "cumsum: axes must have one entry, not 0"},
      {"argmax(x, axes=[0, 1])", "argmax: axes must have one entry, not 2"},
      {"triu(u)", "triu: u of shape [4] must have rank 2 or more"},
      {"tril(m, diagonal=[1, 2])", "tril: diagonal must have one entry, not 2"},
      {"tril(m, diagonal=9223372036854775807)",
       "tril: diagonal must be within 2^48 of 0, not 9223372036854775807"},
      {"flip(m)", "flip: axes is missing"},
      {"roll(m, axes=[0, 1], shift=[1, 2, 3])", "roll: shift has 3 entries for 2 axes"},
      {"arange(shape=[2, 2])", "arange: start, shape and stride must have one entry each"},
      {"arange(shape=[-1])", "arange: shape [-1] has a negative extent"},
      {"full(shape=[-1])", "full: shape [-1] has a negative extent"},
      {"argmin(none, axes=1)", "argmin: axis 1 of none is empty"},
      {"upsample_linear(x, shape=[2, 2], scale=[1, 2, 3])",
       "upsample_linear: scale has 3 entries, but shape has 2"},
      {"upsample_cubic(x, shape=[2], scale=[0])",
       "upsample_cubic: scale must be positive and finite, not 0"},
      {"upsample_linear(none, shape=[2])",
       "upsample_linear: none of shape [2, 0] has an empty pooled axis"},
  });
}

}  // namespace
}  // namespace tailfuse::testing
