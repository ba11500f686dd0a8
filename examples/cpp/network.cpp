// Runs a whole network from a .tfg graph and its stored weights, and prints its outputs.
//
//   network net.tfg [--dim NAME=N]... [INPUT...]
//
// A dimension without a --dim has its example size. Each INPUT is a file of raw float32 values,
// row-major. An input without one is all ones.
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <numeric>
#include <set>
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

std::vector<tailfuse::Shape> input_shapes(const tailfuse::Model& model,
                                          const std::map<std::string, long>& sizes) {
  std::vector<tailfuse::Shape> shapes;
  std::set<std::string> known;
  for (const tailfuse::Port& port : model.inputs()) {
    tailfuse::Shape& shape = shapes.emplace_back(port.shape);
    const std::vector<std::string> names = model.dimensions(port);
    for (std::size_t axis = 0; axis < names.size(); ++axis) {
      if (sizes.contains(names[axis])) shape[axis] = sizes.at(names[axis]);
    }
    known.insert(names.begin(), names.end());
  }
  for (const auto& [name, size] : sizes) {
    if (!known.contains(name)) throw std::runtime_error("no dimension is named " + name);
  }
  return shapes;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: network net.tfg [--dim NAME=N]... [INPUT...]");
  std::vector<std::string> files(argv + 2, argv + argc);
  std::map<std::string, long> sizes;
  for (; files.size() > 1 && files[0] == "--dim"; files.erase(files.begin(), files.begin() + 2)) {
    const std::size_t sign = files[1].find('=');
    if (sign == 0 || sign == std::string::npos) throw std::runtime_error("--dim takes NAME=N");
    sizes[files[1].substr(0, sign)] = std::stol(files[1].substr(sign + 1));
  }

  const tailfuse::Model model = tailfuse::Model::load(argv[1]);
  const std::vector<tailfuse::Shape> shapes = input_shapes(model, sizes);
  std::vector<Tensor> x, y;
  std::vector<tailfuse::Input> inputs;
  std::vector<tailfuse::Output> outputs;
  for (const tailfuse::Shape& shape : model.output_shapes(shapes))
    outputs.push_back({y.emplace_back(ones(shape)).data(), shape});
  inputs.reserve(shapes.size());
  for (const tailfuse::Shape& shape : shapes)
    inputs.push_back({x.emplace_back(ones(shape)).data(), shape});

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
