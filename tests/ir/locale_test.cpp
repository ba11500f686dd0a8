#include <gtest/gtest.h>

#include <locale>

#include "support/harness.h"

namespace tailfuse::testing {
namespace {

struct GermanNumbers : std::numpunct<char> {
  char do_decimal_point() const override { return ','; }
  char do_thousands_sep() const override { return '.'; }
  std::string do_grouping() const override { return "\3"; }
};

TEST(TextForm, IgnoresAGlobalLocaleWithDecimalCommas) {
  const std::string text =
      "tfg 1\nweights \"w\"\nx = param f32[2, 4096] ~ uniform(-0.5, 1234.5) @ 1024\n"
      "y = div(x, 1000.25)\nz = layer_norm(y, axes=[1], eps=0.001)\nreturn z\n";
  const auto results = [&] {
    const Graph graph = Graph::parse(text);
    return std::vector{graph.text(), compile(graph).explain(),
                       error_of([] { Graph::parse("x = input f32[1] ~ uniform(1234.5, 0)"); })};
  };
  const std::vector<std::string> classic = results();
  const std::locale before = std::locale::global(std::locale(std::locale(), new GermanNumbers));
  const std::vector<std::string> german = results();
  std::locale::global(before);
  EXPECT_EQ(german, classic);
  EXPECT_EQ(german[0], text);
}

}  // namespace
}  // namespace tailfuse::testing
