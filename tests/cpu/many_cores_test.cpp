// Servers have more cores than the machines that run these tests, so they look at plans.
#include <gtest/gtest.h>

#include <numeric>

#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

struct NetworkLayer {
  Index in, out, height, width, kernel = 1, stride = 1;
  bool is_depthwise = false;
};

// At batch 1.
std::vector<NetworkLayer> network_layers() {
  std::vector<NetworkLayer> layers = {// ResNet-50's stem, and MobileNetV3.
                                      {3, 64, 224, 224, 7, 2},
                                      {3, 16, 224, 224, 3, 2},
                                      {16, 64, 112, 112},
                                      {64, 64, 112, 112, 3, 2, true},
                                      {24, 72, 56, 56},
                                      {72, 24, 56, 56},
                                      {40, 240, 28, 28},
                                      {80, 480, 14, 14},
                                      {112, 672, 14, 14},
                                      {672, 112, 14, 14},
                                      {160, 960, 7, 7},
                                      {960, 160, 7, 7},
                                      // RapidOCR's recogniser.
                                      {48, 24, 25, 161, 2},
                                      {96, 48, 24, 160, 3, 2},
                                      {96, 192, 12, 80},
                                      {192, 96, 12, 80},
                                      {192, 384, 6, 80},
                                      {384, 192, 6, 80},
                                      {384, 768, 3, 80},
                                      {768, 384, 3, 80},
                                      {120, 18710, 1, 40},
                                      // Its detector.
                                      {3, 24, 736, 736, 3, 2},
                                      {24, 12, 369, 369, 2},
                                      {48, 24, 368, 368, 3, 2},
                                      {48, 96, 184, 184},
                                      {96, 48, 184, 184},
                                      {96, 24, 184, 184, 3},
                                      {96, 96, 184, 184, 7, 1, true},
                                      {96, 192, 92, 92},
                                      {192, 384, 46, 46},
                                      {384, 192, 46, 46},
                                      {384, 768, 23, 23},
                                      {768, 384, 23, 23}};
  for (Index scale = 1; scale <= 8; scale *= 2) {
    const Index side = 56 / scale;
    const Index narrow = 64 * scale;  // ResNet-50.
    layers.insert(layers.end(), {{4 * narrow, narrow, side, side},
                                 {narrow, narrow, side, side, 3},
                                 {narrow, 4 * narrow, side, side},
                                 {narrow, narrow, 2 * side, 2 * side, 3, 2},
                                 {2 * narrow, 4 * narrow, 2 * side, 2 * side, 1, 2}});
    const Index width = 96 * scale;  // ConvNeXt-Tiny.
    layers.insert(layers.end(), {{width, width, side, side, 7, 1, true},
                                 {width, 4 * width, side, side},
                                 {4 * width, width, side, side}});
  }
  return layers;
}

// With its channels innermost and its weights frozen, as inside a network.
cpu::Stage stage_for(const NetworkLayer& layer, const cpu::Machine& machine) {
  const Index groups = layer.is_depthwise ? layer.in : 1;
  const ir::Graph graph = ir::parse(
      concat("x = input f32", Shape{1, layer.in, layer.height, layer.width}, "\nw = param f32",
             Shape{layer.out, layer.in / groups, layer.kernel, layer.kernel},
             "\nc = conv(x, w, stride=", layer.stride, ", padding=", (layer.kernel - 1) / 2,
             ", groups=", groups, ")\ny = relu(c)\nreturn y"),
      "test");
  const auto strides = [&](ir::Id id, int innermost) {
    return dense_strides(graph[id].shape, innermost);
  };
  return cpu::make_schedule(graph, {strides(0, 1), strides(1, -1), strides(graph.outputs()[0], 1)},
                            machine, {.otherwise = cpu::Use::if_it_pays, .frozen = true})
      .stages[0];
}

// The share of the cores' time that goes into outputs, if an idle core takes the largest task left.
double evenness(const cpu::Stage& stage, int cores) {
  Shape sizes = {1};
  for (int axis = 0; axis < stage.rank(); ++axis) {
    const Index extent = stage.tile[axis] * stage.task[axis];
    Shape longer;
    for (Index first = 0; first < stage.domain[axis]; first += extent) {
      for (const Index size : sizes)
        longer.push_back(size * std::min(extent, stage.domain[axis] - first));
    }
    sizes = longer;
  }
  std::ranges::sort(sizes, std::greater());
  Shape loads(cores);
  for (const Index size : sizes) *std::ranges::min_element(loads) += size;
  return cpu::real(element_count(stage.domain)) / cpu::real(cores * std::ranges::max(loads));
}

TEST(ManyCores, LargeStagesOfRealNetworksDivideEvenly) {
  constexpr Index kLeastProductsEach = 250'000;  // Some five microseconds.
  const cpu::Machine avx2{.adds_apart = true};
  const cpu::Machine avx512{.l2_bytes = 1 << 20,
                            .vector_width = 16,
                            .panel_slabs = 4,
                            .accumulators = 24,
                            .adds_apart = true};
  for (cpu::Machine machine : {avx2, avx512}) {
    for (const int cores : {16, 64}) {
      machine.cores = machine.threads = cores;
      std::vector<double> shares;
      for (const NetworkLayer& layer : network_layers()) {
        const cpu::Stage stage = stage_for(layer, machine);
        if (element_count(stage.domain) * stage.layer().depth * stage.layer().taps <
            cores * kLeastProductsEach)
          continue;
        shares.push_back(evenness(stage, cores));
        EXPECT_GE(shares.back(), 0.7)
            << concat(stage.task_count(), " tasks of ", stage.tile, " over ", stage.domain, " for ",
                      cores, " cores: ", stage.method().describe(stage));
      }
      EXPECT_GE(length(shares), 45);
      EXPECT_GE(std::reduce(shares.begin(), shares.end()) / length(shares), 0.9) << cores;
    }
  }
}

}  // namespace
}  // namespace tailfuse::testing
