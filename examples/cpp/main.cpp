// A convolution, ReLU and max-pool as one kernel. Prints "5 7 13 15".
#include <iostream>
#include <numeric>
#include <vector>

#include <tailfuse/tailfuse.h>

int main() try {
  tailfuse::Graph graph;
  const auto x = graph.input("x", {1, 1, 4, 4});
  const auto w = graph.param("w", {1, 1, 3, 3});
  const auto y = graph.apply("relu", {graph.apply("conv", {x, w}, {.padding = {1}})});
  graph.output(graph.apply("max_pool", {y}, {.window = {2, 2}}));
  const tailfuse::Program program = tailfuse::compile(graph);

  std::vector<float> image(16);
  std::iota(image.begin(), image.end(), 0.0f);
  const std::vector<float> filter = {0, 0, 0, 0, 1, 0, 0, 0, 0};
  std::vector<float> out(4);
  program.run({{image.data(), {1, 1, 4, 4}}, {filter.data(), {1, 1, 3, 3}}},
              {{out.data(), {1, 1, 2, 2}}});
  std::cout << out[0] << ' ' << out[1] << ' ' << out[2] << ' ' << out[3] << '\n';
} catch (const tailfuse::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
