#include "cuda/rival.h"

#include "cuda/schedule/schedule.h"

namespace tailfuse::cuda {

bool cudnn_should_win(const ir::Graph& graph, const Target& target, const Settings& settings) {
  // Multiply-adds in a cycle of one multiprocessor. cuDNN is given half of each unit's peak. A
  // generic kernel loads both operands of each.
  constexpr double kTensorCores = 512;
  constexpr double kPlainCores = 64;
  constexpr double kGenericKernel = 8;
  constexpr double kCyclesPerLaunch = 5000;
  constexpr double kMargin = 1.5;  // Leaving an op also cuts its region in two.

  const ir::Node& node = graph[graph.outputs().at(0)];
  if (element_count(node.shape) == 0) return false;
  std::vector<Shape> strides;
  for (const ir::Id id : graph.sources()) strides.push_back(dense_strides(graph[id].shape));
  strides.push_back(dense_strides(node.shape));
  const std::optional<Tiling> tiling =
      make_schedule(graph, strides, target, settings).tilings.at(0);

  const double products = ir::flops(graph, node) / 2 / target.multiprocessors;
  const auto traffic = [&](const Shape& shape) {
    return static_cast<double>(element_count(shape)) * sizeof(float) / kMemoryBytesPerCycle /
           target.multiprocessors;
  };
  const double once = traffic(graph[node.operands[0]].shape) + traffic(node.shape);
  const double ours = tiling ? tiling->cycles : std::max(products / kGenericKernel, once);
  // For tensor cores it turns both tensors to channels-last and back. The tail is a pass of its
  // own.
  const bool on_tensor_cores =
      settings.convolution != Rounding::none && node.attributes.groups == 1;
  const double theirs = std::max(products / (on_tensor_cores ? kTensorCores : kPlainCores), once) +
                        (on_tensor_cores ? 2 * once : 0) + 2 * traffic(node.shape) +
                        kCyclesPerLaunch;
  return ours > kMargin * theirs;
}

}  // namespace tailfuse::cuda
