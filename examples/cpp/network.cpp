// Runs a whole network from a .tfg graph and its stored weights, and prints its outputs.
//
//   network net.tfg [INPUT...]
//
// Each INPUT is a file of raw float32 values, row-major. An input without one is all ones.
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <numeric>
#include <vector>

#include <tailfuse/tailfuse.h>

namespace {

using Tensor = std::vector<float>;

Tensor ones(const tailfuse::Shape& shape) {
  const auto count =
      std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>());
  return Tensor(count, 1.0f);
}

void read(const std::string& path, Tensor& into) {
  const std::size_t bytes = into.size() * sizeof(float);
  if (std::filesystem::file_size(path) != bytes ||
      !std::ifstream(path, std::ios::binary)
           .read(reinterpret_cast<char*>(into.data()), static_cast<std::streamsize>(bytes))) {
    throw std::runtime_error(path + " must hold " + std::to_string(bytes) + " readable bytes");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: network net.tfg [INPUT...]");
  const std::vector<std::string> files(argv + 2, argv + argc);

  const tailfuse::Model model = tailfuse::Model::load(argv[1]);
  std::vector<Tensor> x, y;
  std::vector<tailfuse::Input> inputs;
  std::vector<tailfuse::Output> outputs;
  for (const tailfuse::Port& port : model.inputs())
    inputs.push_back({x.emplace_back(ones(port.shape)).data(), port.shape});
  for (const tailfuse::Port& port : model.outputs())
    outputs.push_back({y.emplace_back(ones(port.shape)).data(), port.shape});

  if (files.size() > x.size()) throw std::runtime_error("there are more files than inputs");
  for (std::size_t i = 0; i < files.size(); ++i) read(files[i], x[i]);
  model.run(inputs, outputs);

  for (std::size_t i = 0; i < y.size(); ++i) {
    std::printf("%s:", model.outputs()[i].name.c_str());
    for (const float value : y[i]) std::printf(" %.4f", value);
    std::printf("\n");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
