// Paired products on their own, forced on: their results, and what their screen turns away.
#include <gtest/gtest.h>

#include <cmath>

#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

constexpr Index kPairedTerms = 200;
constexpr const char* kPairedLinear =
    "x = input f32[23, 200]\nw = param f32[70, 200]\ny = linear(x, w)\nreturn y";

// On each set of kernels. `edit` gets the operand's number, the row, the term and the value.
// Returns the worst error, and the least that was screened out.
Outcome run_paired(const std::function<float(int, Index, Index, float)>& edit,
                   const std::string& text = kPairedLinear) {
  const ir::Graph graph = ir::parse(text, "test");
  Random random(0);
  Arrays inputs = random_inputs(graph, random);
  for (const int operand : {0, 1}) {
    for (Index i = 0; i < inputs[operand].size(); ++i)
      inputs[operand][i] = edit(operand, i / kPairedTerms, i % kPairedTerms, inputs[operand][i]);
  }
  const auto expected = reference_outputs(graph, inputs);
  Outcome worst{.screened_out = 1 << 30};
  for (const cpu::Kernels* kernels : all_kernels()) {
    for (const bool frozen : {false, true}) {
      Outcome outcome;
      expect_outputs(graph, inputs, expected,
                     {.kernels = kernels,
                      .rewrites = {{"paired_products", true}},
                      .frozen = frozen,
                      .outcome = &outcome});
      EXPECT_NE(outcome.plan.find("# paired"), std::string::npos) << outcome.plan;
      worst.error = std::max(worst.error, outcome.error);
      worst.screened_out = std::min(worst.screened_out, outcome.screened_out);
    }
  }
  return worst;
}

TEST(PairedProducts, OrdinaryOperandsOfAnySizeArePaired) {
  const auto check = [](const char* name,
                        const std::function<float(int, Index, Index, float)>& edit) {
    const Outcome outcome = run_paired(edit);
    EXPECT_EQ(outcome.screened_out, 0) << name;
    EXPECT_LE(outcome.error, 0.15) << name;
  };
  check("signed", [](int, Index, Index, float x) { return x; });
  check("after a ReLU",
        [](int operand, Index, Index, float x) { return operand == 0 ? std::max(x, 0.0f) : x; });
  check("of one sign", [](int, Index, Index, float x) { return std::abs(x); });
  check("of unlike sizes",
        [](int operand, Index, Index, float x) { return x * (operand == 0 ? 1e5f : 1e-5f); });
  check("with large channels that have small weights", [](int operand, Index, Index term, float x) {
    return term % 7 > 0 ? x : x * (operand == 0 ? 1e3f : 1e-3f);
  });
}

TEST(PairedProducts, TwoOutlierChannelsAreMultipliedPlainly) {
  // The reduction keeps all columns in one tile.
  const std::string wide = "x = input f32[23, 200]\nw = param f32[208, 200]\ny = linear(x, w)\n";
  const auto with_outliers = [](float weight) {
    return [=](int operand, Index row, Index term, float x) {
      if (operand == 1) return row == 5 && (term == 0 || term == 40) && weight != 0 ? weight : x;
      return row % 3 == 0 && (term == 40 || term == 133) ? x + (term == 40 ? 300.0f : -40.0f) : x;
    };
  };
  const Outcome outcome = run_paired(with_outliers(0), wide + "z = layer_norm(y)\nreturn z, y");
  EXPECT_EQ(outcome.screened_out, 0);
  EXPECT_LE(outcome.error, 0.15);
  run_paired(with_outliers(INFINITY), wide + "z = max(y, axes=1)\nreturn z, y");
}

TEST(PairedProducts, ZerosGiveExactZeros) {
  for (const int blank : {0, 1})
    EXPECT_EQ(run_paired([&](int operand, Index, Index, float x) {
                return operand == blank ? 0 : x;
              }).error,
              0);
}

// A norm scales each row, or each column, up to size 1.
TEST(PairedProducts, FaintRowsAndColumnsKeepTheirRelativeAccuracy) {
  for (const int faint : {0, 1}) {
    const std::string text = concat(
        "x = input f32[23, 200]\nw = param f32[70, 200]\nc = linear(x, w)\ny = layer_norm(c, "
        "axes=[",
        1 - faint, "], eps=1e-30)\nreturn y");
    EXPECT_LE(run_paired([&](int operand, Index row, Index,
                             float x) { return operand == faint && row == 3 ? x * 1e-9f : x; },
                         text)
                  .error,
              0.15);
  }
}

TEST(PairedProducts, OutliersAndValuesThatAreNotFiniteAreMultipliedPlainly) {
  for (const float outlier : {1e4f, -1e30f, INFINITY, NAN}) {
    for (const int spoilt : {0, 1}) {
      const auto spoil = [&](int operand, Index row, Index term, float x) {
        return operand == spoilt && row == 5 && term == 77 ? outlier : x;
      };
      EXPECT_GT(run_paired(spoil).screened_out, 0) << outlier << " in operand " << spoilt;
    }
  }
}

// In a pair, the inputs that they leave out would still bring their rounding errors.
TEST(PairedProducts, WeightsThatIgnoreLargeInputsAreMultipliedPlainly) {
  const Outcome outcome = run_paired([](int operand, Index row, Index term, float x) {
    if (term % 2 == 0) return x;
    return operand == 0 ? 1e4f * x
           : row == 3   ? 0
                        : std::abs(x) * (term % 4 == 1 ? 1.0f : 0.5f) * 1e-2f;
  });
  EXPECT_GT(outcome.screened_out, 0);
}

}  // namespace
}  // namespace tailfuse::testing
