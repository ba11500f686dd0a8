// Integers and bools through the public API, and the faults that their values can have.
#include <gtest/gtest.h>

#include <array>

#include "api/access.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

constexpr Index kLeast = std::numeric_limits<Index>::min();
constexpr Index kMost = std::numeric_limits<Index>::max();

TEST(TypedApi, BuildsAndRunsAGraphOfSeveralTypes) {
  Graph graph;
  const Value ids = graph.typed_input("ids", Dtype::int32, {2}, {"n"});
  const Value table = graph.typed_param("table", Dtype::int64, {3, 1});
  const Value rows =
      graph.apply("add", {graph.apply("embedding", {table, ids}), graph.constant(1)});
  graph.output(rows);
  graph.output(graph.apply("less", {rows, graph.constant(0)}));
  EXPECT_EQ(graph.dtype(rows), Dtype::int64);
  EXPECT_EQ(graph.port_dtype(graph.inputs()[0]), Dtype::int32);
  EXPECT_EQ(graph.port_dtype(graph.outputs()[1]), Dtype::boolean);

  const std::array<std::int32_t, 3> backwards = {0, 1, 2};
  const std::array<Index, 3> entries = {kMost, Index{1} << 53, -7};
  std::array<Index, 3> sums{};
  std::array<bool, 3> signs{};
  compile(graph).run_typed({{&backwards[2], {3}, {-1}}, {entries.data(), {3, 1}}},
                           {{sums.data(), {3, 1}}, {signs.data(), {3, 1}}});
  EXPECT_EQ(sums, (std::array<Index, 3>{-6, (Index{1} << 53) + 1, kLeast}));
  EXPECT_EQ(signs, (std::array{true, false, true}));
}

TEST(TypedApi, RefusesTensorsOfAnotherTypeOrPlace) {
  const Program program =
      compile(Graph::parse("x = input i64[2]\ny = cast(x, dtype=u8)\nreturn y"));
  std::array<Index, 3> x{};
  std::array<std::uint8_t, 2> y{};
  std::array<float, 2> floats{};
  const auto error = [&](const TypedInput& in, const TypedOutput& out) {
    return error_of([&] { program.run_typed({in}, {out}); });
  };
  const TypedInput input(x.data(), {2});
  const TypedOutput output(y.data(), {2});
  void* const bytes = x.data();
  EXPECT_EQ(error({floats.data(), {2}}, output), "input x has dtype float32 but must be int64");
  EXPECT_EQ(error(input, {y.data(), Dtype::boolean, {2}}),
            "output y has dtype bool but must be uint8");
  EXPECT_EQ(error({advanced(bytes, 4, Dtype::uint8), Dtype::int64, {2}}, output),
            "input x is not aligned to 8 bytes");
  EXPECT_EQ(error(input, {advanced(bytes, 15, Dtype::uint8), Dtype::uint8, {2}}),
            "output y overlaps input x");
  EXPECT_EQ(error(input, {advanced(bytes, 16, Dtype::uint8), Dtype::uint8, {2}}), "no error");
  EXPECT_EQ(error_of([&] { program.run({{floats.data(), {2}}}, {{floats.data(), {2}}}); }),
            "input x has dtype float32 but must be int64");
}

// A mask that was made by a view of bytes may hold others than 0 and 1.
TEST(TypedApi, AnyByteButZeroIsTrue) {
  const Graph graph = Graph::parse(R"(
    b = input bool[4]
    both = bitwise_and(b, 1)
    count = cast(b, dtype=i32)
    first = argmax(b, axes=0)
    return both, count, first)");
  const std::array<std::uint8_t, 4> bytes = {0, 2, 255, 1};
  std::array<bool, 4> both{};
  std::array<std::int32_t, 4> count{};
  Index first = 0;
  compile(graph).run_typed({{bytes.data(), Dtype::boolean, {4}}},
                           {{both.data(), {4}}, {count.data(), {4}}, {&first, Shape{}}});
  EXPECT_EQ(both, (std::array{false, true, true, true}));
  EXPECT_EQ(count, (std::array{0, 1, 1, 1}));
  EXPECT_EQ(first, 1);
}

// The last element of `i` is `last`, and the others are 1. A later call with good data must work.
std::string fault_of(const std::string& call, Index last, const Options& options = {}) {
  const Graph graph = Graph::parse(concat(R"(
    i = input i64[2, 40000]
    x = input f32[2, 3]
    flat = reshape(i, shape=[80000])
    one = full(fill=1)
    y = )",
                                          call, "\nreturn y"));
  const Program program = compile(graph, options);
  Random random(0);
  Arrays inputs = random_inputs(Access::ir(graph), random);
  for (Index k = 0; k < inputs[0].size(); ++k) inputs[0].set(k, 1);
  const Arrays before = run(program, graph, inputs, {.threads = 3});
  inputs[0].set(inputs[0].size() - 1, static_cast<Exact>(last));
  std::string error = error_of([&] { run(program, graph, inputs, {.threads = 3}); });
  inputs[0].set(inputs[0].size() - 1, 1);
  expect_same_bits(run(program, graph, inputs, {.threads = 3}), before);
  return error;
}

TEST(TypedFaults, AnIndexOutOfRangeNamesTheOpAndTheValue) {
  struct Case {
    std::string call;
    int axis;
    Index least;
  };
  for (const auto& [call, axis, least] : {Case{"embedding(x, i)", 0, 0},
                                          {"index_select(x, flat, axes=1)", 1, 0},
                                          {"gather(x, i, axes=1)", 1, 0},
                                          {"index(x, i, axes=1)", 1, -3},
                                          {"index_put(x, one, i, axes=0)", 0, -2}}) {
    const Index extent = 2 + axis;
    for (const Index bad : {least - 1, extent, Index{1} << 32, kLeast, kMost}) {
      EXPECT_EQ(fault_of(call, bad),
                concat("y: ", call.substr(0, call.find('(')), ": index ", bad,
                       " is out of range for axis ", axis, ", which has ", extent, " elements"));
    }
    for (const Index good : {least, extent - 1}) EXPECT_EQ(fault_of(call, good), "no error");
  }
}

TEST(TypedFaults, AnIntegerDividedByZeroNamesTheOpAndTheValue) {
  for (const char* op : {"floor_divide", "trunc_divide", "remainder", "fmod"}) {
    EXPECT_EQ(fault_of(concat(op, "(7, i)"), 0), concat("y: ", op, ": 7 is divided by 0"));
    EXPECT_EQ(fault_of(concat(op, "(7, i)"), -1), "no error");
  }
}

TEST(TypedFaults, LeaveAPartOfASplitBatch) {
  EXPECT_EQ(fault_of("remainder(7, i)", 0, {.rewrites = {{"split_batch", true}}, .freeze = true}),
            "y: remainder: 7 is divided by 0");
}

TEST(TypedFaults, TheLeastIntegerOverMinusOneWraps) {
  expect_matches_reference(R"(
    x = input i64[2]
    a = floor_divide(x, -1)
    b = trunc_divide(x, -1)
    c = remainder(x, -1)
    d = fmod(x, -1)
    return a, b, c, d)",
                           [](Arrays& arrays) { arrays[0].set(0, kLeast); });
}

TEST(TypedApi, AProductOrAJoinMayTakeTheNormOfNothing) {
  for (const char* op :
       {"softmax", "log_softmax", "layer_norm", "group_norm", "instance_norm", "batch_norm"}) {
    expect_matches_reference(concat("e = input f32[2, 3, 0]\nv = input f32[2, 0, 4]\np = ", op,
                                    "(e)\ny = matmul(p, v)\nz = concat(p, y, axes=2)\nreturn z"));
  }
}

// Large enough for several tasks in each stage.
TEST(TypedApi, ResultsDoNotDependOnTheThreadCount) {
  const Graph graph = Graph::parse(R"(
    ids = input i64[2, 3, 210] ~ uniform(0, 500)
    table = param f32[500, 32]
    x = embedding(table, ids)
    keep = less(ids, 400)
    mask = reshape(keep, shape=[2, 3, 1, 210])
    y = attention(x, x, x, mask, causal=true)
    yt = permute(y, axes=[0, 1, 3, 2])
    products = matmul(yt, x)
    sums = cumsum(y, axes=2)
    whole = prod(sums, axes=3)
    best = argmax(sums, axes=3)
    wide = upsample_cubic(sums, shape=[100, 70])
    counts = index_put(table, y, best, axes=0, accumulate=true)
    return products, whole, best, wide, counts)");
  Random random(0);
  const Arrays inputs = random_inputs(Access::ir(graph), random);
  const Arrays alone = run(compile(graph), graph, inputs, {.threads = 1});
  for (const int threads : {2, 3, 7})
    expect_same_bits(run(compile(graph), graph, inputs, {.threads = threads}), alone);
}

}  // namespace
}  // namespace tailfuse::testing
