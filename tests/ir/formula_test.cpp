#include <gtest/gtest.h>

#include "ir/dimensions.h"
#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

using ir::Formula, ir::Size;

const std::vector<std::string> kDimensionNames = {"a", "b", "c"};

int dimension_named(std::string_view name) { return name[0] - 'a'; }

// The same steps for the same seed, as far as its decisions are the same.
template <class T>
T random_arithmetic(Random& random, const std::vector<T>& sizes, int depth) {
  using ir::quotient;
  if (depth == 0) return random.one_in(3) ? T(random.between(-4, 9)) : random.pick(sizes);
  const T x = random_arithmetic(random, sizes, depth - 1);
  const T y = random_arithmetic(random, sizes, static_cast<int>(random.between(0, depth - 1)));
  switch (random.between(0, 7)) {
    case 0:
      return x + y;
    case 1:
      return x - y;
    case 2:
      return x * y;
    case 3:
      return quotient(x, T(random.pick<Index>({2, 3, 4, 6, -2})));
    case 4:
      return y == 0 ? x : quotient(x * y, y * random.between(1, 2));
    case 5:
      return y == 0 ? x : quotient(x, y);
    case 6:
      return std::max(x, y);
    default:
      return x == y ? x + 1 : y;
  }
}

TEST(Formula, HoldsWhereverTheRequirementsOfItsTraceDo) {
  Index served = 0;
  for (int seed = 0; seed < 1500; ++seed) {
    Random random(seed);
    const auto draw = [&] {
      return Shape{random.between(0, 12), random.between(1, 12), random.between(1, 4)};
    };
    ir::Trace trace;
    ir::Sizes sizes;
    for (const Index value : draw()) sizes.push_back(trace.add_dimension("", value));
    Random steps(seed);
    const Formula formula = random_arithmetic(steps, sizes, 3).formula();
    const std::string text = formula.text(kDimensionNames);
    ASSERT_EQ(ir::parse_formula(text, dimension_named), formula) << text;
    const ir::Dimensions dimensions{kDimensionNames, trace.values(), trace.requirements()};
    ASSERT_EQ(dimensions.unmet_by(trace.values()), nullptr);
    for (const ir::Requirement& each : dimensions.requirements)
      ASSERT_EQ(ir::parse_requirement(each.text(kDimensionNames), dimension_named), each);
    for (int trial = 0; trial < 12; ++trial) {
      const Shape other = draw();
      if (dimensions.unmet_by(other) != nullptr) continue;
      ++served;
      Random again(seed);
      ASSERT_EQ(formula.evaluate<Index>(other), random_arithmetic(again, other, 3))
          << text << concat(" at ", other);
    }
  }
  EXPECT_GT(served, 9000);
}

TEST(Formula, HasOneSpellingForWhatNetworksCompute) {
  for (const auto& [given, normal] : std::vector<std::pair<std::string, std::string>>{
           {"((a - 1) // 2 + 1 - 1) // 2 + 1", "(a + 3) // 4"},
           {"a * (b + 1) * 12 // (3 * (b + 1))", "4 * a"},
           {"(8 * a + 5) // 4", "2 * a + 1"},
           {"a % 4", "-4 * (a // 4) + a"},
           {"a*b - b*a", "0"}}) {
    EXPECT_EQ(ir::parse_formula(given, dimension_named).text(kDimensionNames), normal);
  }
}

constexpr std::string_view kWithDimensions = R"(tfg 2
dim n = 1
dim width = 8
require width >= 6
x = input f32[n, 4, width]
twice = input f32[2 * n, 2, 3]
w = param f32[2, 2, 3]
cut = slice(x, start=[0, 0, width // 2], shape=[n, 4, 3])
rows = reshape(cut, shape=[1, 4 * n, -1])
y = conv(rows, twice, groups=2 * n)
wide = pad(x, before=[n, n], after=[0, 1])
return y, wide
)";

TEST(Dimensions, FormatTwoReadsBackAndBindsOtherSizes) {
  const ir::Graph graph = ir::parse(kWithDimensions, "net.tfg");
  EXPECT_EQ(ir::print(graph), kWithDimensions);
  const ir::Graph bound = ir::checked_at(graph, {3, 11});
  EXPECT_EQ(bound[bound.outputs()[0]].shape, (Shape{1, 6, 1}));
  EXPECT_EQ(bound[bound.outputs()[1]].shape, (Shape{3, 7, 15}));
  EXPECT_EQ(ir::extent_names(graph, {graph.outputs()[1]})[0],
            (std::vector<std::string>{"n", "n + 4", "n + width + 1"}));
  EXPECT_EQ(graph[graph.outputs()[1]].shape, (Shape{1, 5, 10}));
}

TEST(Dimensions, OneFormulaOfAPadStandsForAllAxes) {
  const ir::Graph graph = ir::parse(
      "tfg 2\nx = input f32[n, 2, 2]\ny = pad(x, before=n, after=[0, 1])\nreturn y", "net.tfg");
  EXPECT_EQ(graph.at({3})[1].shape, (Shape{3, 5, 6}));
}

TEST(Dimensions, ErrorsNameTheLineAndTheCause) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"dim n = 2", "1: a dim line needs the first line `tfg 2`"},
           {"x = input f32[n]", "1: expected an integer but found 'n'"},
           {"tfg 2\ndim n = 0", "2: the example of dimension n must be between 1 and 2^48, not 0"},
           {"tfg 2\ndim n = 1\ndim n = 2", "3: dimension n is defined twice"},
           {"tfg 2\ndim n = 1\nrequire n > 1", "3: it does not hold at the sizes of the dim lines"},
           {"tfg 2\ndim n = 1\nrequire n", "3: expected ==, !=, <=, >=, < or > but found nothing"},
           {"tfg 2\nx = input f32[n / 2]", "2: expected +, -, *, // or % but found '/ 2'"},
           {"tfg 2\nx = input f32[n // (n - 1)]", "2: a size is divided by 0"},
           {"tfg 2\nx = input f32[2]\ny = reshape(x, shape=[m])",
            "3: dimension 'm' is not defined"},
           {"tfg 2\nx = input f32[2 * n]\nreturn x",
            "3: no input has dimension n as an extent, so no call could give its size"},
           {"tfg 2\nweights \"w\"\nw = param f32[n] @ 0",
            "3: w is stored, so its shape must be fixed"},
           {"tfg 2\nx = input f32[" + std::string(99, '(') + "]",
            "2: a formula exceeds the limit of 64 levels"}}) {
    EXPECT_EQ(error_of([source = text] { ir::parse(source, "net.tfg"); }), "net.tfg:" + message);
  }
}

}  // namespace
}  // namespace tailfuse::testing
