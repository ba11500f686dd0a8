// The sizes that gauges read, against a plain loop.
#include "cpu/accuracy/meter.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "support/harness.h"

namespace tailfuse::testing {
namespace {

TEST(Meter, FindsEachChannelsBoundsInAnyLayout) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const auto below = [&](Index end) { return static_cast<Index>(random() % end); };
    const Shape shape = {1 + below(3), 1 + below(40), 1 + below(40)};
    std::array order = {0, 1, 2};
    std::ranges::shuffle(order, random);
    Shape strides(3);
    Index floats = below(4) == 0 ? 2 : 1;
    for (const int each : order) {
      strides[each] = floats;
      floats *= shape[each] + below(2);
    }
    const int axis = static_cast<int>(below(4)) - 1;
    const Index channels = axis < 0 ? 1 : shape[axis];

    std::vector<float> data(floats, 1e30f);  // In the gaps, which must not be read.
    std::vector<float> expected(2 * channels, 0);
    std::fill_n(expected.begin(), channels, INFINITY);
    for (Index i = 0; i < element_count(shape); ++i) {
      const Shape index = {i / shape[2] / shape[1], i / shape[2] % shape[1], i % shape[2]};
      const float value = below(8) == 0 ? NAN : std::normal_distribution<float>()(random);
      data[std::inner_product(index.begin(), index.end(), strides.begin(), Index{0})] = value;
      const Index c = axis < 0 ? 0 : index[axis];
      expected[c] = std::fmin(expected[c], std::abs(value));
      expected[channels + c] = std::fmax(expected[channels + c], std::abs(value));
    }
    for (const cpu::Kernels* kernels : all_kernels()) {
      const cpu::Meter meter(*kernels, shape, axis);
      ASSERT_EQ(meter.read_all({data.data(), &strides}, 2).bounds, expected)
          << kernels->name << ", trial " << trial;
    }
  }
}

}  // namespace
}  // namespace tailfuse::testing
