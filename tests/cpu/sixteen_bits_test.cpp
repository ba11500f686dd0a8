// bfloat16 and float16: the conversions, where a value is rounded, and random graphs.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <regex>

#include "cpu/modelled/units.h"
#include "ir/text_form.h"
#include "reference/reference.h"
#include "support/random_graph.h"

namespace tailfuse::testing {
namespace {

constexpr Index kPatterns = 1 << 16;

// From the definition of a floating type with so many bits after the point.
double decoded(Index bits, Dtype dtype) {
  const int fraction = dtype == Dtype::bfloat16 ? 7 : 10;
  const int highest = (1 << (15 - fraction)) - 1;
  const int exponent = static_cast<int>(bits >> fraction) & highest;
  const auto rest = static_cast<double>(bits % (1 << fraction));
  const double size = exponent == highest
                          ? (rest == 0 ? HUGE_VAL : std::nan(""))
                          : std::ldexp(rest + (exponent > 0 ? 1 << fraction : 0),
                                       std::max(exponent, 1) - highest / 2 - fraction);
  return bits >> 15 != 0 ? -size : size;
}

bool is_same(Exact a, Exact b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

Trial::Judge same_values() {
  return [](const Arrays& got, const Expected& expected) {
    for (int o = 0; o < length(got); ++o) {
      ASSERT_TRUE(got[o].gaps_are_untouched());
      for (Index i = 0; i < got[o].size(); ++i)
        ASSERT_TRUE(is_same(got[o].get(i), expected[o][i]))
            << got[o].get(i) << " for " << expected[o][i] << " at " << i << " of " << o;
    }
  };
}

// `$` stands for the type.
ir::Graph typed(const std::string& text, Dtype dtype) {
  return ir::parse(std::regex_replace(text, std::regex("[$]"), about(dtype).in_text), "test");
}

// Each pair of layouts takes other kernels.
void expect_exactly(const ir::Graph& graph, const std::vector<Exact>& values,
                    const Expected& expected) {
  Random random(1);
  for (const Layout from : {Layout::row_major, Layout::channels_last, Layout::scattered}) {
    Arrays inputs = random_inputs(graph, random, from);
    for (Index i = 0; i < length(values); ++i) inputs[0].set(i, values[i]);
    for (const cpu::Kernels* kernels : all_kernels()) {
      for (const Layout to : {Layout::row_major, Layout::scattered})
        expect_outputs(graph, inputs, expected,
                       {.kernels = kernels, .layout = to, .judge = same_values()});
    }
  }
}

class SixteenBits : public ::testing::TestWithParam<Dtype> {};

TEST_P(SixteenBits, EveryValueIsReadExactly) {
  std::vector<Exact> values;
  for (Index bits = 0; bits < kPatterns; ++bits) {
    const auto pattern = static_cast<std::uint16_t>(bits);
    values.push_back(decoded(bits, GetParam()));
    ASSERT_TRUE(is_same(float_at(&pattern, 0, GetParam()), values.back())) << bits;
  }
  expect_exactly(typed("x = input $[2, 32, 1024]\ny = cast(x, dtype=f32)\nz = copy(x)\nreturn y, z",
                       GetParam()),
                 values, {values, values});
}

// Each value, the tie above it, and the floats on either side of that.
TEST_P(SixteenBits, EveryTieGoesToTheEvenValue) {
  std::vector<Exact> values;
  std::vector<Exact> rounded;
  for (Index bits = 0; bits < kPatterns; ++bits) {
    const double own = decoded(bits, GetParam());
    if (!std::isfinite(own)) {
      // A NaN's set bits may all lie in the part that is cut off.
      const auto special = std::bit_cast<float>(
          static_cast<std::uint32_t>(0x7F800000 | (bits & 0x8000) << 16 | bits % 128));
      values.insert(values.end(), 4, special);
      rounded.insert(rounded.end(), 4, special);
      continue;
    }
    const double next = decoded(bits + 1, GetParam());
    const auto tie = static_cast<float>(
        std::isinf(next) ? own + (own - decoded(bits - 1, GetParam())) / 2 : (own + next) / 2);
    values.insert(values.end(), {own, std::nextafter(tie, 0.0f), tie,
                                 std::nextafter(tie, std::copysign(INFINITY, tie))});
    rounded.insert(rounded.end(), {own, own, bits % 2 == 0 ? own : next, next});
  }
  for (Index i = 0; i < length(values); ++i)
    ASSERT_TRUE(is_same(rounded_to(GetParam(), static_cast<double>(values[i])), rounded[i]))
        << values[i];
  // A store rounds the first, and a formula the second.
  for (const char* output : {"y", "z"}) {
    expect_exactly(
        typed(
            concat(
                "x = input f32[2, 32, 4096]\ny = cast(x, dtype=$)\nz = cast(y, dtype=f32)\nreturn ",
                output),
            GetParam()),
        values, {rounded});
  }
}

TEST_P(SixteenBits, OnlyStoresCastsAndDecisionsRound) {
  const ir::Graph graph = typed(R"(
      x = input $[2]
      near = add(x, 0.0001)
      is_same = equal(near, x)
      is_tenth = equal(x, 0.1)
      wide = cast(x, dtype=f32)
      moved = add(wide, 0.0002)
      narrow = cast(moved, dtype=$)
      lost = sub(narrow, x)
      near2 = add(x, 0.00390625)
      again = add(near2, 1024)
      back = sub(again, 1024)
      return is_same, is_tenth, lost, back)",
                                GetParam());
  const double tenth = rounded_to(GetParam(), 0.1);
  Random random(1);
  Arrays inputs = random_inputs(graph, random);
  inputs[0].set(0, 0.75);
  inputs[0].set(1, tenth);
  const Expected expected = reference_outputs(graph, inputs);
  EXPECT_EQ(expected[0][0], 1);
  EXPECT_EQ(expected[1], (std::vector<Exact>{0, 1}));
  EXPECT_EQ(expected[2][0], 0);
  EXPECT_EQ(expected[3][0], 0.75390625);
  expect_outputs(graph, inputs, expected, {});
}

TEST_P(SixteenBits, AUsersOpTakesOneType) {
  EXPECT_EQ(
      error_of(
          [] { typed("x = input $[2]\ny = input f32[2]\nz = add(x, y)\nreturn z", GetParam()); }),
      concat("test:3: add: y has type float32, but x has ", GetParam(), "; cast one of them"));
  EXPECT_TRUE(ir::print(typed("x = input $[2]\nreturn x", GetParam())).starts_with("tfg 4\n"));
}

// Stores that go past the caches, along rows and across them, from any alignment.
TEST_P(SixteenBits, StreamedStoresAreThoseOfPlainOnes) {
  with_floating(GetParam(), [&]<class T>(T) {
    Random random(2);
    std::vector<float> cells(Index{1024} * cpu::kCell);
    for (float& value : cells) value = static_cast<float>(random.signed_unit());
    for (const cpu::Kernels* kernels : all_kernels()) {
      const cpu::Moves<T, float>& moves = kernels->moves<T, float>();
      for (int trial = 0; trial < 20; ++trial) {
        const Index rows = random.between(1, cpu::kCell);
        const Index columns = random.between(256, 700);
        const Index pitch = columns + random.between(0, 40);
        const Index first = random.between(0, 31);
        const auto stored = [&](bool streams) {
          std::vector<T> out(2 * rows * pitch + 32, T(7.0f));
          (streams ? moves.copy_streaming : moves.copy)(
              {&out[first], {cells.data()}, {rows, {pitch, 1}}, {columns, {1, cpu::kCell}}});
          moves.move_rows({.out = &out[first + rows * pitch],
                           .in = {cells.data()},
                           .inner = {rows, {pitch, 1024}}},
                          {columns, cpu::kCell, true, streams});
          return std::vector<float>(out.begin(), out.end());
        };
        ASSERT_EQ(stored(true), stored(false)) << kernels->name;
      }
    }
  });
}

TEST(StreamedStores, WholeLinesNeedNoRing) {
  constexpr Index kPitch = 80;
  alignas(64) std::array<float, cpu::kCell * kPitch> cells{};
  std::iota(cells.begin(), cells.end(), 1.0f);
  for (const cpu::Kernels* kernels : all_kernels()) {
    for (const Index columns : {16, 64, 70}) {
      alignas(64) std::array<float, cpu::kCell * kPitch> out{};
      kernels->moves<float, float>().copy_streaming(
          {out.data(), {cells.data()}, {cpu::kCell, {kPitch, 1}}, {columns, {1, cpu::kCell}}});
      for (Index i = 0; i < length(out); ++i)
        ASSERT_EQ(out[i], i % kPitch < columns ? cells[i % kPitch * cpu::kCell + i / kPitch] : 0);
    }
  }
}

Arrays with_values(const Arrays& values, Arrays arrays) {
  for (int s = 0; s < length(arrays); ++s) {
    for (Index i = 0; i < arrays[s].size(); ++i) arrays[s].set(i, values[s].get(i));
  }
  return arrays;
}

// What is not the rounding of a right result may err up to 1.25 times as much as ops that each
// round.
Trial::Judge within_the_rule(const ir::Graph& graph, const Arrays& inputs) {
  return [&](const Arrays& got, const Expected& expected) {
    reference::Evaluator eager(graph, views(inputs), true);
    for (int o = 0; o < length(got); ++o) {
      ASSERT_TRUE(got[o].gaps_are_untouched());
      double own = 0;
      double theirs = 0;
      for (Index i = 0; i < got[o].size(); ++i) {
        const auto exact = static_cast<double>(expected[o][i]);
        if (got[o].error_at(i, exact) > 1)
          own += std::pow(static_cast<double>(got[o].get(i)) - exact, 2);
        if (std::isfinite(exact)) theirs += std::pow(eager.at(graph.outputs()[o], i) - exact, 2);
      }
      if (own == 0) continue;
      // A few errors say little of their size.
      EXPECT_LE(std::sqrt(own), (1.25 + 8 / std::sqrt(got[o].size())) * std::sqrt(theirs))
          << "output " << o;
    }
  };
}

template <class Check>
void for_random_graphs(Index share, Check check) {
  const Index count = from_environment("TAILFUSE_GRAPHS", 400) / share;
  const Index first = from_environment("TAILFUSE_SEED", 0);
  for (Index seed = first; seed < first + count && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    Random random(seed + (Index{1} << 41));
    check(random);
  }
}

Trial random_trial(Random& random) {
  return {
      .kernels = random.pick(all_kernels()),
      .layout = random.pick<Layout>({Layout::row_major, Layout::channels_last, Layout::scattered}),
      .rewrites = random_rewrites(random),
      .frozen = random.one_in(2),
      .upset = random.one_in(4) ? nullptr : &random};
}

// `narrow` has the ops of `graph`. Returns false if no engine could be held to the tolerance on
// them.
template <class Check>
bool check_like(const ir::Graph& graph, const ir::Graph& narrow, Random& random, Check check) {
  Arrays inputs = random_inputs(narrow, random, random_trial(random).layout);
  const Arrays wide = with_values(inputs, random_inputs(graph, random));
  const Expected expected = reference_outputs(graph, wide);
  if (is_ill_conditioned(graph, wide, expected, random)) return false;
  for (int i = 0; i < 2; ++i) {
    Trial trial = random_trial(random);
    if (random.one_in(2))
      trial.rewrites[random.pick<std::string>(
          {"winograd", "strassen", "stream_weights", "paired_products"})] = true;
    check(inputs, expected, trial);
  }
  return true;
}

ir::Graph any_graph(Random& random) {
  return random.pick<ir::Graph (*)(Random&)>({random_contraction, random_graph, random_linear_tail,
                                              random_typed_graph, random_attention})(random);
}

TEST_P(SixteenBits, RandomGraphsLoadAndStoreThem) {
  Index checked = 0;
  for_random_graphs(2, [&](Random& random) {
    const ir::Graph graph = any_graph(random);
    const ir::Graph narrow = with_narrow_ends(graph, GetParam(), random);
    checked += check_like(graph, narrow, random,
                          [&](const Arrays& inputs, const Expected& expected, const Trial& trial) {
                            expect_outputs(narrow, inputs, expected, trial);
                          });
  });
  EXPECT_GT(checked, from_environment("TAILFUSE_GRAPHS", 400) / 4);
}

ir::Graph all_in(const ir::Graph& graph, Dtype dtype) {
  ir::Graph result;
  for (Id id = 0; id < graph.size(); ++id) {
    Node node = graph[id];
    if (ir::info(node.op).takes("dtype") && node.is_float()) node.attributes.dtype = dtype;
    result.add(std::move(node));
  }
  for (const Id id : graph.outputs()) result.add_output(id);
  return result;
}

TEST_P(SixteenBits, RandomGraphsOfThemKeepTheRule) {
  for_random_graphs(2, [&](Random& random) {
    const ir::Graph graph = any_graph(random);
    const ir::Graph narrow = all_in(graph, GetParam());
    check_like(graph, narrow, random, [&](const Arrays& inputs, const Expected&, Trial trial) {
      trial.judge = within_the_rule(narrow, inputs);
      expect_outputs(narrow, inputs, reference_outputs(narrow, inputs), trial);
    });
  });
}

INSTANTIATE_TEST_SUITE_P(Types, SixteenBits, ::testing::Values(Dtype::bfloat16, Dtype::float16),
                         ::testing::PrintToStringParamName());

// Null stands for this processor's own dot products.
class Bfloat16Units : public ::testing::TestWithParam<const cpu::Bfloat16Unit*> {
 protected:
  void SetUp() override {
    if (GetParam() == nullptr && cpu::machine_for(cpu::best_kernels(), 1).bf16_dots == nullptr)
      GTEST_SKIP() << "the processor has no AVX512-BF16";
  }

  // The operands are exact in bfloat16, so the tolerance is that of float32. Returns the plan.
  static std::string check(const ir::Graph& graph, Random& random) {
    const bool is_wide = random.one_in(3);
    const ir::Graph narrow = all_in(graph, Dtype::bfloat16);
    Outcome outcome;
    check_like(
        graph, narrow, random,
        [&](const Arrays& inputs, const Expected& expected, const Trial& drawn) {
          const ir::Graph& used =
              is_wide ? graph : with_narrow_ends(graph, Dtype::bfloat16, random);
          expect_outputs(
              used, with_values(inputs, random_inputs(used, random, random_trial(random).layout)),
              expected,
              {.layout = drawn.layout,
               .rewrites = {{GetParam() == &cpu::modelled::kTiles ? "amx" : "bf16_dots", true}},
               .frozen = drawn.frozen,
               .upset = drawn.upset,
               .outcome = &outcome,
               .precision = "bf16",
               .unit = GetParam()});
        });
    return outcome.plan;
  }

  static const char* name() {
    return (GetParam() != nullptr ? *GetParam() : cpu::modelled::kDots).name;
  }
};

TEST_P(Bfloat16Units, RandomContractionsMatchReference) {
  Index used = 0;
  for_random_graphs(4, [&](Random& random) {
    used += check(random_contraction(random), random).find(name()) != std::string::npos;
  });
  EXPECT_GT(used, from_environment("TAILFUSE_GRAPHS", 400) / 12);
}

TEST_P(Bfloat16Units, LinearLayersOfAnySizeMatchReference) {
  Index in_place = 0;
  for_random_graphs(12, [&](Random& random) {
    const Index depth = random.one_in(2) ? 32 * random.between(1, 12) : random.between(1, 1100);
    const Index rows = random.between(1, random.one_in(2) ? 20 : 20000 / (depth + 130));
    const Index channels = random.between(1, std::min<Index>(210, 600000 / (rows * depth)));
    const std::string plan = check(
        ir::parse(concat("x = input f32[", rows, ", ", depth, "]\nw = param f32[", channels, ", ",
                         depth, "]\nb = param f32[", channels, "]\ny = linear(x, w, b)\nreturn y"),
                  "test"),
        random);
    in_place += plan.find(concat(name(), ", with the weights where they lie")) != std::string::npos;
  });
  EXPECT_GT(in_place, 0);
}

TEST_P(Bfloat16Units, ProductsOfTwoTensorsMatchReference) {
  for_random_graphs(12, [&](Random& random) {
    const Index depth = random.between(1, random.one_in(3) ? 300 : 40);
    const Index rows = random.between(5, 40);
    const Index columns = random.between(2, 140);
    const bool attends = random.one_in(2);
    const std::string text = concat(
        "q = input f32[2, ", rows, ", ", depth, "]\nk = input f32[2, ", columns, ", ", depth, "]\n",
        attends
            ? concat("v = input f32[2, ", columns,
                     ", 5]\ny = attention(q, k, v, causal=", random.one_in(2) ? "true" : "false",
                     ", scale=", random.one_in(2) ? 0.125 : 0.1, ")")
            : "t = permute(k, axes=[0, 2, 1])\ny = matmul(q, t)",
        "\nreturn y");
    const std::string plan = check(ir::parse(text, "test"), random);
    EXPECT_TRUE(plan.empty() || plan.find(name()) != std::string::npos) << plan;
  });
}

INSTANTIATE_TEST_SUITE_P(ModelsAndOwn, Bfloat16Units,
                         ::testing::Values(&cpu::modelled::kDots, &cpu::modelled::kTiles, nullptr),
                         [](const auto& each) {
                           return each.param == nullptr ? "own"
                                  : each.index == 0     ? "dots"
                                                        : "tiles";
                         });

TEST(Bfloat16, TheModelOfDotProductsGivesTheProcessorsBits) {
  const cpu::Bfloat16Unit* const own = cpu::machine_for(cpu::best_kernels(), 1).bf16_dots;
  if (own == nullptr) GTEST_SKIP() << "the processor has no AVX512-BF16";
  constexpr Index kDepth = 64;
  constexpr Index kLanes = cpu::bfloat16::kPanelRows;
  Random random(3);
  for (const int exponent :
       {0, -62, -126, 63}) {  // Sums that underflow, subnormals, and overflows.
    std::vector<float> values((kLanes + own->chunk) * kDepth);
    for (float& value : values)
      value = static_cast<float>(std::ldexp(random.signed_unit(), exponent));
    const auto sums_by = [&](const cpu::Bfloat16Unit& unit) {
      std::vector<float> couples(values.size() / 2);
      unit.round_rows({.out = couples.data(), .in = values.data(), .count = length(values)});
      std::vector<float> sums(unit.chunk * kLanes);
      unit.multiply_rows({reinterpret_cast<const Bfloat16*>(&couples[kLanes * kDepth / 2]), kDepth,
                          couples.data(), kLanes, kDepth, sums.data()});
      sums.insert(sums.end(), couples.begin(), couples.end());
      return sums;
    };
    EXPECT_TRUE(std::ranges::equal(sums_by(*own), sums_by(cpu::modelled::kDots), is_same))
        << exponent;
  }
}

TEST(Bfloat16, UnitsAreChosenOnlyWhereOperandsMayBeRounded) {
  const auto plan = [](const char* type, const char* precision) {
    const ir::Graph graph = ir::parse(concat("x = input ", type, "[64, 256]\nw = param ", type,
                                             "[256, 256]\ny = linear(x, w)\nreturn y"),
                                      "test");
    Random random(4);
    Outcome outcome;
    const Arrays inputs = with_values(random_inputs(all_in(graph, Dtype::bfloat16), random),
                                      random_inputs(graph, random));
    expect_outputs(graph, inputs, reference_outputs(graph, inputs),
                   {.rewrites = {{"bf16_dots", true}},
                    .outcome = &outcome,
                    .precision = precision,
                    .unit = &cpu::modelled::kDots});
    return outcome.plan.find("bfloat16 dot products") != std::string::npos;
  };
  EXPECT_TRUE(plan("bf16", "fp32"));
  EXPECT_TRUE(plan("f32", "bf16"));
  EXPECT_FALSE(plan("f32", "fp32"));
  EXPECT_FALSE(plan("f32", "tf32"));
  EXPECT_FALSE(plan("f16", "bf16"));
}

TEST(Bfloat16, ALayerThatTakesOverACastStillRounds) {
  for (const int rows : {1, 40}) {
    const ir::Graph graph =
        ir::parse(concat("x = input bf16[", rows,
                         ", 200]\nw = param f32[200, 200]\nn = cast(w, dtype=bf16)\n"
                         "y = linear(x, n)\nz = cast(y, dtype=f32)\nreturn z"),
                  "test");
    Random random(5);
    const Arrays inputs = random_inputs(graph, random);
    for (const cpu::Kernels* kernels : all_kernels()) {
      Outcome outcome;
      expect_outputs(graph, inputs, reference_outputs(graph, inputs),
                     {.kernels = kernels, .outcome = &outcome});
      EXPECT_EQ(outcome.plan.find("to_bfloat16") == std::string::npos,
                cpu::machine_for(*kernels, 1).bf16_dots != nullptr);
    }
  }
}

TEST(Bfloat16, TilesWaitToBeForced) {
  ir::Graph graph;
  const auto source = [&] {
    return graph.add(
        {.op = Op::input, .attributes = {.shape = {512, 512}}, .name = concat("x", graph.size())});
  };
  graph.add_output(graph.add(
      {.op = Op::linear, .operands = {source(), source()}, .precision = Dtype::bfloat16}));
  const auto takes_tiles = [&](const std::map<std::string, bool>& forced) {
    const cpu::Machine machine{
        .vector_width = 16, .panel_slabs = 4, .adds_apart = true, .amx = &cpu::modelled::kTiles};
    return describe(cpu::make_schedule(graph, std::vector<Shape>(3, {512, 1}), machine,
                                       {forced, cpu::Use::if_it_pays}))
               .find("AMX") != std::string::npos;
  };
  EXPECT_FALSE(takes_tiles({}));
  EXPECT_TRUE(takes_tiles({{"amx", true}}));
}

}  // namespace
}  // namespace tailfuse::testing
