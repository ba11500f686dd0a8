// Weights that a checkpoint maps at any address are read where they lie.
#include <gtest/gtest.h>

#include <cstring>

#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

// Returns the error, if there is one.
std::string run_with_last_unaligned(const std::string& text, const Options& options = {}) {
  const Graph graph = Graph::parse(text);
  const Program program = compile(graph, options);
  Random random(0);
  const Arrays arrays = random_inputs(ir::parse(text, "test"), random);
  const std::vector<float> expected = run(program, graph, arrays)[0].values();
  const std::vector<float> values = arrays[1].values();
  std::vector<char> bytes(values.size() * sizeof(float) + 1);
  std::memcpy(&bytes[1], values.data(), bytes.size() - 1);
  std::vector<float> got(expected.size());
  return error_of([&] {
    program.run_typed({arrays[0].input(), {&bytes[1], Dtype::float32, graph.inputs()[1].shape}},
                      {{got.data(), graph.outputs()[0].shape}});
    EXPECT_EQ(got, expected);
  });
}

TEST(Unaligned, WeightsGiveTheSameBits) {
  for (const char* layer :
       {"x = input f32[1, 300]\nw = input f32[70, 300]\ny = linear(x, w)",
        "x = input f32[130, 300]\nw = input f32[300, 70]\ny = matmul(x, w)",
        "x = input f32[2, 20, 9, 9]\nw = input f32[24, 20, 3, 3]\ny = conv(x, w)",
        "x = input f32[9]\nw = input f32[3, 70]\nr = abs(x)\ni = cast(r, dtype=i64)\ny = "
        "embedding(w, i)"}) {
    for (const char* method : {"winograd", "strassen", "paired_products", "stream_weights"})
      EXPECT_EQ(
          run_with_last_unaligned(concat(layer, "\nreturn y"), {.rewrites = {{method, true}}}),
          "no error");
  }
}

TEST(Unaligned, AnyOtherTensorIsRefused) {
  EXPECT_EQ(
      run_with_last_unaligned(
          "x = input f32[9, 9]\nw = input f32[9, 9]\ny = linear(x, w)\nz = add(y, w)\nreturn z"),
      "input w is not aligned to 4 bytes");
}

}  // namespace
}  // namespace tailfuse::testing
